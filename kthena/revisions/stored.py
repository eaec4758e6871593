"""Revisions: what is stored in a ControllerRevision, and how every format of it is read.

Format 1 is `{"formatVersion": 1, "schedulerName", "plugins", "shapedBy", "data": [role, ...]}`. The roles sit under
`data` because that is where upstream's controller looks. Upstream's own revisions hold only roles, and their data
cannot be changed, so the rest is put beside them in an annotation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import orjson
from pydantic import ValidationError

from kthena.api import names
from kthena.api.models import PluginEntry, Role
from kthena.api.names import Label
from kthena.k8s.nesting import is_cut, pack_cut
from kthena.k8s.objects import Object, canonical, digest, pack, without_nulls
from kthena.revisions.normalize import template_meaning

FORMAT_VERSION = 1
_SHAPE_FIELDS = {"name", "entry_template", "worker_replicas", "worker_template"}


@dataclass(frozen=True, eq=False)
class RevisionData:
    """Everything needed to render a group's pods again. Its roles' counts and budgets mean nothing."""

    scheduler_name: str
    plugins: tuple[PluginEntry, ...]
    roles: Mapping[str, Role]
    shaped_by: frozenset[str]
    """The plugins that shaped pods when this was stored. One that has gone since matters only if it is here."""

    @cached_property
    def shapes(self) -> dict[str, bytes]:
        """What each role's pods mean, before plugins."""
        return {
            name: canonical(
                [
                    self.scheduler_name,
                    role.worker_replicas,
                    template_meaning(role.entry_template),
                    template_meaning(role.worker_template) if role.worker_template and role.worker_replicas else None,
                ]
            )
            for name, role in self.roles.items()
        }

    def chain_json(self) -> Object:
        return {
            "formatVersion": FORMAT_VERSION,
            "schedulerName": self.scheduler_name,
            "plugins": [entry.to_json() for entry in self.plugins],
            "shapedBy": sorted(self.shaped_by),
        }

    @property
    def json(self) -> Object:
        stored: Object = orjson.loads(self._packed)
        return stored

    @cached_property
    def _packed(self) -> bytes:
        roles = [
            role.model_dump(mode="json", by_alias=True, exclude_defaults=True, include=_SHAPE_FIELDS)
            for _, role in sorted(self.roles.items())
        ]
        return pack({**self.chain_json(), "data": roles})

    @cached_property
    def role_hashes(self) -> dict[str, str]:
        """For each role, a label that tells people its templates apart. Nothing is decided by it."""
        hashes, shaping = {}, [entry for entry in self.plugins if entry.name in self.shaped_by]
        for shape in self.json["data"]:
            plugins = [each.to_json() for each in shaping if each.scope is None or each.scope.covers(shape["name"])]
            hashes[shape["name"]] = digest([shape, self.scheduler_name, plugins])[:10]
        return hashes

    @cached_property
    def written_digest(self) -> str:
        """Changes with the text of the spec, and with nothing else."""
        return digest({**self.json, "shapedBy": None})


@dataclass(frozen=True, eq=False)
class Revision:
    """A ControllerRevision. It has `data`, or only upstream's `bare_roles`, or an `error`."""

    label: str
    number: int
    data: RevisionData | None = None
    bare_roles: Mapping[str, Role] | None = None
    error: str | None = None
    role_hashes: Mapping[str, str] = field(default_factory=dict)
    """The role hashes on the pods that upstream's controller made. They cannot be computed."""
    uid: str | None = None
    created: str = ""


def read_revision(obj: Object, serving_name: str) -> Revision:
    metadata = obj["metadata"]
    label = metadata["name"].removeprefix(serving_name + "-")
    known: dict[str, Any] = {"uid": metadata.get("uid"), "created": metadata.get("creationTimestamp", "")}
    number = obj.get("revision", 0)
    if is_cut(pack_cut(obj)):
        return Revision(label, number, error="is nested too deep, or holds text that is not Unicode", **known)
    try:
        stored = without_nulls(obj.get("data"))
        stored = {"data": stored} if isinstance(stored, list) else stored
        if "spec" in stored:
            # Upstream's later format.
            spec = stored["spec"]
            stored = {"formatVersion": 1, "schedulerName": "volcano", **spec, "data": spec["template"]["roles"]}
        stored = orjson.loads((metadata.get("annotations") or {}).get(names.ADOPTED, "{}")) | stored
        if stored.get("formatVersion", FORMAT_VERSION) != FORMAT_VERSION:
            return Revision(label, number, error=f"has format {stored['formatVersion']}, from a later release", **known)
        roles = _by_name([Role.model_validate(role) for role in stored["data"]])
        if "formatVersion" not in stored:
            return Revision(label, number, bare_roles=roles, **known)
        plugins = tuple(PluginEntry.model_validate(entry) for entry in stored.get("plugins", ()))
        shaped_by = frozenset(stored.get("shapedBy", [entry.name for entry in plugins]))
        data = RevisionData(stored["schedulerName"], plugins, roles, shaped_by)
        return Revision(label, number, data, role_hashes=stored.get("roleHashes", {}), **known)
    except (ValidationError, ValueError, KeyError, TypeError, AttributeError):
        return Revision(label, number, error="holds data that is not a revision", **known)


def _by_name(roles: Sequence[Role]) -> dict[str, Role]:
    return {role.name: role for role in roles}


def adoption_annotations(revision: Revision) -> dict[str, str]:
    assert revision.data is not None
    return {names.ADOPTED: canonical({**revision.data.chain_json(), "roleHashes": dict(revision.role_hashes)}).decode()}


def revision_object(revision: Revision, serving_name: str, namespace: str, owner: Object) -> Object:
    assert revision.data is not None
    hashes = {"roleHashes": dict(revision.role_hashes)} if revision.role_hashes else {}
    return {
        "apiVersion": "apps/v1",
        "kind": "ControllerRevision",
        "metadata": {
            "name": names.revision_name(serving_name, revision.label),
            "namespace": namespace,
            "labels": {Label.NAME: serving_name, Label.REVISION: revision.label},
            "ownerReferences": [owner],
        },
        "revision": revision.number,
        "data": revision.data.json | hashes,
    }
