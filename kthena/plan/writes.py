"""Turns the units, as the plan has left them, into writes."""

from collections import Counter
from collections.abc import Mapping

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object
from kthena.k8s.times import format_time
from kthena.plan.actions import MAX_CREATES, Write
from kthena.plan.companions import Companions
from kthena.plan.judging import can_render
from kthena.plan.ready_hooks import hook_annotations
from kthena.plan.resting import is_still
from kthena.plan.situation import Situation
from kthena.plan.stuck import report_if_stuck
from kthena.plan.units import Group, Replica
from kthena.plugins.cluster import Cluster
from kthena.plugins.results import Pod
from kthena.render.companions import Companion, Key
from kthena.render.group import GroupObjects, Slot, render_group
from kthena.state.pods import PodView


def plan_writes(situation: Situation) -> list[list[Write]]:
    writer = _Writer(situation)
    for group in situation.active:
        writer.add(group)
    situation.memo.recheck_from = writer.next_to_recheck
    of_serving = writer.companions.of_serving()
    pruned_first, pruned_last = writer.companions.prune()
    return [
        # A backend gets its pods before its route, and loses its route before its pods, and those before they go.
        writer.patches,
        of_serving,
        writer.withdrawals,
        pruned_first,
        writer.deletes,
        pruned_last,
        writer.before_pods,
        writer.creates,
        writer.after_pods,
    ]


class _Writer:
    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self.companions = Companions(situation)
        self.patches: list[Write] = []
        self.withdrawals: list[Write] = []
        self.deletes: list[Write] = []
        self.before_pods: list[Write] = []
        self.creates: list[Write] = []
        self.after_pods: list[Write] = []
        self._creates_by_lane = Counter[tuple[str, str]]()
        self._dead = set(situation.dead_pods)
        # After an edit or a restart every group is rendered again to check its objects. That is spread over several
        # plans, so that it holds up neither the event loop nor, with it, the lease.
        self._pods_to_recheck = max(MAX_CREATES, len(situation.holdings.pods) // 8)
        self.next_to_recheck = 0

    def add(self, group: Group) -> None:
        said = self._said()
        for replica in group.replicas:
            self._existing_pods(group, replica)
        wanted = self._standing_group(group) if group.teardown is None else None
        if wanted is not None and self._said() == said and is_still(group):
            situation = self._situation
            had = list(situation.companions_in(situation.holdings.groups.get(group.ordinal)))
            if {each.key for each in wanted} == {(kind, child.name) for kind, child in had} and not any(
                child.terminating for _, child in had
            ):
                situation.idle[group] = frozenset(kind for kind, _ in had)

    def _said(self) -> int:
        """Goes up with everything that this plan does or says."""
        situation, steps = self._situation, (self.patches, self.withdrawals, self.before_pods, self.after_pods)
        return sum(map(len, steps)) + len(situation.troubles) + len(situation.wanted_outcomes)

    def _existing_pods(self, group: Group, replica: Replica) -> None:
        situation = self._situation
        doomed = group.teardown is not None or replica.teardown is not None
        blueprint = None if doomed else situation.catalog.blueprint(replica.revision)
        has_hooks = (
            blueprint is not None and blueprint.chain.implementing("on_pod_ready") and can_render(situation, replica)
        )
        serves = situation.record.routed and replica.available and not doomed and not group.draining
        entry = replica.pods.get(0)
        needs = ((POD, entry.name),) if entry else ()
        for pod in replica.pods.values():
            if pod.terminating:
                report_if_stuck(situation, POD, pod)
                continue
            metadata: Object = {}
            serving = group.revision if serves and pod is entry else None
            if pod.serving != serving:
                metadata["labels"] = {Label.SERVING: serving and "true", Label.SERVING_REVISION: serving}
            if blueprint and has_hooks and (annotations := hook_annotations(situation, blueprint, pod)):
                metadata["annotations"] = annotations
            if metadata:
                step = self.withdrawals if "labels" in metadata and serving is None else self.patches
                step.append(Write("patch", POD, pod.name, {"metadata": metadata}, pod.uid))
            if doomed or pod in self._dead:
                self._delete(pod, needs)

    def _delete(self, pod: PodView, needs: tuple[Key, ...]) -> None:
        self.deletes.append(Write("delete", POD, pod.name, uid=pod.uid, needs=needs))

    def _standing_group(self, group: Group) -> list[Companion] | None:
        """Gives the companions that it should have, if they are known."""
        situation = self._situation
        standing = [replica for replica in group.replicas if replica.teardown is None]
        refills = situation.spec.recovery_policy == "None"
        lacking = [each for each in standing if len(each.pods) < each.size and (refills or not each.whole)]
        # Counted for each shape, so that one which a quota refuses cannot keep the others from healing.
        if lacking and all(self._creates_by_lane[each.revision, each.role] >= MAX_CREATES for each in lacking):
            # Its turn comes in a later plan, which the writes of this one bring about.
            self._hold(group, standing)
            return None
        rendered = self._render(group, fresh=bool(lacking))
        if rendered is None:
            self._hold(group, standing)
            return None
        pods, objects = rendered
        for error in objects.errors:
            situation.hook_failed(error)
        if objects.errors or not situation.valid:
            self._hold(group, standing)
        present = [self.companions.want(each, self.before_pods) for each in objects.gang.values()]
        for companion in objects.of_group:
            self.companions.want(companion, self.before_pods)
        of_replicas = [each for replica in standing for each in objects.of_replica[replica.role, replica.ordinal]]
        for companion in of_replicas:
            self.companions.want(companion, self.after_pods)
        if pods and all(present):
            order = list(group.wanted)
            for replica in sorted(lacking, key=lambda each: (order.index(each.role), each.ordinal)):
                self._create(group, replica, pods, tuple(objects.gang))
        return [*objects.gang.values(), *objects.of_group, *of_replicas]

    def _hold(self, group: Group, replicas: list[Replica]) -> None:
        self.companions.hold((group.ordinal, None))
        for replica in replicas:
            self.companions.hold((group.ordinal, names.role_id(replica.role, replica.ordinal)))

    def _render(self, group: Group, *, fresh: bool) -> tuple[Mapping[str, Pod], GroupObjects] | None:
        """The group's objects, and its pods too when `fresh`."""
        situation, catalog = self._situation, self._situation.catalog
        update = catalog.blueprint(situation.update, report=False) if situation.valid else None
        blueprint = update if situation.by_role and situation.may_roll else catalog.blueprint(group.revision)
        slots = []
        for replica in sorted(group.staying, key=lambda each: (each.role, each.ordinal)):
            own = catalog.blueprint(replica.revision)
            if own is None or replica.role not in own.data.roles:
                return None
            follows_update = update is not None and blueprint is update and replica.current
            slots.append(Slot(replica.role, replica.ordinal, own, update if update and follows_update else own))
        if blueprint is None:
            return None
        pods: dict[str, Pod] = {}

        def render(cluster: Cluster) -> GroupObjects:
            made, objects = render_group(group.ordinal, blueprint, slots, cluster)
            pods.update(made)
            return objects

        remembered = situation.memo.groups[group.ordinal]
        result = None if fresh else remembered.rendered
        if result is None or not situation.recall.is_fresh(result, (blueprint, slots)):
            if not fresh and (self._pods_to_recheck <= 0 or group.ordinal < situation.memo.recheck_from):
                if self._pods_to_recheck <= 0:
                    self.next_to_recheck = self.next_to_recheck or group.ordinal
                situation.plan.wake_at = situation.now
                return None
            result = situation.recall.computed((blueprint, slots), render)
            # One that fails is rendered in every plan, and must not keep the others from their turn.
            self._pods_to_recheck -= 0 if fresh or result.value.errors else len(pods)
        remembered.rendered = None if result.value.errors else result
        return pods, result.value

    def _create(self, group: Group, replica: Replica, pods: Mapping[str, Pod], needs: tuple[Key, ...]) -> None:
        situation = self._situation
        blueprint = situation.catalog.blueprint(replica.revision)
        assert blueprint is not None
        for worker in replica.missing:
            name = names.pod_name(situation.serving.name, group.ordinal, replica.role, replica.ordinal, worker)
            annotations = pods[name]["metadata"].setdefault("annotations", {})
            if hooks := blueprint.chain.ready_hooks(replica.role, entry=worker == 0):
                annotations[names.READY_HOOKS_REQUIRED] = ",".join(sorted(key for key, _ in hooks))
            if asked := situation.restart_times.get(replica.role):
                annotations[names.RESTARTED_AT] = format_time(asked, "microseconds")
            if not annotations:
                del pods[name]["metadata"]["annotations"]
            self._creates_by_lane[replica.revision, replica.role] += 1
            self.creates.append(
                Write("create", POD, name, pods[name], lane=(replica.revision, replica.role), needs=needs)
            )
