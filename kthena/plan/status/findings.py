"""What the status is made from. It is gathered while planning, since it takes hooks and goes into the record."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import ceil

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
    """By the spec."""
    wanted: Mapping[str, int]
    """The same, but a group on an older revision has that revision's roles, maybe for good."""
    covered: Counter[str]
    """Those available, corrected for the groups whose revision has other roles than the spec."""
    reached: dict[str, int]
    """The most replicas of each role, up to those desired, that have been covered at once."""
    has_work: bool
    rolling: bool
    """From when a rollout has work until every group is available again."""
    lacking: Sequence[str] = ()
    """The roles that the spec has dropped, and of which a group on an older revision lacks a replica."""


def progress(ctx: PlanContext, strategy: Strategy, groups: Fleet[Group], *, is_waiting: bool) -> Progress:
    """`is_waiting`: the steering plugin's stage waits for something."""
    available = Counter(chain.from_iterable([group.available_roles for group in groups.units]))
    unsettled = len(groups.units) < groups.budget.desired or not all(group.available for group in groups.units)
    has_work = strategy.has_work(groups)
    rolling = has_work or is_waiting or (ctx.record.rolling and unsettled)
    if not ctx.valid:
        own = Counter[str]()
        for role, replicas in (pair for group in groups.regular for pair in group.roles.items()):
            own[role] += replicas.budget.desired
        return Progress(groups, available, +own, +own, available, ctx.record.reached, has_work, rolling)
    count, before = max(1, groups.budget.desired), ctx.record.reached
    desired = {role.name: ctx.total(role, groups.budget.desired) for role in ctx.spec.template.roles}
    behind = [each for each in groups.staying if each.outdated and each.roles.keys() != desired.keys()]
    # A role that the spec has dropped has no condition of its own, so a group that lacks it counts for no role.
    short = {each.ordinal: roles for each in behind if (roles := _short_roles(each, desired))}
    covered = available - Counter(role for each in behind if each.ordinal in short for role in each.available_roles)
    wanted, reached = _dropped_roles(behind, desired), {}
    for role, total in desired.items():
        without = [each for each in behind if role not in each.roles]
        sound = sum(each.can_serve and each.ordinal not in short for each in without)
        wanted[role] = max(0, total - ceil(total * len(without) / count))
        covered[role] += ceil(total * sound / count)
        # A role that is new to a running model starts with the groups that have been doing without it.
        started = sum(any(each.pods) for each in without) if role not in before and any(before.values()) else 0
        had = before.get(role, ceil(total * started / count))
        reached[role] = total if covered[role] >= total else min(total, had)
    lacking = sorted(set(chain.from_iterable(short.values())))
    return Progress(groups, available, desired, wanted, covered, reached, has_work, rolling, lacking)


def _short_roles(group: Group, kept: Collection[str]) -> list[str]:
    dropped = ((role, replicas) for role, replicas in group.roles.items() if role not in kept)
    return [role for role, replicas in dropped if group.available_roles.count(role) < replicas.budget.desired]


def _dropped_roles(behind: Sequence[Group], kept: Collection[str]) -> Counter[str]:
    wanted = Counter[str]()
    for role, replicas in (pair for group in behind for pair in group.roles.items()):
        wanted[role] += 0 if role in kept else replicas.budget.desired
    return +wanted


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
