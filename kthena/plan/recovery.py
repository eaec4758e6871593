"""Applies the recovery policy to lost and failing pods."""

from collections.abc import Sequence
from math import ceil, floor

from kthena.api import names
from kthena.plan.actions import Action, Decision, Effects, Failure, Rebuild
from kthena.plan.context import PlanContext
from kthena.plan.health import assess_group
from kthena.plan.transitions import apply_to_group
from kthena.plan.units import Group, Replica
from kthena.plugins.results import Event
from kthena.state.observed_units import ReplicaId
from kthena.state.pods import RESTART_REPORT_SECONDS, PodView, Trouble, evidence
from kthena.state.record import FailedOn, Failures, ReplicaRecord

FIRST_BACKOFF_SECONDS = 2
MAX_BACKOFF_SECONDS = 300
HEALTHY_RESET_SECONDS = 600
# One that stays unready for longer is hung and not busy, and a drain would only delay its fix.
MAY_BE_BUSY_SECONDS = 300
_NONE = Failures()


def backoff(rebuilds: int) -> int:
    return min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS << min(rebuilds - 1, 16)) if rebuilds else 0


def recover(ctx: PlanContext, group: Group, effects: Effects) -> Group:
    tracked = {each.id: _track_failures(ctx, group, each, effects) for each in group.replicas if each.teardown is None}
    changed = {each.id: tracked[each.id] for each in group.replicas if tracked.get(each.id, each.record) != each.record}
    if changed:
        group = assess_group(ctx, group.observed.with_replicas(changed))
    standing, policy = [each for each in group.replicas if each.teardown is None], ctx.recovery.policy
    unready = [each for each in standing if not each.ready]
    # The replicas that stand or fall together, and the unit that they make.
    units: list[tuple[ReplicaId | None, list[Replica]]] = [(each.id, [each]) for each in unready]
    if unready and policy == "ServingGroupRecreate":
        units = [(None, standing)]
    decisions, blamed = [], {}
    for unit, replicas in units:
        pods = [pod for replica in replicas for pod in replica.pods.values()]
        is_held = ctx.paused and not all(pod.terminating for pod in pods)
        if is_held or not all(ctx.revisions.can_render(each.revision, each.role) for each in replicas):
            # Nothing is rebuilt, but a pod that has only lost its name label should still get it back.
            effects.presumed_lost += _missing(ctx, group, replicas)
            rebuilds = _rebuilds(replicas)
            effects.failures += (_failure(pod, since, rebuilds, None) for _, pod, since in _failing(replicas))
            continue
        what = "the pod" if policy == "None" else ctx.unit_name(group.ordinal, unit)
        if policy != "None" and _report_loss(ctx, group, replicas, what, effects):
            decisions.append(Decision(Action.REBUILD, group.ordinal, unit, "a pod was lost", planned=False))
        elif late := [pod for pod in pods if pod.update_deadline and not effects.waits_until(pod.update_deadline)]:
            why = f"pod {late[0].name} did not start on its new images in time"
            cause = f" ({late[0].cause.reason})" if late[0].cause else ""
            message = f"Rebuilding {ctx.unit_name(group.ordinal, unit)}: {why}{cause}"
            effects.events.append(Event("Warning", "UpdateTimedOut", message))
            effects.rebuilds.append(_rebuild("UpdateTimedOut", replicas))
            now, trouble = ceil(ctx.now), Trouble("UpdateTimedOut", why + cause)
            effects.failures.append(Failure(now, late[0].name, late[0], trouble, _rebuilds(replicas), now))
            decisions.append(Decision(Action.REBUILD, group.ordinal, unit, why, planned=False))
        elif overdue := _overdue(ctx, replicas, effects):
            replica, record, pod = overdue
            blamed[replica] = record
            effects.evidence.append(Event("Warning", "PodFailed", f"Rebuilding {what}: {evidence(pod)}"))
            if policy == "None":
                effects.rebuilds.append(Rebuild(_cause(pod).reason, [pod.name]))
                effects.dead_pods.append(pod.name)
            else:
                effects.rebuilds.append(_rebuild(_cause(pod).reason, replicas))
                decisions.append(Decision(Action.REBUILD, group.ordinal, unit, f"pod {pod.name} failed", planned=False))
    if blamed:
        group = assess_group(ctx, group.observed.with_replicas(blamed))
    effects.decisions += decisions
    return apply_to_group(ctx, group, decisions)


def _is_failing(ctx: PlanContext, pod: PodView, forgiven: int | None) -> bool:
    if pod.ready or pod.terminating:
        return False
    if ctx.recovery.policy == "None":
        return pod.finished
    return pod.finished or pod.down or (pod.restarted and forgiven != pod.restarts)


def _track_failures(ctx: PlanContext, group: Group, replica: Replica, effects: Effects) -> ReplicaRecord:
    record, before, pods = replica.record, replica.record.health, replica.pods.values()
    if record.in_place and not _is_settling(group, replica, *record.in_place, effects):
        record = record._replace(in_place=None)
    if replica.ready and before == _NONE and not any(pod.restarts for pod in pods):
        return record
    forgiven = {worker: count for worker, count in before.forgiven if worker in replica.pods}
    since, failing = dict(before.failing), {}
    for worker, pod in replica.pods.items():
        if pod.ready and pod.restarts and not 0 < pod.last_start < pod.ready_changed - RESTART_REPORT_SECONDS:
            forgiven[worker] = pod.restarts
        if _is_failing(ctx, pod, forgiven.get(worker)) and (pod.finished or not record.in_place):
            failing[worker] = since.get(worker, ceil(ctx.now))
    rebuilds, ready_since = before.rebuilds, before.ready_since
    if ready_since is not None:
        ready_since = (ready_since or floor(ctx.now)) if replica.ready else 0
    if rebuilds and replica.ready:
        rebuilds *= effects.waits_until((ready_since or max(pod.created for pod in pods)) + HEALTHY_RESET_SECONDS)
    after = before._replace(
        rebuilds=rebuilds,
        blamed=before.blamed if before.blamed in failing else None,
        failing=tuple(sorted(failing.items())),
        forgiven=tuple(sorted(forgiven.items())),
        ready_since=ready_since if rebuilds else None,
        evicted=before.evicted and not replica.ready,
        left_traffic=_left_traffic(ctx, replica, effects),
    )
    return record._replace(health=after)


def _left_traffic(ctx: PlanContext, replica: Replica, effects: Effects) -> int | None:
    """Once its serving label is off, only this tells a replica that misses a probe from one that never came up."""
    if replica.ready or replica.failed or not replica.intact:
        return None
    since = replica.record.health.left_traffic or (ceil(ctx.now) if replica.in_traffic else None)
    return since if since and effects.waits_until(since + MAY_BE_BUSY_SECONDS) else None


def _is_settling(group: Group, replica: Replica, revision: str, deadline: float, effects: Effects) -> bool:
    """Pods that were updated together restart one by one, and any of them may crash when a peer does."""
    together = (each for each in group.replicas if each.record.in_place == (revision, deadline))
    return revision == replica.revision and not all(each.ready for each in together) and effects.waits_until(deadline)


def _missing(ctx: PlanContext, group: Group, replicas: Sequence[Replica]) -> list[str]:
    return [
        names.pod_name(ctx.serving.name, group.ordinal, *replica.id, worker)
        for replica in replicas
        if replica.record.whole
        for worker in replica.missing
    ]


def _report_loss(ctx: PlanContext, group: Group, replicas: Sequence[Replica], what: str, effects: Effects) -> bool:
    """Whether a pod is missing or terminating."""
    missing = _missing(ctx, group, replicas)
    going = {pod.name: pod for replica in replicas for pod in replica.pods.values() if pod.terminating}
    if lost := next(iter([*missing, *going]), None):
        cause, now = Trouble("PodLost", f"pod {lost} was deleted"), ceil(ctx.now)
        effects.presumed_lost += missing
        effects.rebuilds.append(_rebuild(cause.reason, replicas))
        effects.failures.append(Failure(now, lost, going.get(lost), cause, _rebuilds(replicas), now))
        effects.events.append(Event("Warning", cause.reason, f"Rebuilding {what}: {cause.message}"))
    return bool(lost)


def _rebuild(cause: str, replicas: Sequence[Replica]) -> Rebuild:
    return Rebuild(cause, [pod.name for each in replicas for pod in each.pods.values() if not pod.terminating])


def _rebuilds(replicas: Sequence[Replica]) -> int:
    return sum(replica.record.health.rebuilds for replica in replicas)


def _failing(replicas: Sequence[Replica]) -> list[tuple[Replica, PodView, int]]:
    """Each failing pod, with its replica and the time that it was first seen so."""
    return [(each, each.pods[worker], since) for each in replicas for worker, since in each.record.health.failing]


def _cause(pod: PodView) -> Trouble:
    return pod.cause or Trouble("ContainerFailed", f"pod {pod.name}: a container exited")


def _failure(pod: PodView, since: int, rebuilds: int, next_try: int | None) -> Failure:
    return Failure(since, pod.name, pod, _cause(pod), rebuilds, next_try)


def _overdue(
    ctx: PlanContext, replicas: Sequence[Replica], effects: Effects
) -> tuple[ReplicaId, ReplicaRecord, PodView] | None:
    """The failing pod, if any, whose time is up, with its replica's record once that has counted the rebuild."""
    failing, rebuilds = _failing(replicas), _rebuilds(replicas)
    # A rebuild would throw the pull away, and the restart may only be a timeout while waiting for that very pod.
    pulling = any(pod.pulling for replica in replicas for pod in replica.pods.values())
    for position, (replica, pod, since) in enumerate(failing):
        assert pod.place is not None
        health, worker = replica.record.health, pod.place[3]
        # An eviction costs no wait, unless it follows another with no readiness in between.
        counts = (health.evicted or not pod.evicted) and worker != health.blamed
        wait, is_held = (
            max(ctx.recovery.grace_seconds, backoff(rebuilds) if counts else 0),
            pulling and not pod.finished,
        )
        if worker != health.blamed:
            effects.failures.append(_failure(pod, since, rebuilds, None if is_held else since + wait))
        if is_held or (wait and effects.waits_until(since + wait)):
            continue
        counted = health._replace(blamed=worker, evicted=pod.evicted)
        if counts:
            counted = counted._replace(rebuilds=health.rebuilds + 1, ready_since=0)
            effects.failed_on += _failed_on(ctx, failing)
        if worker != health.blamed:
            # The pod that set its peers crashing may not be the one whose time is up first.
            later = failing[position + 1 :]
            effects.failures += (_failure(peer, at, rebuilds, since + wait) for _, peer, at in later)
        return replica.id, replica.record._replace(health=counted), pod
    return None


def _failed_on(ctx: PlanContext, failing: Sequence[tuple[Replica, PodView, int]]) -> list[FailedOn]:
    """One for each node. Peers fall together, so only repeats tell which node is at fault."""
    pods = {pod.node: (replica.role, _cause(pod).reason) for replica, pod, _ in reversed(failing) if pod.node}
    wanted = ctx.chain.implementing("avoid_nodes")
    return [FailedOn(ceil(ctx.now), node, *about) for node, about in pods.items()] if wanted else []
