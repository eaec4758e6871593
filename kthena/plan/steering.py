"""Lets a plugin say how many groups each revision has. The core still picks the groups, and keeps the invariants."""

import typing
from collections.abc import Mapping
from itertools import islice

from kthena.api import names
from kthena.k8s.objects import Object
from kthena.plan import fleet
from kthena.plan.actions import HookCall
from kthena.plan.judging import can_render, is_due_for_restart, judge_availability
from kthena.plan.scaling import add_group, expendable_groups, put_in_order, revision_for_new_group
from kthena.plan.situation import Situation
from kthena.plan.units import Group
from kthena.plugins import checks
from kthena.plugins.contexts import ServingContext
from kthena.plugins.instance import HookError
from kthena.plugins.results import CONDITION_NAME, Condition
from kthena.plugins.steering import Check, Request, Rollout, Step
from kthena.state.record import Teardown

# Often enough not to slow a stage, and kind to whatever the checks ask.
CHECK_EVERY_SECONDS = 5
# The record is one ConfigMap.
_MAX_TEXT = 2000


def steer(situation: Situation) -> bool:
    """Whether a plugin has taken charge of the groups for this plan."""
    instances = () if situation.by_role else situation.live.chain.implementing("steer_rollout")
    old, record = situation.old_record, situation.record
    record.steering, record.request = {}, situation.serving.metadata.annotations.get(names.ROLLOUT_REQUEST, "")
    if not instances:
        return _leave_to_core(situation)
    protected = min(situation.budget.partition, situation.budget.desired)
    fleet.protect(situation.groups, protected)
    ctx, rollout = situation.serving_context(), _rollout(situation, situation.budget.desired - protected)
    try:
        answer = situation.live.chain.steer_rollout(
            rollout, {old.steering.get("plugin", ""): old.steering.get("state", {})}, ctx
        )
    except HookError as error:
        situation.hook_failed(error)
        record.steering, record.request = old.steering, old.request
        return True
    if answer is None:
        return _leave_to_core(situation)
    name, step = answer
    situation.step = step
    situation.conditions += step.conditions
    record.steering = _stored(name, step)
    situation.waits_until(step.wake_at or 0)
    _ask_for_checks(situation, step, ctx)
    if step.counts is None:
        return _leave_to_core(situation)
    _follow(situation, step, step.counts, protected)
    return True


def _stored(plugin: str, step: Step) -> Object:
    failures = (f"{each.reason}: {each.message}"[:_MAX_TEXT] for each in step.conditions if each.status is False)
    waits = (str(each.message)[:_MAX_TEXT] for each in step.conditions if each.status is None)
    return {
        "plugin": plugin,
        "state": step.state,
        "keep": list(step.keep),
        "check": step.check,
        "accepts": [request for request in typing.get_args(Request) if request in step.accepts],
        "summary": step.summary[:_MAX_TEXT],
        "deadline": step.deadline,
        "failure": next(failures, None),
        "waiting": next(waits, None),
    }


def _leave_to_core(situation: Situation) -> bool:
    put_in_order(situation)
    for group in situation.groups:
        group.draining, group.drained_at = False, None
    return False


def _rollout(situation: Situation, replicas: int) -> Rollout:
    catalog, old = situation.catalog, situation.old_record
    ranked = sorted(catalog.revisions.values(), key=lambda revision: -revision.number)
    # A request names its revision, so that one left on the object cannot hit a later rollout.
    verb, _, rest = situation.record.request.partition(" ")
    is_new = bool(old.update) and situation.record.request != old.request and rest.partition(" ")[0] == situation.update
    verdicts = []
    for position, instance in enumerate(situation.live.chain.implementing("check_rollout")):
        outcome = situation.memo.outcomes.get(_check_id(situation, old.steering.get("check"), position))
        waiting = Check(None, f"plugin {instance.name!r} has not answered yet")
        verdicts.append(waiting if outcome is None else Check(None, outcome.error) if outcome.error else outcome.value)
    return Rollout(
        replicas=replicas,
        revisions=tuple(revision.label for revision in ranked if catalog.blueprint(revision.label, report=False)),
        outdated=frozenset(
            group.revision
            for group in situation.groups
            if group.outdated and not group.current and group.revision != situation.update
        ),
        current_revision=situation.current_revision,
        paused=not situation.may_roll,
        request=typing.cast(Request, verb) if is_new and verb in typing.get_args(Request) else None,
        state={},
        conditions=_shown_conditions(situation),
        checks=tuple(verdicts),
        now=situation.now,
    )


def _shown_conditions(situation: Situation) -> tuple[Condition, ...]:
    status = situation.old_status
    shown = (status.get("conditions") or ()) if status.get("updateRevision") == situation.update else ()
    return tuple(
        Condition(each["type"], {"True": True, "False": False}.get(each["status"]), each["reason"], each["message"])
        for each in shown
        if CONDITION_NAME.fullmatch(each["type"])
    )


def _check_id(situation: Situation, token: str | None, position: int) -> tuple[str, str]:
    return f"check {situation.update} {token}", str(position)


def _ask_for_checks(situation: Situation, step: Step, ctx: ServingContext) -> None:
    arguments = {"revision": situation.update, "ctx": ctx}
    for position, instance in enumerate(situation.live.chain.implementing("check_rollout") if step.check else ()):
        call_id, subject = _check_id(situation, step.check, position), f"revision {situation.update}"
        call = HookCall(call_id, instance, "check_rollout", subject, arguments.copy, checks.check)
        outcome = situation.memo.outcomes.get(call_id)
        situation.request_call(call, not_before=outcome.at + CHECK_EVERY_SECONDS if outcome else 0)


def _follow(situation: Situation, step: Step, counts: Mapping[str, int], protected: int) -> None:
    groups = situation.groups
    for group in groups:
        group.surge = False
    short = protected - sum(group.protected for group in groups)
    for ordinal in list(islice(fleet.free_ordinals(groups), short)):
        add_group(situation, ordinal, _revision_to_protect(situation, counts))
    fleet.protect(groups, protected)
    steered = [group for group in situation.staying if not group.protected]
    excess = len(steered) + protected - situation.budget.desired
    victims: list[Group] = []
    for revision in dict.fromkeys(group.revision for group in steered):
        victims += _surplus(situation, [each for each in steered if each.revision == revision], counts.get(revision, 0))
    wanted = [
        revision
        for revision, count in counts.items()
        for _ in range(count - sum(group.revision == revision for group in steered))
        if revision != situation.update or situation.may_update
    ]
    backs_out = all(group.revision == situation.update for group in victims)
    if situation.paused or not (situation.may_update or backs_out):
        victims, wanted = victims[: max(0, excess)], wanted[: max(0, -excess)]
    doomed = set(victims)
    kept = [group for group in steered if group not in doomed]
    for group in kept:
        group.draining, group.drained_at = False, None
    # Writes of one pass race each other, so a replacement is seen to be in traffic before another group leaves it.
    joining = situation.record.routed and any(
        group.available and any(group.pods) and not _is_labelled(group) for group in kept
    )
    for group in victims:
        if not (joining and group.available and _is_labelled(group)):
            _drain(situation, group, step.drain_seconds)
    moving = victims or wanted or len({group.revision for group in kept}) > 1 or situation.record.steering["waiting"]
    if not (moving or situation.paused):
        _restart(situation, kept)
    # Above the protected groups, so that a new one cannot push one of them over the line.
    first = 1 + max((group.ordinal for group in groups if group.protected), default=-1)
    for revision, ordinal in zip(wanted, fleet.free_ordinals(groups, first), strict=False):
        add_group(situation, ordinal, revision)
    put_in_order(situation)


def _revision_to_protect(situation: Situation, counts: Mapping[str, int]) -> str:
    """With no old group left to go by, a step that has left the update revision says which one is wanted."""
    revision = revision_for_new_group(situation, 0)
    if revision != situation.update or revision in counts:
        return revision
    return next((each for each in counts if situation.catalog.blueprint(each, report=False)), revision)


def _surplus(situation: Situation, groups: list[Group], keep: int) -> list[Group]:
    """One that has failed meanwhile goes in place of one that is draining."""
    ready, unready = [each for each in groups if each.ready], [each for each in groups if not each.ready]
    return expendable_groups(situation, unready, max(0, keep - len(ready))) + expendable_groups(situation, ready, keep)


def _restart(situation: Situation, groups: list[Group]) -> None:
    """Carries out `kthena rollout restart` where a step keeps the groups on one revision, as after a rollback."""
    budget = situation.budget
    spare = sum(group.available for group in situation.groups) - budget.desired + max(1, budget.max_unavailable)
    for group in sorted(groups, key=lambda group: (group.available, -group.ordinal)):
        due = [each for each in group.staying if each.teardown is None and is_due_for_restart(situation, each)]
        if not due or group.teardown or (group.available and spare <= 0):
            continue
        if not all(can_render(situation, each) for each in group.staying):
            continue
        spare -= group.available
        whole = len(due) == len(group.staying) or situation.spec.recovery_policy == "ServingGroupRecreate"
        for unit in [group] if whole else due:
            # An update would bring it back on the update revision.
            unit.tear_down(Teardown.REBUILD)
        judge_availability(group)


def _is_labelled(group: Group) -> bool:
    return any(pod.serving is not None for pod in group.pods)


def _drain(situation: Situation, group: Group, seconds: float) -> None:
    labelled = _is_labelled(group)
    if seconds > 0 and (labelled or group.draining) and group.teardown is None:
        group.draining = True
        # The clock starts when the label is seen to be off, not when we mean to take it off.
        group.drained_at = None if labelled else group.drained_at or situation.now
        if group.drained_at is None or situation.waits_until(group.drained_at + seconds):
            return
    group.tear_down(Teardown.REMOVE)
