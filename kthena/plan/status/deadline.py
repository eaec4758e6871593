"""The progress deadline. It only raises an alarm: nothing is undone or given up when it passes."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from kthena.api.validation import progress_deadline
from kthena.k8s.objects import digest, find_condition
from kthena.k8s.times import parse_time
from kthena.plan.actions import Effects
from kthena.plan.context import PlanContext
from kthena.plan.rollout.by_plugin import Steered
from kthena.plan.rollout.steering import Course
from kthena.plan.status.outstanding import other_waits, unit_waits
from kthena.plan.units import Fleet, Group
from kthena.plugins.results import Condition
from kthena.state.record import LastProgress

# Progress is stored at most this often within one deadline, so that a change which goes well costs no write.
_NOTES_PER_DEADLINE = 30


class Deadline(NamedTuple):
    last_progress: LastProgress | None = None
    """For the record."""
    is_exceeded: bool = False


def check_deadline(
    ctx: PlanContext,
    course: Course,
    groups: Fleet[Group],
    conditions: Sequence[Condition],
    effects: Effects,
    *,
    has_work: bool,
) -> Deadline:
    """`conditions` are the plugins'. `effects` must hold all that the plan has found."""
    if not _is_timed(ctx, course, groups, conditions, effects, has_work=has_work):
        return Deadline()
    limit, last = progress_deadline(ctx.serving), ctx.record.last_progress
    interval, reconciling = limit / _NOTES_PER_DEADLINE, _if_true(ctx, "Reconciling")
    goal = digest([ctx.update, ctx.restart_times, course.request])[:10]
    # The status has the last word on whether the earlier wait is over, since only it knows of failed writes.
    if last is None or last.goal != goal or not (reconciling or _if_true(ctx, "Stalled")):
        if effects.waits_until((parse_time(reconciling.get("lastTransitionTime")) or ctx.now) + interval):
            return Deadline()
        last = None
    counts, score = digest([ctx.serving.metadata.generation, ctx.totals])[:10], _score(groups)
    if last is not None and last.counts != counts:
        # The clock runs on and removals no longer count, or a busy autoscaler would hide a stuck rollout.
        last = last._replace(counts=counts, best=(score[0], 0))
        if _only_shrinks(groups, conditions, effects, has_work=has_work):
            last = last._replace(at=ceil(ctx.now))
    # In a large fleet some group may always be under repair, with no new best and yet nothing stuck.
    has_healed = last and not has_work and any(each.ordinal == last.awaited and each.available for each in groups.units)
    if last is None or ((score > last.best or has_healed) and not effects.waits_until(last.at + interval)):
        awaited = _next_awaited(groups, last.awaited if last else None)
        last = LastProgress(ceil(ctx.now), goal, counts, score, awaited, last.unknown if last else b"")
    drain = max((each.seconds + each.hook_seconds for each in effects.draining), default=0)
    return Deadline(last, not effects.waits_until(last.at + limit + drain))


def _next_awaited(groups: Fleet[Group], last: int | None) -> int | None:
    """The unavailable groups take turns, so that one which is stuck is reached however many others come and go."""
    down = [each.ordinal for each in groups.staying if not each.available]
    return max([each for each in down if last is not None and each < last] or down, default=None)


def _is_timed(
    ctx: PlanContext,
    course: Course,
    groups: Fleet[Group],
    conditions: Sequence[Condition],
    effects: Effects,
    *,
    has_work: bool,
) -> bool:
    steering = course.steering
    if ctx.stopped or not ctx.may_roll or (steering and (steering.failure or steering.deadline is not None)):
        return False
    # A steering plugin may keep outdated groups for as long as it likes.
    has_work = has_work and not isinstance(course.strategy, Steered)
    was_hindered = (find_condition(ctx.snapshot.serving, "Reconciled") or {}).get("status") == "False"
    is_hindered = bool(effects.troubles) or (was_hindered and bool(_if_true(ctx, "Reconciling", "Stalled")))
    waits = other_waits(effects.holds, conditions, has_work=has_work)
    return is_hindered or any(unit_waits(ctx, groups, counted=not isinstance(course.strategy, Steered))) or any(waits)


def _only_shrinks(groups: Fleet[Group], conditions: Sequence[Condition], effects: Effects, *, has_work: bool) -> bool:
    """Nothing is awaited but the end of units that were scaled away. One that is overdue would be a trouble."""
    is_up = len(groups.staying) >= groups.budget.desired and all(each.available for each in groups.staying)
    return is_up and not (effects.troubles or any(other_waits(effects.holds, conditions, has_work=has_work)))


def _if_true(ctx: PlanContext, *types: str) -> dict[str, str]:
    shown = (find_condition(ctx.snapshot.serving, each) or {} for each in types)
    return next((each for each in shown if each.get("status") == "True"), {})


def _score(groups: Fleet[Group]) -> tuple[int, int]:
    """Higher is nearer the goal. Only a new best is progress, so a pod that comes and goes makes none."""
    done = sum(_done(each, protected=each.ordinal in groups.protected) for each in groups.units)
    return done, -sum(len(each.replicas) for each in groups.units)


def _done(group: Group, *, protected: bool) -> int:
    """A surge replica counts half, since it goes in the very plan that sees the last replacement available."""
    done = len(group.available_roles) if protected else group.up_to_date
    if group.surge:
        return done
    surge = sum(each.surge and each.available and not each.outdated for each in group.replicas) if group.surplus else 0
    return 2 * done - surge
