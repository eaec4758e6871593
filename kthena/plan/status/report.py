"""The status, as a pure function of what a plan found and of the writes that failed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kthena.api.validation import annotation_problems
from kthena.k8s.objects import Object
from kthena.plan.actions import Hold
from kthena.plan.context import PlanContext
from kthena.plan.sample import find_sample
from kthena.plan.status.activity import DEADLINE_EXCEEDED, activity, rollout_state, stalled
from kthena.plan.status.causes import pod_causes
from kthena.plan.status.conditions import MAX_LISTED, group_names, stored_conditions, summarise, valid_reason
from kthena.plan.status.findings import Findings, Progress, progress
from kthena.plan.status.gauges import Gauges, gauges
from kthena.plan.status.readiness import readiness
from kthena.plugins.results import Condition, Event
from kthena.state.pods import Trouble


class Report(NamedTuple):
    status: Object
    warnings: list[Event]
    """For the troubles that are new."""
    warned: frozenset[Trouble]
    """For the next snapshot."""
    gauges: Gauges


def report(
    findings: Findings, found: Sequence[Trouble], failures: Sequence[Trouble], untouched: Collection[int] | None
) -> Report:
    """`untouched` has the groups that stand as they did before the plan, or is `None` if none of it was carried out."""
    ctx, state = findings.ctx, findings.decided
    if untouched is None or untouched:
        groups, steering = findings.assessed, ctx.record.steering
        if untouched:
            before, steering = {group.ordinal: group for group in groups.units}, findings.course.steering
            units = [before[each.ordinal] if each.ordinal in untouched else each for each in state.groups.units]
            groups = replace(groups, units=units)
        state = progress(ctx, findings.course.strategy, groups, is_waiting=bool(steering and steering.waiting))
    of_spec = [Trouble(ctx.live.reason, str(problem)) for problem in ctx.live.problems]
    of_spec += [Trouble(ctx.target.error.reason, str(ctx.target.error))] if ctx.target.error else []
    of_spec += filter(None, [ctx.refusal])
    malformed = [Trouble("InvalidSpec", str(problem)) for problem in annotation_problems(ctx.serving)]
    troubles = list(dict.fromkeys([*of_spec, *failures, *found, *malformed]))
    causes = pod_causes(state.groups, ctx.snapshot.outcomes.pod_events)
    of_pods = [each.trouble for each in causes]
    spec_valid = summarise("SpecValid", of_spec, "Ready", "Valid")
    mistakes = [] if of_spec else [Trouble("SpecWarning", str(each)) for each in ctx.live.warnings]
    if mistakes:
        # Events expire, and after a restart this message says which warnings have had theirs.
        spec_valid = replace(spec_valid, message="; ".join(f"warning: {each.message}" for each in mistakes))
    tree = readiness(findings, state, spec_valid, troubles, causes)
    reconciling, stall = activity(findings, state, tree[0], of_spec, troubles, of_pods)
    conditions = [
        *_upstream_conditions(ctx, state),
        summarise("Reconciled", troubles, reason="Paused" if ctx.paused else "Reconciled"),
        summarise("PodsHealthy", of_pods, reason="NoPodInTrouble"),
        *(reconciling, stall, *tree),
        *_hold_conditions(findings.holds),
    ]
    old = ctx.old_status.get("conditions") or []
    stored = stored_conditions(conditions, old, ctx.serving.metadata.generation, ctx.now)
    failed = [Trouble(each.reason, each.message) for each in findings.course.conditions if each.status is False]
    # What comes from a pod's events is a warning already.
    shown = [
        *troubles[:MAX_LISTED],
        *(each.trouble for each in causes[:MAX_LISTED] if not each.is_from_events),
        *failed,
        *mistakes,
    ]
    warnings = _new_warnings(ctx, shown, old)
    if stall.reason == DEADLINE_EXCEEDED and not any(each.get("reason") == DEADLINE_EXCEEDED for each in old):
        warnings.append(Event("Warning", stall.reason, stall.message))
    status = _counts(ctx, state, findings.current_revision) | {"conditions": stored}
    return Report(status, warnings, frozenset(shown), gauges(state, rollout_state(findings, state, stall)))


def stalled_status(serving: Object, trouble: Trouble, now: float) -> Object:
    """The last status, marked as no longer kept up to date.

    `observedGeneration` stays behind, since it vouches for the counts and the revisions.
    """
    status, generation = serving.get("status") or {}, serving["metadata"]["generation"]
    old = status.get("conditions") or []
    marks = [Condition("Reconciled", False, *trouble), Condition("Ready", None, *trouble), *stalled(trouble)]
    kept = [entry for entry in old if entry["type"] not in {each.type for each in marks}]
    fresh = stored_conditions(marks, old, generation, now)
    return status | {"conditions": sorted(kept + fresh, key=lambda entry: entry["type"])}


def _hold_conditions(holds: Sequence[Hold]) -> Iterator[Condition]:
    for name in {each.condition for each in holds}:
        yield summarise(name, [Trouble(each.reason, each.message) for each in holds if each.condition == name])


def _new_warnings(ctx: PlanContext, troubles: Sequence[Trouble], old_conditions: Sequence[Object]) -> list[Event]:
    warned = ctx.snapshot.outcomes.warned
    if warned is None:
        # After a restart, what the status already shows has had its event.
        shown = " ".join(str(entry.get("message")) for entry in old_conditions)
        warned = frozenset(trouble for trouble in troubles if trouble.message in shown)
    return [Event("Warning", valid_reason(each.reason), each.message) for each in troubles if each not in warned]


def _counts(ctx: PlanContext, state: Progress, current_revision: str) -> Object:
    spec, standing = ctx.spec, [group for group in state.groups.units if group.teardown is None]
    existing, available = len(state.groups.units), sum(group.available for group in standing)
    # While the spec's revision cannot be stored, no group is on it.
    updated = 0 if ctx.target.refusal and not ctx.valid else sum(group.current for group in standing)
    finished = spec.rolling_update.partition is None and existing == updated == available == spec.replicas
    status: Object = {
        "observedGeneration": ctx.serving.metadata.generation,
        "replicas": existing,
        "availableReplicas": available,
        "updatedReplicas": updated,
        "currentReplicas": updated if finished else len(standing) - updated,
    }
    sample = find_sample(ctx, state.groups)
    optional = {
        "currentRevision": current_revision,
        "updateRevision": ctx.update,
        "labelSelector": sample.selector(ctx.serving.name) if sample else ctx.old_status.get("labelSelector"),
        "collisionCount": ctx.old_status.get("collisionCount", 0) + ctx.target.collided,
    }
    return status | {key: value for key, value in optional.items() if value}


def _upstream_conditions(ctx: PlanContext, state: Progress) -> Iterator[Condition]:
    """Each is absent until it is first True, and keeps its reason when False."""
    groups = state.groups.units
    unready = [group.ordinal for group in groups if not group.available]
    desired = state.groups.budget.desired if ctx.valid or groups else ctx.spec.replicas
    complete = not unready and len(groups) >= desired and not ctx.stopped
    updating = bool(unready) and state.has_work
    message = "All groups are ready" if complete else "Groups are missing"
    if unready:
        message = f"Not ready: {group_names(ctx, unready, limit=20)}"
    if updating:
        updated = [group.ordinal for group in groups if group.current and group.teardown is None]
        message += f"; updated: {group_names(ctx, updated, limit=20) if updated else 'none'}"
    known = {entry.get("type") for entry in ctx.old_status.get("conditions") or ()}
    for name, reason, holds in (
        ("Available", "AllGroupsReady", complete),
        ("UpdateInProgress", "GroupsUpdating", updating),
        ("Progressing", "GroupProgressing", bool(unready) and not updating),
    ):
        if holds or name in known:
            yield Condition(name, holds, reason, message)
