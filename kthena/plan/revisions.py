"""What the planner asks about any revision: how to render it, and how its roles compare with the update revision's."""

from collections.abc import Iterable, Sequence

from kthena.api import names
from kthena.api.models import PluginEntry
from kthena.k8s.objects import Object, canonical
from kthena.plan.cache import CacheSession
from kthena.plan.update_revision import Target
from kthena.plugins.cluster import Cluster
from kthena.plugins.instance import HookError, PluginInstance
from kthena.render.blueprint import Blueprint
from kthena.render.compare import compare_rendered, image_changes
from kthena.render.live_spec import LiveSpec
from kthena.revisions.equality import Comparison, applied_plugins, compare_role, instances_for
from kthena.state.pods import Trouble
from kthena.state.record import Record

# The record is one ConfigMap. A larger chain is not recorded, and an invalid spec then uses the update revision's.
_MAX_RECORDED_CHAIN_BYTES = 256 * 1024
_WITHOUT_REVISION = (
    "its pods run on, but losing one has its unit replaced from the spec, as `kthena rollout restart` does"
)
_AS_RECORDED = {Comparison.SAME: True, Comparison.REPLACE: False, Comparison.UNKNOWN: None}


class Revisions:
    """Every answer follows from the constructor's arguments. They are worked out when first asked for."""

    def __init__(self, target: Target, live: LiveSpec, record: Record, cache: CacheSession) -> None:
        self._target, self._live, self._record, self._cache = target, live, record, cache
        self._comparisons: dict[tuple[str, str], Comparison] = {}
        self._blueprints: dict[str, Blueprint | None] = {}
        self.data = target.history.data
        stored = target.history.revisions.values()
        upstream = {name: role.replicas for each in stored for name, role in (each.bare_roles or {}).items()}
        in_spec = {role.name: role.replicas for role in live.serving.spec.template.roles if live.data}
        self.counts = upstream | record.counts | in_spec
        """Each role's replicas: from the spec, or as they last were."""
        update = self.data(target.update)
        recorded = (record.chain, record.invalid or not record.digest)
        inputs = (live, update and update.written_digest, target.stands_for_spec, recorded)
        self._instances, self.chain_to_record = cache.value("chain", inputs, lambda _: self._last_valid_chain())
        revisions = {each.label: (each.data and each.data.written_digest, each.number) for each in stored}
        update_terms = (target.update, target.stands_for_spec, record.update, record.verdicts)
        self.inputs = (live, self._instances, revisions, self.counts, update_terms)
        """For a cache's key."""

    def _last_valid_chain(self) -> tuple[Sequence[PluginInstance], tuple[Object, ...] | None]:
        """While the spec is invalid, a typo must neither drop a ready hook nor bring back one that was removed."""
        live, record, update = self._live, self._record, self.data(self._target.update)
        stored = tuple(entry.to_json() for entry in update.plugins) if update else ()
        instances = live.instances
        if live.data is None:
            entries = map(PluginEntry.model_validate, stored if record.chain is None else record.chain)
            instances = tuple(map(self._cache.builder.instance, entries))
            if record.chain is None and (record.invalid or not record.digest):
                # It was never recorded. The best guess is what still parses, and the stored chain for the rest.
                working = [each for each in live.instances if each.plugin]
                return [*working, *(each for each in instances if each.name not in {w.name for w in working})], None
        chain = tuple(each.entry.to_json() for each in instances)
        is_implied = self._target.stands_for_spec and chain == stored
        return instances, None if is_implied or len(canonical(chain)) > _MAX_RECORDED_CHAIN_BYTES else chain

    def blueprint(self, label: str) -> Blueprint | None:
        """`None` when it cannot be rendered. `trouble_with` says why."""
        if label not in self._blueprints:
            revision = self._target.history.revisions.get(label)
            # By text, as the copy that comes back from the server is the one that was just stored.
            stored = revision and revision.data and (revision.data.written_digest, revision.role_hashes)
            inputs = (stored, self._live, self._instances, self.counts, self._is_live(label))
            self._blueprints[label] = self._cache.value(("blueprint", label), inputs, lambda _: self._draw(label))
        return self._blueprints[label]

    def can_render(self, label: str, role: str) -> bool:
        blueprint = self.blueprint(label)
        return blueprint is not None and role in blueprint.data.roles

    def nearest(self, label: str, role: str) -> Blueprint | None:
        """For a hook's context: that revision, or the update revision if that one cannot be read."""
        return next(
            (self.blueprint(each) for each in (label, self._target.update) if self.can_render(each, role)), None
        )

    def _is_live(self, label: str) -> bool:
        return self._target.stands_for_spec and label == self._target.update

    def _draw(self, label: str) -> Blueprint | None:
        data, builder, chain = self.data(label), self._cache.builder, self._live.chain
        if data is None:
            return None
        if not self._is_live(label):
            instances = instances_for(data, self._instances, builder)
            if any(each.plugin is None for each in builder.with_defaults(instances)):
                return None
            chain = builder.chain(instances)
        return Blueprint(self._target.history.revisions[label], chain, self._live.serving, self.counts)

    def trouble_with(self, label: str) -> Trouble:
        name = f"ControllerRevision {names.revision_name(self._live.serving.name, label)}"
        revision, builder = self._target.history.revisions.get(label), self._cache.builder
        if revision is None:
            return Trouble("RevisionMissing", f"{name} is missing, so {_WITHOUT_REVISION}")
        if revision.data is None:
            return Trouble(
                "RevisionUnreadable", f"{name} {revision.error or 'needs a valid spec'}, so {_WITHOUT_REVISION}"
            )
        instances = builder.with_defaults(instances_for(revision.data, (), builder))
        problems = "; ".join(f"{each.name}: {problem}" for each in instances for problem in each.problems)
        return Trouble(
            "RevisionUnreadable", f"{name} has a plugin that no longer loads ({problems}), so {_WITHOUT_REVISION}"
        )

    def compare(self, label: str, role: str) -> Comparison:
        """This role's pods on that revision, against what the update revision would make."""
        if label == self._target.update:
            return Comparison.SAME
        if (label, role) not in self._comparisons:
            self._comparisons[label, role] = self._compare_with_recorded(label, role)
        return self._comparisons[label, role]

    def image_changes(self, label: str | None, target: str, place: tuple[int, str, int, int]) -> dict[str, str] | None:
        """The images that turn the pod in that place from one revision into the other's. `None` if it takes more."""
        role, builder = place[1], self._cache.builder
        old, new = self.blueprint(label or ""), self.blueprint(target)
        if not (old and new and role in old.roles and role in new.roles):
            return None
        if old is new or (target == self._target.update and self.compare(old.label, role) is Comparison.SAME):
            return {}
        if not (old.chain.implementing("on_pod_create") or new.chain.implementing("on_pod_create")):
            place = 0, role, 0, min(1, place[3])

        def compare(cluster: Cluster) -> dict[str, str] | None:
            before, after = (
                (each.scheduler_name, each.roles[role].worker_replicas, applied_plugins(each, role, builder)[-1])
                for each in (old.data, new.data)
            )
            try:
                pods = (each.pod(each.pod_context(cluster, *place)) for each in (old, new))
                return image_changes(*pods) if before == after else None
            except HookError:
                return None

        return self._cache.value(("images", label, target, place), (old, new), compare)

    def verdicts(self, labels: Iterable[str]) -> dict[str, dict[str, bool | None]]:
        """The comparisons, as the record holds them."""
        update = self._target.update
        roles = {label: {*data.roles} if (data := self.data(label)) else set() for label in (update, *labels)}
        return {
            label: {role: _AS_RECORDED[self.compare(label, role)] for role in own | roles[update]}
            for label, own in roles.items()
            if label != update
        }

    def _compare_with_recorded(self, label: str, role: str) -> Comparison:
        """A role that was recorded as the same stays so until the user edits it, whatever plugins now do."""
        record = self._record
        recorded = {role: True} if label == record.update else record.verdicts.get(label, {})
        edit = Comparison.SAME if record.update == self._target.update else self._compare_now(record.update, role)
        if recorded.get(role) and edit is Comparison.SAME:
            return Comparison.SAME
        found = self._compare_now(label, role)
        # What cannot be compared is left alone, until the user edits the role.
        if found is Comparison.UNKNOWN and role in recorded and (recorded[role] is False or edit is Comparison.REPLACE):
            return Comparison.REPLACE
        return found

    def _compare_now(self, label: str, role: str) -> Comparison:
        data, update = self.data(label), self.data(self._target.update)
        if update is not None and role not in update.roles:
            return Comparison.REPLACE
        if data is None or update is None:
            return Comparison.UNKNOWN
        old, new = self.blueprint(label), self.blueprint(self._target.update)

        def compare(cluster: Cluster) -> Comparison:
            as_written = compare_role(data, update, role, self._cache.builder)
            if as_written is Comparison.SAME and old and new:
                return compare_rendered(old, new, role, cluster)
            return as_written

        inputs = (data.written_digest, update.written_digest, old, new)
        return self._cache.value(("compare", label, role), inputs, compare, keep=Comparison.UNKNOWN.__ne__)
