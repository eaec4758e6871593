"""The least RBAC that the controller needs: the core's own, and what the loaded plugins declare."""

from collections import defaultdict

from kthena.api.names import MODEL_SERVING
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, CRD, EVENT, POD, Kind
from kthena.k8s.objects import Object
from kthena.plugins.registry import Registry

_READ = ("get", "list", "watch")
_WRITE = (*_READ, "create", "update", "patch", "delete")


def rules(registry: Registry, *, namespaced: bool) -> list[Object]:
    """The rules for namespaced kinds, or for cluster-scoped ones."""
    verbs: defaultdict[tuple[bool, str, str, tuple[str, ...]], set[str]] = defaultdict(set)
    watched = {MODEL_SERVING}

    def allow(kind: Kind, *allowed: str, subresource: str = "", only: tuple[str, ...] = ()) -> None:
        verbs[kind.namespaced, kind.group, kind.plural + subresource, only].update(allowed)

    allow(MODEL_SERVING, *_READ)
    allow(MODEL_SERVING, "patch", subresource="/status")
    # Owner references that block deletion need this where OwnerReferencesPermissionEnforcement is on.
    allow(MODEL_SERVING, "update", subresource="/finalizers")
    allow(POD, *_WRITE)
    allow(CONTROLLER_REVISION, *_READ, "create", "patch", "delete")
    allow(CONFIG_MAP, *_WRITE)
    allow(EVENT, "create", "patch", "list")
    for installed in registry.all():
        if installed.plugin is None:
            continue
        writes = [kind for kind in installed.plugin.writes if kind.namespaced or installed.allow_cluster_scoped]
        watched.update(writes, installed.plugin.reads, installed.declarations.derived)
        for kind in (*installed.plugin.reads, *installed.declarations.derived):
            allow(kind, *_READ)
        for kind in writes:
            allow(kind, *_WRITE)
        for grant in installed.plugin.grants:
            if not grant.cluster_wide or installed.allow_cluster_scoped:
                verbs[not grant.cluster_wide, grant.group, grant.resource, grant.names].update(grant.verbs)
    allow(CRD, "list", "watch", only=tuple(sorted({kind.resource for kind in watched if "." in kind.group})))
    merged: defaultdict[tuple[str, tuple[str, ...], tuple[str, ...]], list[str]] = defaultdict(list)
    for (in_namespace, group, resource, only), allowed in sorted(verbs.items()):
        if in_namespace == namespaced:
            merged[group, tuple(sorted(allowed)), only].append(resource)
    return [
        {"apiGroups": [group], "resources": resources, "verbs": list(allowed)}
        | ({"resourceNames": list(only)} if only else {})
        for (group, allowed, only), resources in merged.items()
    ]


def read_rules(registry: Registry) -> list[Object]:
    """The rules for what plugins read in a namespace."""
    kinds = {kind for each in registry.all() if each.plugin for kind in each.plugin.reads if kind.namespaced}
    resources = sorted({(kind.group, kind.plural) for kind in kinds})
    return [{"apiGroups": [group], "resources": [plural], "verbs": list(_READ)} for group, plural in resources]


def translation_rules(kind: Kind) -> list[Object]:
    """What `--translate` adds. The ModelServing's owner reference blocks deletion, which takes the finalizers."""
    needs = (
        (kind, "", _READ),
        (kind, "/status", ("patch",)),
        (kind, "/finalizers", ("update",)),
        # Adoption changes the owner, which takes `delete` where OwnerReferencesPermissionEnforcement is on.
        (MODEL_SERVING, "", ("create", "update", "delete")),
    )
    return [
        {"apiGroups": [of.group], "resources": [of.plural + part], "verbs": list(verbs)} for of, part, verbs in needs
    ]
