"""Asks the chain's `steer_rollout` for its next step, and `check_rollout` for the verdicts that the step needs."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, cast, get_args

from kthena.api import names
from kthena.plan.actions import Effects, HookCall
from kthena.plan.context import PlanContext
from kthena.plan.parking import GROUPS
from kthena.plan.plugin_view import cluster_for_call, request_call, serving_context
from kthena.plan.rollout.by_plugin import Steered, within_replicas
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.units import Fleet, Group
from kthena.plugins import calls
from kthena.plugins.instance import HookError
from kthena.plugins.results import CONDITION_NAME, Condition
from kthena.plugins.steering import Check, Request, Rollout, Step
from kthena.revisions.equality import Comparison
from kthena.state.record import Steering
from kthena.state.snapshot import CallId

# Often enough not to slow a stage, and kind to whatever the checks ask.
CHECK_EVERY_SECONDS = 5
# The record is one ConfigMap.
_MAX_TEXT = 2000


class Course(NamedTuple):
    """Which strategy is in charge for this plan, and what the record and the status get from the steering plugin."""

    strategy: Strategy
    steering: Steering | None
    request: str
    conditions: Sequence[Condition] = ()


def steer(ctx: PlanContext, strategy: Strategy, groups: Fleet[Group], current: str, effects: Effects) -> Course:
    """`strategy` stays in charge unless a step has counts."""
    last = ctx.record.steering
    if ctx.stopped:
        # A rollback must outlast a stop, or every group would come back on the revision that failed.
        lasting = last and Steering(
            last.plugin, last.state, last.keep, drain_seconds=last.drain_seconds, unknown=last.unknown
        )
        return Course(strategy, lasting, ctx.record.request)
    if not ctx.valid:
        return Course(strategy, last, ctx.record.request)
    request = ctx.serving.metadata.annotations.get(names.ROLLOUT_REQUEST, "")
    if not (strategy.can_be_steered and ctx.live.chain.implementing("steer_rollout")):
        return Course(strategy, None, request)
    groups = within_replicas(groups)
    rollout, states = _rollout(ctx, groups, current, request), {last.plugin: last.state} if last else {}
    try:
        answer = ctx.live.chain.steer_rollout(rollout, states, serving_context(ctx, groups))
    except HookError as error:
        effects.hook_failed(error)
        return Course(Steered(None), last, ctx.record.request)
    if answer is None:
        return Course(strategy, None, request)
    plugin, step = answer
    effects.waits_until(step.wake_at or 0)
    if step.check:
        _ask_for_checks(ctx, groups, step.check, effects)
    stored = _stored(plugin, step, last.unknown if last else b"")
    return Course(strategy if step.counts is None else Steered(step), stored, request, step.conditions)


def _stored(plugin: str, step: Step, unknown: bytes) -> Steering:
    failures = (f"{each.reason}: {each.message}"[:_MAX_TEXT] for each in step.conditions if each.status is False)
    waits = (str(each.message)[:_MAX_TEXT] for each in step.conditions if each.status is None)
    return Steering(
        plugin=plugin,
        state=dict(step.state),
        keep=tuple(step.keep),
        check=step.check,
        accepts=tuple(request for request in get_args(Request) if request in step.accepts),
        summary=step.summary[:_MAX_TEXT],
        deadline=step.deadline,
        failure=next(failures, None),
        waiting=next(waits, None),
        drain_seconds=step.drain_seconds,
        unknown=unknown,
    )


def _rollout(ctx: PlanContext, groups: Fleet[Group], current: str, request: str) -> Rollout:
    ranked = sorted(ctx.target.history.revisions.values(), key=lambda revision: -revision.number)
    # A request names its revision, so that one left on the object cannot hit a later rollout.
    verb, _, rest = request.partition(" ")
    is_new = bool(ctx.record.update) and request != ctx.record.request and rest.partition(" ")[0] == ctx.update
    differing = {group.revision for group in groups.units if group.outdated and not group.current}
    parked = _parked_revision(ctx)
    kept = {parked, *(ctx.record.steering.keep if ctx.record.steering else ())}
    return Rollout(
        replicas=groups.budget.desired - groups.budget.partition,
        revisions=tuple(revision.label for revision in ranked if ctx.revisions.blueprint(revision.label)),
        outdated=frozenset(differing - {ctx.update}),
        current_revision=current,
        paused=not ctx.may_roll,
        request=cast(Request, verb) if is_new and verb in get_args(Request) else None,
        state={},
        conditions=_shown_conditions(ctx),
        checks=_verdicts(ctx),
        now=ctx.now,
        # Not a `request`: plugins that were written before it know only the three.
        undo=is_new and verb == "undo",
        parked_revision=parked,
        kept_outdated=frozenset(label for label in kept if _makes_other_pods(ctx, label)),
    )


def _parked_revision(ctx: PlanContext) -> str:
    sizes = Counter[str]()
    for revision, size in ctx.record.parked.get(GROUPS, ()):
        sizes[revision] += size
    return max(sizes, key=sizes.__getitem__, default="")


def _makes_other_pods(ctx: PlanContext, label: str) -> bool:
    """Whether a group on that revision would be outdated. A role with no replicas makes no difference."""
    if label == ctx.update or (data := ctx.revisions.data(label)) is None:
        return False
    return any(
        role not in data.roles or ctx.revisions.compare(label, role) is Comparison.REPLACE
        for role in {*data.roles, *(each.name for each in ctx.spec.template.roles)}
        if ctx.totals.get(role) or ctx.revisions.counts.get(role, 1)
    )


def _shown_conditions(ctx: PlanContext) -> tuple[Condition, ...]:
    status = ctx.old_status
    shown = (status.get("conditions") or ()) if status.get("updateRevision") == ctx.update else ()
    return tuple(
        Condition(each["type"], {"True": True, "False": False}.get(each["status"]), each["reason"], each["message"])
        for each in shown
        if CONDITION_NAME.fullmatch(each["type"])
    )


def _check_id(ctx: PlanContext, token: str | None, position: int) -> CallId:
    return f"check {ctx.update} {token}", str(position)


def _verdicts(ctx: PlanContext) -> tuple[Check, ...]:
    token, verdicts = ctx.record.steering.check if ctx.record.steering else None, []
    for position, instance in enumerate(ctx.live.chain.implementing("check_rollout")):
        outcome = ctx.snapshot.outcomes.hooks.get(_check_id(ctx, token, position))
        waiting = Check(None, f"plugin {instance.name!r} has not answered yet")
        verdicts.append(waiting if outcome is None else Check(None, outcome.error) if outcome.error else outcome.value)
    return tuple(verdicts)


def _ask_for_checks(ctx: PlanContext, groups: Fleet[Group], token: str, effects: Effects) -> None:
    about = serving_context(ctx, groups, cluster_for_call(ctx))
    for position, instance in enumerate(ctx.live.chain.implementing("check_rollout")):
        call_id = _check_id(ctx, token, position)
        call = HookCall(call_id, f"revision {ctx.update}", calls.check_rollout(instance, ctx.update, about))
        outcome = ctx.snapshot.outcomes.hooks.get(call_id)
        request_call(ctx, call, effects, not_before=outcome.at + CHECK_EVERY_SECONDS if outcome else 0)
