"""`Ready` and the conditions under it. docs/conditions.md draws the tree."""

from collections.abc import Sequence

from kthena.api import names
from kthena.plan.status.causes import Cause
from kthena.plan.status.conditions import role_condition_type, roll_up
from kthena.plan.status.findings import Findings, Progress
from kthena.plugins.results import Condition
from kthena.state.pods import Trouble

_STOPPED = ("Stopped", f"The annotation {names.STOP} is set")


def readiness(
    findings: Findings, state: Progress, spec_valid: Condition, troubles: Sequence[Trouble], causes: Sequence[Cause]
) -> list[Condition]:
    roles = [_role_condition(findings, state, role, troubles, causes) for role in state.desired]
    # A role that only waits for another must not hide that one's cause.
    roles.sort(key=lambda condition: (condition.status is True, condition.reason == "WaitingToStart"))
    leaves = [*roles, *findings.plugin_conditions]
    if not roles:
        cause = findings.ctx.target.refusal or (spec_valid.reason, spec_valid.message)
        leaves.append(Condition("WorkloadsReady", False, *cause, "WorkloadsReady"))
    middle = [roll_up("WorkloadsReady", leaves, "Ready"), roll_up("RouterReady", leaves, "Ready")]
    # A plugin's gate, such as a missing preset, says more than the invalid spec that follows from it.
    gates = [each for each in findings.plugin_conditions if each.parent == "Ready"]
    ready = roll_up("Ready", [*gates, spec_valid, *middle], None)
    return [Condition("Ready", False, *_STOPPED) if findings.ctx.stopped else ready, spec_valid, *middle, *leaves]


def _role_condition(
    findings: Findings, state: Progress, role: str, troubles: Sequence[Trouble], causes: Sequence[Cause]
) -> Condition:
    name = role_condition_type(role)
    if findings.ctx.stopped:
        return Condition(name, False, *_STOPPED, "WorkloadsReady")
    if state.covered[role] >= _needed(findings, state, role):
        return Condition(name, True, parent="WorkloadsReady")
    own = (each.trouble for each in causes if each.role == role or each.role not in state.desired)
    holds = (each for each in findings.holds if each.role == role and each.condition == "RolesStarted")
    waits = (Trouble(each.reason, each.message) for each in holds)
    cause = next(own, None) or next(iter(troubles), None) or next(waits, None)
    message = f"{state.available[role]} of {state.desired[role]} {role} replicas are available"
    if state.lacking:
        message += f", and groups on an older revision lack replicas of {', '.join(state.lacking)}"
    if cause is None:
        return Condition(name, False, "Progressing", message, "WorkloadsReady")
    return Condition(name, False, cause.reason, f"{message}: {cause.message}", "WorkloadsReady")


def _needed(findings: Findings, state: Progress, role: str) -> int:
    """What the role has had before, not what is asked for now, so that a scale-up does not count against it."""
    desired, reached = state.desired[role], state.reached.get(role)
    if not state.rolling:
        return reached or desired
    if reached:
        per_group = desired // max(1, state.groups.budget.desired)
        return max(1, reached - findings.course.strategy.allowed_down(findings.ctx, state.groups, role, per_group))
    # With other roles up already, the rollout is bringing this one in.
    return 0 if any(state.reached.values()) else desired
