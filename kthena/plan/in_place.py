"""Turns replacements into updates in place, where only images change and a plugin allows it.

Such a unit is budgeted and drained like any that is replaced. Its pods are then updated where they would be deleted.
"""

from dataclasses import replace
from math import ceil

from kthena.plan.actions import Action, Decision, Effects
from kthena.plan.context import PlanContext
from kthena.plan.health import assess_group, is_due_for_restart
from kthena.plan.units import Fleet, Group, Replica
from kthena.plugins.instance import HookError
from kthena.state.observed_units import ReplicaId
from kthena.state.record import Teardown


def choose_in_place(ctx: PlanContext, groups: Fleet[Group], effects: Effects) -> Fleet[Group]:
    stops = [each for each in effects.decisions if _has_successor(each)]
    if not stops:
        return groups
    units, chosen = {group.ordinal: group for group in groups.units}, set()
    for decision in stops:
        group, target = units[decision.group], decision.revision or ctx.update
        replicas = [each for each in group.replicas if decision.replica in (None, each.id)]
        deadlines = {}
        if ctx.chain.implementing("update_in_place") and not (decision.replica and group.teardown):
            try:
                deadlines = _deadlines(ctx, group, replicas, target, whole=decision.replica is None)
            except HookError as error:
                effects.hook_failed(error)
        if deadlines or any(each.record.in_place for each in replicas):
            marks = {key: (target, deadline) for key, deadline in deadlines.items()}
            observed = group.observed.with_replicas(
                {x.id: x.record._replace(in_place=marks.get(x.id)) for x in replicas}
            )
            if deadlines and decision.replica is None:
                observed = observed._replace(record=observed.record._replace(teardown=Teardown.UPDATE))
            units[group.ordinal] = assess_group(ctx, observed)
            chosen |= {decision} if deadlines else set()
    effects.decisions = [each._replace(action=Action.UPDATE) if each in chosen else each for each in effects.decisions]
    return replace(groups, units=list(units.values()))


def _has_successor(decision: Decision) -> bool:
    return decision.action is Action.REPLACE or (decision.action is Action.REMOVE and bool(decision.revision))


def _deadlines(
    ctx: PlanContext, group: Group, replicas: list[Replica], target: str, *, whole: bool
) -> dict[ReplicaId, int]:
    """For the replicas that keep their pods. In a group, one that is damaged is replaced beside them."""
    blueprint, own = ctx.revisions.blueprint(target), ctx.revisions.data(group.revision)
    if blueprint is None or (whole and (own is None or own.roles.keys() != blueprint.roles.keys())):
        return {}
    replicas, limits = [each for each in replicas if not each.leaving], []
    for replica in replicas:
        changes = [
            ctx.revisions.image_changes(
                pod.revision if pod else replica.revision, target, (group.ordinal, *replica.id, n)
            )
            for n, pod in ((n, replica.pods.get(n)) for n in range(replica.size))
        ]
        if None in changes or is_due_for_restart(ctx, replica.role, replica.pods):
            return {}
        if any(changes):
            about = blueprint.role_context(ctx.cache.cluster(), group.ordinal, *replica.id)
            if not (limit := ctx.chain.update_in_place(about)):
                return {}
            limits.append(limit)
    # A try whose updates were all refused is decided again, and keeps its deadline.
    tries = (each.record.in_place for each in replicas if each.revision != target)
    earlier = [deadline for revision, deadline in filter(None, tries) if revision == target]
    deadline = min(earlier, default=ceil(ctx.now + max(limits, default=0)))
    if not limits or deadline <= ctx.now:
        return {}
    return {each.id: deadline for each in replicas if _is_sound(each) and not (whole and each.teardown)}


def _is_sound(replica: Replica) -> bool:
    return replica.intact and not any(pod.finished for pod in replica.pods.values())
