"""A ModelServing's stored revisions, and the spec that goes back to one of them."""

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kthena.api import names
from kthena.api.models import PluginEntry
from kthena.api.names import Label
from kthena.api.problems import UserError
from kthena.cli.connection import get_serving
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.k8s.objects import Object, clone, controller_uid
from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.registry import Registry
from kthena.revisions.equality import instances_for
from kthena.revisions.stored import Revision, RevisionData, read_revision
from kthena.state.record import Record
from kthena.state.record_format import DamagedRecordError, NewerRecordError, decode

if TYPE_CHECKING:
    from kthena.client.client import Client

_LIVE_ROLE_FIELDS = ("replicas", "maxUnavailable", "maxSurge", "partition")


@dataclass(frozen=True)
class History:
    serving: Object
    revisions: list[Revision]
    """Oldest first."""
    pods: Counter[str]
    record: Record

    @property
    def update(self) -> Revision | None:
        label = self.serving.get("status", {}).get("updateRevision")
        return next((revision for revision in self.revisions if revision.label == label), None)

    def entries(self) -> list[Object]:
        return [
            {
                "number": revision.number,
                "revision": revision.label,
                "spec": revision is self.update,
                "pods": self.pods[revision.label],
                "created": revision.created,
                "images": _images(revision),
                "plugins": sorted(revision.data.shaped_by) if revision.data else [],
            }
            for revision in self.revisions
        ]

    def find(self, number: int) -> Revision:
        """By number, or for 0 the one before the spec's."""
        status = self.serving.get("status", {})
        if not number and status.get("observedGeneration") != self.serving["metadata"]["generation"]:
            raise UserError("the controller has not seen the last edit yet; try again, or give --to-revision")
        # An invalid spec has no revision, so the last one stored is the one before it.
        spec_is_stored = self.record.digest and not self.record.invalid
        matches = [
            revision
            for revision in self.revisions
            if (revision.number == number if number else revision is not self.update or not spec_is_stored)
        ]
        if not matches:
            known = ", ".join(str(revision.number) for revision in self.revisions) or "none"
            raise UserError(f"there is no {f'revision {number}' if number else 'earlier revision'}; stored: {known}")
        if matches[-1].data is None:
            raise UserError(f"revision {matches[-1].number} {matches[-1].error or 'has not been taken over yet'}")
        return matches[-1]


def _images(revision: Revision) -> list[str]:
    roles = (revision.data.roles if revision.data else revision.bare_roles or {}).values()
    templates = [template for role in roles for template in (role.entry_template, role.worker_template) if template]
    return list(
        dict.fromkeys(str(each.get("image")) for template in templates for each in template.spec.get("containers", ()))
    )


async def read_history(client: "Client", namespace: str, name: str) -> History:
    serving = await get_serving(client, namespace, name)
    selector, uid = {"labelSelector": f"{Label.NAME}={name[:63]}"}, serving["metadata"]["uid"]
    stored, pods = [
        [obj for obj in await client.list(kind, namespace, selector) if controller_uid(obj) == uid]
        for kind in (CONTROLLER_REVISION, POD)
    ]
    revisions = sorted((read_revision(obj, name) for obj in stored), key=lambda each: (each.number, each.created))
    config_map = await client.get(CONFIG_MAP, namespace, names.record_name(name))
    try:
        record = decode(config_map) if config_map else Record()
    except DamagedRecordError:
        # The controller reports and rebuilds it. An undo must not wait for that.
        record = Record()
    except NewerRecordError as error:
        raise UserError(str(error)) from None
    return History(
        serving, revisions, Counter(pod["metadata"]["labels"].get(Label.REVISION, "") for pod in pods), record
    )


def undone_spec(history: History, target: Revision) -> Object:
    assert target.data is not None
    spec: Object = clone(history.serving["spec"])
    live = {role["name"]: role for role in spec["template"]["roles"]}
    shapes = {shape["name"]: shape for shape in target.data.json["data"]}
    spec["template"]["roles"] = [
        {"replicas": history.record.counts.get(name, 1)}
        | {key: value for key, value in live.get(name, {}).items() if key in _LIVE_ROLE_FIELDS}
        | shapes[name]
        for name in dict.fromkeys([*(name for name in live if name in shapes), *shapes])
    ]
    spec["schedulerName"] = target.data.scheduler_name
    update = history.update and history.update.data
    if history.record.invalid or not update or _shaping(update) != _shaping(target.data):
        spec["plugins"] = [entry.to_json() for entry in _undone_chain(spec.get("plugins", []), target.data)]
    return spec


def _shaping(data: RevisionData) -> list[PluginEntry]:
    return [entry for entry in data.plugins if entry.name in data.shaped_by]


def _undone_chain(written: list[Object], target: RevisionData) -> list[PluginEntry]:
    """What shaped pods as stored, and the rest as it is now. Where the two cannot be told apart here, all as stored."""
    builder = ChainBuilder(Registry())
    live = [builder.instance(PluginEntry.model_validate(entry)) for entry in written]
    if any(instance.plugin is None or instance.implements("expand_chain") for instance in live):
        return list(target.plugins)
    return [instance.entry for instance in instances_for(target, live, builder)]
