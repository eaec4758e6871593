"""`Reconciling` and `Stalled`, as kstatus defines them: each is True only while something is amiss, and never both.

`kubectl get` can only copy fields, so the first one's reason is always the state, and the second one's its cause.
"""

from collections.abc import Sequence
from itertools import chain

from kthena.api.validation import progress_deadline
from kthena.plan.status.findings import Findings, Progress
from kthena.plan.status.outstanding import other_waits, unit_waits
from kthena.plugins.results import Condition
from kthena.state.pods import Trouble

DEADLINE_EXCEEDED = "ProgressDeadlineExceeded"


def activity(
    findings: Findings,
    state: Progress,
    ready: Condition,
    of_spec: Sequence[Trouble],
    troubles: Sequence[Trouble],
    causes: Sequence[Trouble],
) -> tuple[Condition, Condition]:
    """`troubles` hinder the controller, and `causes` keep pods from being ready."""
    cause = next(chain(troubles, causes), None)
    waiting = _waiting(findings, state, cause, is_hindered=bool(troubles))
    if stall := next(iter(of_spec), None) or _failure(findings) or _overdue(findings, waiting):
        return stalled(stall)
    word = _working(findings, state) if waiting else _resting(findings, state)
    reason = cause.reason if cause else ready.reason
    return Condition("Reconciling", bool(waiting), word, waiting), Condition("Stalled", False, reason)


def stalled(why: Trouble) -> tuple[Condition, Condition]:
    return Condition("Reconciling", False, "Stalled"), Condition("Stalled", True, *why)


def _waiting(findings: Findings, state: Progress, cause: Trouble | None, *, is_hindered: bool) -> str:
    """Empty if nothing is left to do."""
    ctx, steering = findings.ctx, findings.course.steering
    if steering and steering.waiting:
        return steering.waiting
    # Under a stop the plugins' conditions say that what they serve is down, which is as it should be.
    conditions = () if ctx.stopped else findings.plugin_conditions
    other = next(other_waits(findings.holds, conditions, has_work=state.has_work), "")
    if units := next(unit_waits(ctx, state.groups), ""):
        why = cause or (findings.holds and other)
        return f"waiting for {units}" + (f": {why}" if why else "")
    return str(cause) if is_hindered else other


def _failure(findings: Findings) -> Trouble | None:
    failed = (each for each in findings.course.conditions if each.status is False)
    declared = (each for each in findings.plugin_conditions if each.type == "Stalled" and each.status)
    if found := next(chain(failed, declared), None):
        return Trouble(found.reason, found.message)
    # While the plugin fails to answer, its last step stands.
    reason, _, message = ((findings.course.steering and findings.course.steering.failure) or "").partition(": ")
    return Trouble(reason, message) if reason else None


def _overdue(findings: Findings, waiting: str) -> Trouble | None:
    if not (waiting and findings.deadline.is_exceeded):
        return None
    return Trouble(DEADLINE_EXCEEDED, f"no progress for {progress_deadline(findings.ctx.serving)} s; {waiting}")


def _working(findings: Findings, state: Progress) -> str:
    ctx, groups = findings.ctx, state.groups
    if ctx.stopped:
        return "Stopping"
    if ctx.paused:
        return "Paused"
    if state.rolling:
        return "RollingOut"
    if any(state.desired.values()) and not any(state.reached.values()):
        return "Starting"
    if any(state.covered[role] < count for role, count in state.reached.items()):
        return "Recovering"
    if any(state.covered[role] < count for role, count in state.desired.items()):
        return "ScalingUp"
    replicas = (each for group in groups.units if group.surplus for each in group.replicas)
    if groups.abandoned or any(each.record.abandoned for each in replicas):
        return "Abandoned"
    is_shrinking = len(groups.units) > groups.budget.desired or any(each.surplus for each in groups.units)
    return "ScalingDown" if is_shrinking else "Retrying"


def _resting(findings: Findings, state: Progress) -> str:
    if findings.ctx.stopped:
        return "Stopped"
    if findings.ctx.paused:
        return "Paused"
    if any(group.outdated for group in state.groups.units):
        return "Partitioned"
    return next((each.reason for each in findings.holds if each.is_lasting), "Settled")


def rollout_state(findings: Findings, state: Progress, stall: Condition) -> str:
    """For the metrics."""
    if failure := _failure(findings):
        return failure.reason
    if not state.rolling:
        return "Partitioned" if any(group.outdated for group in state.groups.units) else "Complete"
    if stall.status and stall.reason == DEADLINE_EXCEEDED:
        return DEADLINE_EXCEEDED
    return "RollingOut" if findings.ctx.may_roll else "Paused"
