"""What the status is made from. It is gathered while planning, since it takes hooks and goes into the record."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from kthena.plan.actions import Effects, Hold
from kthena.plan.context import PlanContext
from kthena.plan.plugin_view import serving_context
from kthena.plan.rollout.steering import Course
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.status.conditions import by_type, with_grace
from kthena.plan.status.deadline import Deadline
from kthena.plan.units import Fleet, Group
from kthena.plugins.results import Condition
from kthena.state.record import Teardown


@dataclass(frozen=True, eq=False)
class Progress:
    """How far one set of groups has come."""

    groups: Fleet[Group]
    available: Counter[str]
    """Replicas by role, over all groups."""
    desired: Mapping[str, int]
    reached: dict[str, int]
    """The most replicas of each role, up to those desired, that have been available at once."""
    has_work: bool
    rolling: bool
    """From when a rollout has work until every group is available again."""


def progress(ctx: PlanContext, strategy: Strategy, groups: Fleet[Group], *, is_waiting: bool) -> Progress:
    """`is_waiting`: the steering plugin's stage waits for something."""
    available = Counter(chain.from_iterable([group.available_roles for group in groups.units]))
    unsettled = len(groups.units) < groups.budget.desired or not all(group.available for group in groups.units)
    has_work = strategy.has_work(groups)
    rolling = has_work or is_waiting or (ctx.record.rolling and unsettled)
    reached = ctx.record.reached
    if ctx.valid:
        totals = {role.name: ctx.total(role, groups.budget.desired) for role in ctx.spec.template.roles}
        desired = _desired(groups, totals)
        # The model does not yet depend on a role that a rollout has brought to only some groups.
        arriving = {role for role, total in totals.items() if rolling and desired[role] < total}
        reached = _reached(reached, desired, available, arriving)
    else:
        desired = Counter()
        for role, replicas in (pair for group in groups.regular for pair in group.roles.items()):
            desired[role] += replicas.budget.desired
        desired = +desired
    return Progress(groups, available, desired, reached, has_work, rolling)


def _desired(groups: Fleet[Group], totals: Mapping[str, int]) -> dict[str, int]:
    """The spec's totals, but a group on an older revision has that revision's roles, maybe for good."""
    count, desired = groups.budget.desired, {}
    differing = (each for each in groups.units if each.outdated and each.roles.keys() != totals.keys())
    behind = [each for each in differing if not each.surge and each.teardown in (None, Teardown.REBUILD)]
    for role, total in totals.items():
        having = max(0, count - sum(role not in each.roles for each in behind))
        desired[role] = count and total * having // count
    for role, replicas in (pair for each in behind for pair in each.roles.items()):
        if role not in totals and replicas.budget.desired:
            desired[role] = desired.get(role, 0) + replicas.budget.desired
    return desired


def _reached(
    before: Mapping[str, int], desired: Mapping[str, int], available: Counter[str], arriving: Collection[str]
) -> dict[str, int]:
    # When a dropped role's last group goes, the model rests on what the other roles have now.
    has_lost_role = any(count for role, count in before.items() if role not in desired)
    reached = {}
    for role, count in desired.items():
        counts_now = has_lost_role or (available[role] >= count and role not in arriving)
        reached[role] = min(count, max(before.get(role, 0), available[role] if counts_now else 0))
    return reached


def plugin_conditions(ctx: PlanContext, groups: Fleet[Group], course: Course, effects: Effects) -> Sequence[Condition]:
    conditions = list(course.conditions)
    if ctx.live.chain.implementing("status_conditions"):
        found, errors = ctx.live.chain.status_conditions(serving_context(ctx, groups))
        effects.hook_failed(*errors)
        conditions += found
        conditions += [Condition("PluginsReporting", None, each.reason, str(each), "Ready") for each in errors]
    old = ctx.old_status.get("conditions") or ()
    return by_type([with_grace(condition, old, effects) for condition in conditions])


@dataclass(frozen=True, eq=False)
class Findings:
    ctx: PlanContext
    course: Course
    assessed: Fleet[Group]
    """The groups before anything was decided."""
    decided: Progress
    current_revision: str
    plugin_conditions: Sequence[Condition]
    holds: Sequence[Hold]
    deadline: Deadline
