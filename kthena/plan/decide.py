"""The second step: what becomes of each unit. It gives the groups as they should be, and writes nothing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kthena.plan import scaling, transitions
from kthena.plan.actions import Action, Decision, Effects
from kthena.plan.assess import Assessment
from kthena.plan.budgets import Proposal, admit
from kthena.plan.context import PlanContext
from kthena.plan.drain import drain
from kthena.plan.existing_companions import find_children, holds_up
from kthena.plan.health import is_due_for_restart
from kthena.plan.in_place import choose_in_place
from kthena.plan.parking import parked_after
from kthena.plan.recovery import recover
from kthena.plan.role_counts import handovers
from kthena.plan.rollout.pace import pace, roll_decisions
from kthena.plan.rollout.steering import Course, steer
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.stand_ins import start_stand_ins
from kthena.plan.units import Fleet, Group, revisions_in_use
from kthena.state.record import Parked


@dataclass(frozen=True, eq=False)
class Decided:
    groups: Fleet[Group]
    course: Course
    parked: Parked
    effects: Effects


def decide(assessment: Assessment) -> Decided:
    ctx, current, effects = assessment.ctx, assessment.current_revision, Effects(assessment.ctx.now)
    found = groups = start_stand_ins(ctx, _carry_on(ctx, assessment.groups, effects), effects)
    course = steer(ctx, assessment.strategy, groups, current, effects)
    if ctx.stopped:
        groups = _move(ctx, groups, Proposal("the ModelServing is stopped", remove=groups.staying), effects)
    elif ctx.valid:
        groups = _move(ctx, groups, course.strategy.scale(ctx, groups, current, effects), effects)
        if ctx.may_roll:
            groups = _move(ctx, groups, course.strategy.roll_groups(ctx, groups), effects)
    groups = _within_groups(ctx, course.strategy, groups, effects)
    effects.holds += handovers(ctx, groups)
    parked = parked_after(ctx, found, groups)
    seconds = course.steering.drain_seconds if course.steering else None
    groups = drain(ctx, found, groups, seconds, effects)
    return Decided(choose_in_place(ctx, groups, effects), course, parked, effects)


def _carry_on(ctx: PlanContext, groups: Fleet[Group], effects: Effects) -> Fleet[Group]:
    """Takes note of what earlier decisions have brought about."""
    children = find_children(ctx, revisions_in_use(groups))
    is_short = len(groups.regular) < groups.budget.desired

    def work(group: Group, protected: bool) -> tuple[Group | None, Effects]:
        own, members = Effects(ctx.now), ctx.holdings.groups.get(group.ordinal)
        group = transitions.spare_retained(ctx, group, groups_are_short=is_short)
        group = transitions.promote(ctx, transitions.finish_in_place(ctx, group, own), protected=protected)
        companions_of = {child.role_id for _, child in children.among(members) if holds_up(group, child)}
        return transitions.finish(ctx, group, companions_of, protected=protected), own

    if groups.abandoned:
        groups = replace(groups, abandoned=[left for each in groups.abandoned if (left := work(each, False)[0])])
    return _each_group(ctx, "carry on", (children.inputs, is_short), groups, work, effects)


def _move(ctx: PlanContext, groups: Fleet[Group], proposal: Proposal[Group], effects: Effects) -> Fleet[Group]:
    decisions = admit(groups, proposal)
    if decisions and ctx.restart_times:
        units = {group.ordinal: group for group in groups.units}
        decisions = [part for each in decisions for part in _sparing_roles(ctx, units.get(each.group), each)]
    effects.decisions += decisions
    return transitions.apply(ctx, groups, decisions)


def _sparing_roles(ctx: PlanContext, group: Group | None, decision: Decision) -> Sequence[Decision]:
    """A restart of one role leaves the others running, unless the recovery policy says that they fall together."""
    if group is None or group.teardown or ctx.recovery.policy == "ServingGroupRecreate":
        return [decision]
    due = []
    if decision.action is Action.REPLACE and group.revision == ctx.update and group.current:
        due = [each for each in group.staying if each.outdated]
    elif decision.action is Action.REBUILD:
        due = [each for each in group.staying if not each.teardown and is_due_for_restart(ctx, each.role, each.pods)]
    return [decision._replace(replica=each.id) for each in due] if 0 < len(due) < len(group.staying) else [decision]


def _within_groups(ctx: PlanContext, strategy: Strategy, groups: Fleet[Group], effects: Effects) -> Fleet[Group]:
    def scale(group: Group, _: bool) -> tuple[Group, Effects]:
        own = Effects(ctx.now)
        return _move_replicas(ctx, group, _scaled_roles(ctx, group, own), own), own

    # A replica that a scale-down removes must not seem to cover a paced stop. Otherwise one scan of the groups will do.
    if scales_first := bool(ctx.chain.implementing("pace_roles")):
        groups = _each_group(ctx, "scale roles", None, groups, scale, effects)
    allowance = pace(ctx, strategy, groups, effects)

    def work(group: Group, protected: bool) -> tuple[Group, Effects | None]:
        if group.teardown:
            return group, None
        group, own = (group, Effects(ctx.now)) if scales_first else scale(group, protected)
        if ctx.may_roll:
            group = _move_replicas(ctx, group, roll_decisions(ctx, strategy, group, allowance), own)
        # Last, so that a failing unit which is due for an update is not first rebuilt as it was.
        return recover(ctx, group, own), own

    return _each_group(ctx, "roles and recovery", allowance, groups, work, effects)


def _scaled_roles(ctx: PlanContext, group: Group, effects: Effects) -> list[Decision]:
    if group.teardown or not ctx.valid:
        return []
    proposals = ((replicas, scaling.scale_role(ctx, group, role, effects)) for role, replicas in group.roles.items())
    return [each for replicas, proposal in proposals if proposal for each in admit(replicas, proposal)]


def _move_replicas(ctx: PlanContext, group: Group, decisions: Sequence[Decision], effects: Effects) -> Group:
    effects.decisions += decisions
    return transitions.apply_to_group(ctx, group, decisions)


def _each_group(
    ctx: PlanContext,
    step: str,
    shared: object,
    groups: Fleet[Group],
    work: Callable[[Group, bool], tuple[Group | None, Effects | None]],
    effects: Effects,
) -> Fleet[Group]:
    """`work` takes a group and whether it is protected. It gives what becomes of it, and `None` if it is gone."""

    def inputs() -> Iterator[tuple[int, tuple[Group, bool]]]:
        protected = groups.protected
        return ((group.ordinal, (group, group.ordinal in protected)) for group in groups.units)

    def unless_idle(_: int, own: tuple[Group, bool]) -> tuple[Group | None, Effects | None] | None:
        result = work(*own)
        return result if result[0] is not own[0] or result[1] else None

    results = ctx.cache.per_group(step, (ctx.inputs, shared), inputs(), unless_idle)
    if not results:
        return groups
    effects.add(*(own for _, own in results.values() if own))
    units = (results[group.ordinal][0] if group.ordinal in results else group for group in groups.units)
    return replace(groups, units=[group for group in units if group is not None])
