"""Applies the recovery policy to lost and failing pods."""

from collections.abc import Sequence
from math import ceil

from kthena.api import names
from kthena.plan.actions import Event
from kthena.plan.judging import can_render, judge_availability
from kthena.plan.situation import Situation
from kthena.plan.units import Group, Replica, Unit
from kthena.state.pods import RESTART_REPORT_SECONDS, PodView, evidence
from kthena.state.record import Health, Teardown

FIRST_BACKOFF_SECONDS = 2
MAX_BACKOFF_SECONDS = 300
HEALTHY_RESET_SECONDS = 600
_WELL = Health()


def backoff(rebuilds: int) -> float:
    return min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS << min(rebuilds - 1, 16)) if rebuilds else 0


def recover(situation: Situation, group: Group) -> None:
    replicas = [replica for replica in group.replicas if replica.teardown is None]
    for replica in replicas:
        _update_health(situation, replica)
    if all(replica.ready for replica in replicas):
        return
    policy = situation.spec.recovery_policy
    if policy == "ServingGroupRecreate":
        _rebuild(situation, group, group, replicas)
    for replica in replicas:
        if policy == "RoleRecreate":
            _rebuild(situation, group, replica, [replica])
        elif policy == "None" and not situation.paused and can_render(situation, replica):
            situation.dead_pods += _overdue(situation, [replica], "the pod")
    judge_availability(group)


def _is_failing(situation: Situation, pod: PodView, forgiven: int | None) -> bool:
    if pod.ready or pod.terminating:
        return False
    if situation.spec.recovery_policy == "None":
        return pod.finished
    return pod.finished or pod.down or (pod.restarted and forgiven != pod.restarts)


def _update_health(situation: Situation, replica: Replica) -> None:
    health, pods = replica.health, replica.pods.values()
    if replica.ready and health == _WELL and not any(pod.restarts for pod in pods):
        return
    forgiven = {worker: count for worker, count in health.forgiven if worker in replica.pods}
    since, failing = dict(health.failing), {}
    for worker, pod in replica.pods.items():
        if pod.ready and pod.restarts and not 0 < pod.last_start < pod.ready_changed - RESTART_REPORT_SECONDS:
            forgiven[worker] = pod.restarts
        if _is_failing(situation, pod, forgiven.get(worker)):
            failing[worker] = since.get(worker, ceil(situation.now))
    rebuilds = health.rebuilds
    if (
        rebuilds
        and replica.ready
        and not situation.waits_until(max(pod.ready_changed or pod.created for pod in pods) + HEALTHY_RESET_SECONDS)
    ):
        rebuilds = 0
    blamed = health.blamed if health.blamed in failing else None
    replica.health = Health(rebuilds, blamed, tuple(sorted(failing.items())), tuple(sorted(forgiven.items())))


def _rebuild(situation: Situation, group: Group, unit: Unit, replicas: Sequence[Replica]) -> None:
    pods = [pod for replica in replicas for pod in replica.pods.values()]
    if situation.paused and not all(pod.terminating for pod in pods):
        return
    if not all(can_render(situation, replica) for replica in replicas):
        return
    what = f"group {situation.group_name(group)}"
    if isinstance(unit, Replica):
        what = f"{names.role_id(unit.role, unit.ordinal)} in {what}"
    lost = [
        names.pod_name(situation.serving.name, group.ordinal, replica.role, replica.ordinal, worker)
        for replica in replicas
        if replica.whole
        for worker in replica.missing
    ]
    going = lost + [pod.name for pod in pods if pod.terminating]
    if going:
        situation.plan.presumed_lost += lost
        situation.plan.rebuilds.append("PodLost")
        situation.plan.events.append(Event("Warning", "PodLost", f"Rebuilding {what}: pod {going[0]} was deleted"))
    if going or _overdue(situation, replicas, what):
        unit.tear_down(Teardown.REBUILD)


def _overdue(situation: Situation, replicas: Sequence[Replica], what: str) -> list[PodView]:
    """The failing pod, if any, whose time is up. It is blamed, and its evidence is saved."""
    grace = situation.spec.template.restart_grace_period_seconds
    delay = backoff(sum(replica.health.rebuilds for replica in replicas))
    # A rebuild would throw the pull away, and the restart may only be a timeout while waiting for that very pod.
    pulling = any(pod.pulling for replica in replicas for pod in replica.pods.values())
    for replica in replicas:
        since = dict(replica.health.failing)
        for worker, pod in replica.pods.items():
            if worker not in since or (pulling and not pod.finished):
                continue
            counts = not pod.evicted and worker != replica.health.blamed
            wait = max(grace, delay if counts else 0)
            if wait and situation.waits_until(since[worker] + wait):
                continue
            replica.health = replica.health._replace(rebuilds=replica.health.rebuilds + counts, blamed=worker)
            situation.plan.evidence.append(Event("Warning", "PodFailed", f"Rebuilding {what}: {evidence(pod)}"))
            situation.plan.rebuilds.append(pod.cause.reason if pod.cause else "ContainerFailed")
            return [pod]
    return []
