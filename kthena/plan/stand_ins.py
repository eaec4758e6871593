"""Gives up waiting for a unit whose pod will not go, and starts a stand-in under another ordinal.

The stuck pod is never force-deleted, since its processes may still run. Its unit is marked as abandoned, and stays in
the record until the pod is gone.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from math import ceil

from kthena.plan.actions import Effects
from kthena.plan.context import PlanContext
from kthena.plan.health import assess_group
from kthena.plan.lifecycle import R, Trigger, after
from kthena.plan.transitions import group_successor, replica_successor
from kthena.plan.units import Fleet, Group, Replica, U, Unit
from kthena.plugins.instance import HookError
from kthena.plugins.results import Event
from kthena.state.observed_units import ObservedGroup
from kthena.state.pods import PodView
from kthena.state.record import FailedOn, Teardown

# A finalizer that holds every pod must not have us make new ones without end.
_FEWEST_ALLOWED = 3


def start_stand_ins(ctx: PlanContext, groups: Fleet[Group], effects: Effects) -> Fleet[Group]:
    if ctx.paused or not ctx.chain.implementing("abandon_after"):
        return groups
    for group in [each for each in groups.units if each.surplus or not each.available]:
        if group.teardown is None:
            if (changed := _within(ctx, group, effects)) is not group:
                groups = replace(groups, units=[changed if each is group else each for each in groups.units])
        elif _has_room(groups) and (pod := _stuck_pod(ctx, group, _awaited(group), effects)):
            groups = _without_group(ctx, groups, group, pod, effects)
    return groups


def _awaited(group: Group) -> list[Replica]:
    """An update in place needs no name to fall free, so it does not wait for a replica that was abandoned earlier."""
    is_in_place = any(each.moves_to for each in group.replicas)
    return [each for each in group.replicas if not (is_in_place and each.record.abandoned)]


def with_stand_ins_recognised(ctx: PlanContext, groups: Fleet[Group]) -> list[Group]:
    """With the record lost, a unit too many beside one that is stuck must not be taken for the excess."""
    if not ctx.chain.implementing("abandon_after"):
        return list(groups.units)
    of_groups = _probable(ctx, groups, lambda each: each.pods, lambda each: each.observed.record)
    units = []
    for group in groups.units:
        observed = group.observed._replace(record=of_groups.get(group, group.observed.record))
        for fleet in group.roles.values():
            of_role = _probable(ctx, fleet, lambda each: each.pods.values(), lambda each: each.record)
            observed = observed.with_replicas({each.id: record for each, record in of_role.items()})
        units.append(group if observed.record == group.observed.record else assess_group(ctx, observed))
    return units


def _probable(
    ctx: PlanContext, fleet: Fleet[U], pods: Callable[[U], Iterable[PodView]], record: Callable[[U], R]
) -> dict[U, R]:
    """The records that the abandoned units and their stand-ins had."""
    stuck = [unit for unit in fleet.units if all(pod.deadline and pod.deadline < ctx.now for pod in pods(unit))]
    stuck = stuck[: max(0, len(fleet.units) - fleet.budget.desired)]
    found = {unit: _abandoned(record(unit)) for unit in stuck}
    for unit in (each for each in stuck if each.ordinal in fleet.protected):
        alike = (each for each in reversed(fleet.units) if each not in found and each.revision == unit.revision)
        if stand_in := next(alike, None):
            found[stand_in] = _in_place_of(fleet, unit, record(stand_in))
    return found


def _without_group(
    ctx: PlanContext, groups: Fleet[Group], group: Group, pod: PodView, effects: Effects
) -> Fleet[Group]:
    units, stand_in = [each for each in groups.units if each is not group], None
    if _is_wanted(ctx, group):
        record = group_successor(ctx, group, protected=group.ordinal in groups.protected)
        ordinal = _next_ordinal(groups)
        units.append(assess_group(ctx, ObservedGroup(ordinal, _in_place_of(groups, group, record), {})))
        stand_in = ctx.unit_name(ordinal, None)
    _tell(ctx, ctx.unit_name(group.ordinal, None), stand_in, pod, effects)
    abandoned = assess_group(ctx, group.observed._replace(record=_abandoned(group.observed.record)))
    return replace(groups, units=units, abandoned=[*groups.abandoned, abandoned])


def _within(ctx: PlanContext, group: Group, effects: Effects) -> Group:
    for replica in [each for each in group.replicas if not (each.ready or each.record.abandoned)]:
        if ctx.recovery.policy == "ServingGroupRecreate" and replica.teardown is None:
            # Recovery has yet to see the loss, as after a pause or a restart, and will stop the whole group.
            continue
        fleet = group.roles[replica.role]
        if not (_has_room(fleet) and (pod := _stuck_pod(ctx, group, [replica], effects))):
            continue
        changed, stand_in = {replica.id: _abandoned(replica.record)}, None
        if _is_wanted(ctx, replica):
            # Under the policy `None`, a replica has no teardown while it waits for its pod to go.
            stopping = after(replica.record, Trigger.STOP, why=replica.teardown or Teardown.REBUILD)
            record = replica_successor(ctx, group, replace(replica, record=stopping))
            key = replica.role, _next_ordinal(fleet)
            changed[key], stand_in = _in_place_of(fleet, replica, record), ctx.unit_name(group.ordinal, key)
        _tell(ctx, ctx.unit_name(group.ordinal, replica.id), stand_in, pod, effects)
        group = assess_group(ctx, group.observed.with_replicas(changed))
    return group


def _stuck_pod(ctx: PlanContext, group: Group, replicas: Iterable[Replica], effects: Effects) -> PodView | None:
    for replica in replicas:
        going = [(pod.deadline, worker, pod) for worker, pod in replica.pods.items() if pod.deadline is not None]
        blueprint = ctx.revisions.nearest(replica.revision, replica.role) if going else None
        for deadline, worker, pod in going:
            if blueprint is None or effects.waits_until(deadline):
                continue
            about = blueprint.pod_context(ctx.cache.cluster(), group.ordinal, *replica.id, worker)
            try:
                seconds = ctx.chain.abandon_after(pod.body, about)
            except HookError as error:
                effects.hook_failed(error)
                return None
            if seconds is not None and not effects.waits_until(deadline + seconds):
                return pod
    return None


def _has_room(fleet: Fleet[U]) -> bool:
    return len(fleet.abandoned) < max(_FEWEST_ALLOWED, fleet.budget.desired)


def _is_wanted(ctx: PlanContext, unit: Unit) -> bool:
    """A rollout makes another surge unit by itself, if it still needs one."""
    return not (unit.leaving or unit.surge or ctx.stopped)


def _next_ordinal(fleet: Fleet[U]) -> int:
    """Above all others, since a lower one could take a protected unit's place in the partition."""
    return 1 + max(unit.ordinal for unit in fleet.with_abandoned)


def _in_place_of(fleet: Fleet[U], unit: U, successor: R) -> R:
    return successor._replace(position=unit.position if unit.ordinal in fleet.protected else None)


def _abandoned(record: R) -> R:
    return after(record, Trigger.STOP, why=Teardown.REMOVE, scaled=record.scaled)._replace(abandoned=True)


def _tell(ctx: PlanContext, name: str, stand_in: str | None, pod: PodView, effects: Effects) -> None:
    assert pod.place is not None
    message = f"No longer waiting for {name}, whose pod {pod.name} is stuck terminating on node {pod.node or '(none)'}"
    effects.events.append(Event("Warning", "Abandoned", message + f"; {stand_in} stands in" * bool(stand_in)))
    effects.failed_on += [FailedOn(ceil(ctx.now), pod.node, pod.place[1], "StuckTerminating")] * bool(pod.node)
