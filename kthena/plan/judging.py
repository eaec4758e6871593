"""Judges each unit by its own revision: how big it is, whether it is ready, and whether it is up to date."""

from collections import Counter

from kthena.plan import fleet
from kthena.plan.resting import rouse
from kthena.plan.situation import Situation
from kthena.plan.units import Group, Replica
from kthena.state.pods import PodView
from kthena.state.record import Teardown


def judge(situation: Situation) -> None:
    fleet.protect(situation.groups, 0 if situation.by_role else situation.budget.partition)
    rouse(situation.groups)
    for group in situation.active:
        judge_group(situation, group)
    behind = [_old_revision(situation, group) for group in situation.staying if not group.current]
    previous = situation.old_status.get("currentRevision")
    commonest = Counter(behind).most_common(1)[0][0] if behind else situation.update
    situation.current_revision = previous if previous in behind else commonest


def _old_revision(situation: Situation, group: Group) -> str:
    if group.revision != situation.update:
        return group.revision
    return next((replica.revision for replica in group.staying if not replica.current), group.revision)


def judge_group(situation: Situation, group: Group) -> None:
    for replica in group.replicas:
        _judge_replica(situation, group, replica)
    group.wanted = _wanted(situation, group)
    if situation.by_role:
        for role, desired in group.wanted.items():
            fleet.protect(group.of_role(role), situation.role_budget(role, desired).partition)
    judge_availability(group)
    # A replica that is on its way to the update revision no longer holds its group back.
    settled = [
        each for each in group.staying if each.teardown is not Teardown.UPDATE or group.revision != situation.update
    ]
    verdicts = {replica.current for replica in settled}
    lacks_role = any(
        role.replicas and role.name not in _own_roles(situation, group) for role in situation.spec.template.roles
    )
    differs = False in verdicts or (lacks_role and situation.valid)
    group.current = False if differs else None if None in verdicts else True
    group.outdated = differs or any(replica.outdated for replica in settled if replica.teardown is not Teardown.UPDATE)


def judge_availability(group: Group) -> None:
    standing, group.rest = group.teardown is None, None
    ready, available, present = Counter[str](), Counter[str](), Counter[str]()
    for replica in group.replicas:
        ready[replica.role] += replica.ready
        available[replica.role] += replica.available
        present[replica.role] += not (replica.surge or replica.leaving)
    wanted = [(role, desired) for role, desired in group.wanted.items() if desired]
    group.available = standing and all(available[role] >= desired for role, desired in wanted)
    group.ready = standing and all(ready[role] >= max(1, min(desired, present[role])) for role, desired in wanted)
    # A group that only lacks some replicas of a role still serves.
    group.broken = not group.ready and any(
        not ready[role] and any(replica.broken for replica in group.of_role(role)) for role, _ in wanted
    )


def _own_roles(situation: Situation, group: Group) -> list[str]:
    data = situation.catalog.data(group.revision)
    return list(dict.fromkeys([*(data.roles if data else ()), *(replica.role for replica in group.replicas)]))


def _wanted(situation: Situation, group: Group) -> dict[str, int]:
    follows_spec = situation.by_role and situation.may_roll
    roles = _own_roles(situation, group)
    live = {role.name: role.replicas for role in situation.spec.template.roles} if situation.valid else {}
    wanted = {role: desired for role, desired in live.items() if follows_spec or role in roles}
    for role in roles:
        if role in wanted:
            continue
        # The spec has dropped it or cannot be trusted, so the group keeps what it has.
        kept = len(fleet.regular(group.of_role(role))) if group.replicas else situation.catalog.counts.get(role, 1)
        wanted[role] = 0 if follows_spec else kept
    return wanted


def _judge_replica(situation: Situation, group: Group, replica: Replica) -> None:
    catalog, pods = situation.catalog, replica.pods.values()
    data = catalog.data(replica.revision)
    shape = data.roles.get(replica.role) if data else None
    replica.size = shape.worker_replicas + 1 if shape else _size_from_pods(replica)
    complete = not replica.missing
    replica.whole = replica.whole or complete
    standing = group.teardown is None and replica.teardown is None
    replica.ready = standing and complete and all(pod.ready for pod in pods)
    replica.available = replica.ready and not any(
        _awaits_hooks(situation, replica, pod) for pod in pods if pod.hooks_required
    )
    replica.broken = not replica.ready and replica.cause is not None
    verdicts = {
        catalog.is_current(label, replica.role)
        for label in {replica.revision, *(pod.revision or replica.revision for pod in pods)}
    }
    replica.current = False if False in verdicts else None if None in verdicts else True
    beyond_repair = not replica.intact and not can_render(situation, replica)
    replica.outdated = replica.current is False or is_due_for_restart(situation, replica) or beyond_repair


def is_due_for_restart(situation: Situation, replica: Replica) -> bool:
    asked = situation.restart_times.get(replica.role)
    # The stamp settles it where the clocks cannot: within one second, or with the API server's running behind.
    return asked is not None and any(
        pod.created <= asked and pod.restart_stamp < asked for pod in replica.pods.values()
    )


def can_render(situation: Situation, replica: Replica) -> bool:
    blueprint = situation.catalog.blueprint(replica.revision)
    return blueprint is not None and replica.role in blueprint.data.roles


def _size_from_pods(replica: Replica) -> int:
    """The size of a replica whose revision is missing, which its pods were told when they were made."""
    for pod in replica.pods.values():
        for variable in pod.body["spec"]["containers"][0].get("env", ()):
            if variable["name"] == "GROUP_SIZE" and variable.get("value", "").isdecimal():
                return min(int(variable["value"]), max(replica.pods) + 1024)
    return max(replica.pods, default=0) + 1


def _awaits_hooks(situation: Situation, replica: Replica, pod: PodView) -> bool:
    pending = pod.hooks_required - pod.hooks_done
    blueprint = situation.catalog.blueprint(replica.revision) if pending else None
    if blueprint is None:
        return False
    return any(key in pending for key, _ in blueprint.chain.ready_hooks(replica.role, entry=pod is replica.pods.get(0)))
