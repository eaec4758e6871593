"""What the status is made from. It is gathered while planning, since it takes hooks and goes into the record."""

from collections import Counter
from collections.abc import Mapping, Sequence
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
    reached = ctx.record.reached
    if ctx.valid:
        desired = {role.name: ctx.total(role, groups.budget.desired) for role in ctx.spec.template.roles}
        reached = {
            role: count if available[role] >= count else min(count, reached.get(role, 0))
            for role, count in desired.items()
        }
    else:
        desired = Counter()
        for role, replicas in (pair for group in groups.regular for pair in group.roles.items()):
            desired[role] += replicas.budget.desired
        desired = +desired
    unsettled = len(groups.units) < groups.budget.desired or not all(group.available for group in groups.units)
    has_work = strategy.has_work(groups)
    rolling = has_work or is_waiting or (ctx.record.rolling and unsettled)
    return Progress(groups, available, desired, reached, has_work, rolling)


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
