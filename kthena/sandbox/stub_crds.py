"""Schemaless CRDs for other projects' kinds, so that plugins have somewhere to write them. Nothing acts on them."""

from collections.abc import Iterable

from kthena.k8s.kinds import CRD, Kind
from kthena.k8s.objects import Object


def stand_in_crds(kinds: Iterable[Kind]) -> list[Object]:
    by_resource: dict[str, list[Kind]] = {}
    for kind in sorted(set(kinds), key=lambda kind: (kind.resource, kind.version)):
        by_resource.setdefault(kind.resource, []).append(kind)
    return [_crd(versions) for versions in by_resource.values()]


def _crd(versions: list[Kind]) -> Object:
    kind = versions[0]
    # Groups under k8s.io are refused without this.
    annotations = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
    return {
        "apiVersion": CRD.api_version,
        "kind": CRD.kind,
        "metadata": {"name": kind.resource, "annotations": annotations},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [
                {
                    "name": each.version,
                    "served": True,
                    "storage": each is kind,
                    "subresources": {"status": {}},
                    "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
                }
                for each in versions
            ],
        },
    }
