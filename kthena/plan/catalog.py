"""A ModelServing's revisions: which one the spec stands for, which others make the same pods, and which to keep."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import count

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import CONTROLLER_REVISION
from kthena.k8s.objects import Object, canonical, digest
from kthena.plan.actions import Write
from kthena.plan.memo import Recall
from kthena.plugins.builder import ChainBuilder
from kthena.plugins.instance import HookError
from kthena.render.blueprint import Blueprint, owner_reference
from kthena.render.live import LiveSpec
from kthena.revisions.equality import instances_for, same_revision, same_role
from kthena.revisions.stored import Revision, RevisionData, adoption_annotations, read_revision, revision_object
from kthena.state.pods import PodView, Trouble
from kthena.state.record import Record
from kthena.state.snapshot import ObjectView

DEFAULT_HISTORY_LIMIT = 10
_VOUCHING = ("observedGeneration", "updateRevision", "replicas", "updatedReplicas")


class Catalog:
    def __init__(
        self,
        live: LiveSpec,
        status: Object,
        stored: Mapping[str, ObjectView],
        pods: Collection[PodView],
        record: Record,
        builder: ChainBuilder,
        recall: Recall,
    ) -> None:
        self._live, self._record, self._builder, self._recall = live, record, builder, recall
        self._serving = live.serving
        self.writes: list[Write] = []
        self.troubles: dict[str, Trouble] = {}
        self.hook_errors: list[HookError] = []
        self.collided = False
        self._verdicts: dict[str, dict[str, bool | None]] = {}
        self._blueprints: dict[str, Blueprint | None] = {}
        self.revisions = {revision.label: revision for revision in map(self._read, stored.values())}
        self.counts = record.counts | {
            role.name: role.replicas for role in self._serving.spec.template.roles if live.data
        }
        self.inherited = record.inherited or {key: status.get(key) for key in _VOUCHING}
        self._take_over(self.inherited, pods)
        self.update: str = record.update or status.get("updateRevision", "")
        self.digest = record.digest
        self.stands_for_spec = False
        if live.data is not None:
            self._find_update(live.data, status)

    def _read(self, view: ObjectView) -> Revision:
        return self._recall.cached(
            ("revision", view.name), view.resource_version, lambda _: read_revision(view.body, self._serving.name)
        )

    def _take_over(self, status: Object, pods: Collection[PodView]) -> None:
        """Completes what upstream's controller stored, which has no chain and no scheduler, from the live spec."""
        live, spec = self._live, self._serving.spec
        for revision in list(self.revisions.values()):
            if revision.bare_roles is None:
                continue
            self.counts = {name: role.replicas for name, role in revision.bare_roles.items()} | self.counts
            shaped_by = frozenset(
                instance.name
                for instance in live.instances
                if instance.installed.shapes_pods or not instance.installed.plugin
            )
            data = RevisionData(spec.scheduler_name, tuple(spec.plugins), revision.bare_roles, shaped_by)
            adopted = replace(revision, data=data, role_hashes=_role_hashes(pods, revision.label))
            # An invalid spec may be good enough to heal with, but not to be stored for good.
            if spec.template.roles:
                self.revisions[revision.label] = adopted
            if live.data is not None:
                self._patch(revision, {"metadata": {"annotations": adoption_annotations(adopted)}})
        if (
            live.data is None
            or self._record.digest
            or status.get("observedGeneration") != self._serving.metadata.generation
        ):
            return
        # The status vouches for this spec, so it says which of the missing revisions' pods were made from it.
        finished = (status["updatedReplicas"] or 0) == (status["replicas"] or 0)
        vouched = {pod.revision for pod in pods if finished or pod.revision == status.get("updateRevision")}
        for label in sorted(
            filter(None, vouched - self.revisions.keys()), key=lambda each: each == status.get("updateRevision")
        ):
            self._store(label, live.data, _role_hashes(pods, label))

    def _find_update(self, data: RevisionData, status: Object) -> None:
        record = self._record
        # While the text is unchanged, so is the answer, whatever an upgraded plugin now makes of it.
        if record.digest == data.written_digest and record.update not in self.revisions:
            self._store(record.update, data)
        elif not (record.digest == data.written_digest and self.revisions[record.update].data):
            preferred = (record.update, status.get("updateRevision"))
            ranked = sorted(self.revisions.values(), key=lambda each: (each.label not in preferred, -each.number))
            match = next((each for each in ranked if each.data and same_revision(each.data, data, self._builder)), None)
            try:
                self.update = match.label if match else self._store(self._new_label(data), data)
            except HookError as error:
                self.hook_errors.append(error)
                return
        self.digest, self.stands_for_spec = data.written_digest, True
        update = self.revisions[self.update]
        if any(other.number >= update.number for other in self.revisions.values() if other is not update):
            self.revisions[self.update] = replace(update, number=self._next_number())
            self._patch(update, {"revision": self.revisions[self.update].number})

    def _new_label(self, data: RevisionData) -> str:
        name = self._live.chain.revision_hash(canonical(data.json)) or digest(data.json)[:10]
        # The record also knows of revisions whose object has been deleted under their pods.
        taken = {*self.revisions, self._record.update, *self._record.verdicts}
        self.collided = name in taken
        return next(label for n in count() if (label := f"{name}-{n}" if n else name) not in taken)

    def _next_number(self) -> int:
        return 1 + max((revision.number for revision in self.revisions.values()), default=0)

    def _store(self, label: str, data: RevisionData, role_hashes: Mapping[str, str] | None = None) -> str:
        revision = self.revisions[label] = Revision(label, self._next_number(), data, role_hashes=role_hashes or {})
        body = revision_object(revision, self._serving.name, self._serving.namespace, owner_reference(self._serving))
        self.writes.append(Write("create", CONTROLLER_REVISION, body["metadata"]["name"], body))
        return label

    def _patch(self, revision: Revision, patch: Object) -> None:
        self.writes.append(Write("patch", CONTROLLER_REVISION, self._name(revision.label), patch, revision.uid))

    def _name(self, label: str) -> str:
        return names.revision_name(self._serving.name, label)

    def data(self, label: str) -> RevisionData | None:
        revision = self.revisions.get(label)
        return revision.data if revision else None

    def is_current(self, label: str, role: str) -> bool | None:
        """Whether this role's pods on that revision are what the update revision would make."""
        if label == self.update:
            return True
        verdicts = self._verdicts.setdefault(label, {})
        if role not in verdicts:
            verdicts[role] = self._judge(label, role)
        return verdicts[role]

    def verdicts(self, labels: Iterable[str]) -> dict[str, dict[str, bool | None]]:
        """For the record."""
        roles = {label: {*data.roles} if (data := self.data(label)) else set() for label in (self.update, *labels)}
        return {
            label: {role: self.is_current(label, role) for role in own | roles[self.update]}
            for label, own in roles.items()
            if label != self.update
        }

    @property
    def terms(self) -> object:
        """Everything that its answers depend on."""
        stored = {label: revision.data for label, revision in self.revisions.items()}
        record = self._record
        return self._live, stored, self.update, self.stands_for_spec, self.counts, record.update, record.verdicts

    def _judge(self, label: str, role: str) -> bool | None:
        record = self._record
        before = {role: True} if label == record.update else record.verdicts.get(label, {})
        unedited = record.update == self.update or self._same_as_update(record.update, role)
        if before.get(role) and unedited:
            return True
        verdict = self._same_as_update(label, role)
        # What cannot be compared is left alone, until the user edits the role.
        if verdict is None and role in before and (before[role] is False or unedited is False):
            return False
        return verdict

    def _same_as_update(self, label: str, role: str) -> bool | None:
        data, update = self.data(label), self.data(self.update)
        if update is not None and role not in update.roles:
            return False
        if data is None or update is None:
            return None
        return self._recall.cached(
            ("same", label, role), (data, update), lambda _: same_role(data, update, role, self._builder)
        )

    def blueprint(self, label: str, *, report: bool = True) -> Blueprint | None:
        """How to render that revision, or `None`, with the reason in `troubles`."""
        if label not in self._blueprints:
            revision = self.revisions.get(label)
            inputs = (
                # By text, as the copy that comes back from the server is the one that was just stored.
                revision and revision.data and (revision.data.written_digest, revision.role_hashes),
                self._live,
                self.counts,
                self.stands_for_spec and label == self.update,
            )
            self._blueprints[label] = self._recall.cached(("blueprint", label), inputs, lambda _: self._draw(label))
        if report and self._blueprints[label] is None and label not in self.troubles:
            self.troubles[label] = self._why_not(label)
        return self._blueprints[label]

    def _draw(self, label: str) -> Blueprint | None:
        data, live = self.data(label), self._live
        if data is None:
            return None
        if self.stands_for_spec and label == self.update:
            return Blueprint(self.revisions[label], live.chain, live.serving, self.counts)
        instances = instances_for(data, live.instances, self._builder, live_is_valid=live.data is not None)
        if any(instance.plugin is None for instance in self._builder.with_defaults(instances)):
            return None
        return Blueprint(self.revisions[label], self._builder.chain(instances), live.serving, self.counts)

    def _why_not(self, label: str) -> Trouble:
        name = f"ControllerRevision {self._name(label)}"
        outcome = (
            "its pods run on, but losing one has its unit replaced from the spec, as `kthena rollout restart` does"
        )
        revision = self.revisions.get(label)
        if revision is None:
            return Trouble("RevisionMissing", f"{name} is missing, so {outcome}")
        if revision.data is None:
            return Trouble("RevisionUnreadable", f"{name} {revision.error or 'needs a valid spec'}, so {outcome}")
        instances = self._builder.with_defaults(instances_for(revision.data, (), self._builder, live_is_valid=True))
        problems = "; ".join(f"{instance.name}: {problem}" for instance in instances for problem in instance.problems)
        return Trouble("RevisionUnreadable", f"{name} has a plugin that no longer loads ({problems}), so {outcome}")

    def prune(self, in_use: Collection[str]) -> list[Write]:
        limit = self._serving.spec.revision_history_limit
        unused = [each for each in self.revisions.values() if each.label not in in_use and each.uid]
        unused.sort(key=lambda each: (each.number, each.created), reverse=True)
        surplus = unused[DEFAULT_HISTORY_LIMIT if limit is None else limit :] if self.stands_for_spec else []
        return [Write("delete", CONTROLLER_REVISION, self._name(each.label), uid=each.uid) for each in surplus]


def _role_hashes(pods: Collection[PodView], label: str) -> dict[str, str]:
    samples = {pod.place[1]: pod for pod in pods if pod.revision == label and pod.place}
    hashes = {role: pod.body["metadata"]["labels"].get(Label.ROLE_TEMPLATE_HASH) for role, pod in samples.items()}
    return {role: value for role, value in hashes.items() if value}
