"""Lets a plugin say how many groups each revision has. The core still picks the groups, and keeps the invariants."""

import typing
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from kthena.api import names
from kthena.plan import fleet
from kthena.plan.actions import HookCall
from kthena.plan.record import Teardown
from kthena.plan.scaling import add_group, expendable_groups, put_in_order, revision_for_new_group
from kthena.plan.situation import Situation
from kthena.plan.units import Group
from kthena.plugins import checks
from kthena.plugins.checks import ContractError
from kthena.plugins.contexts import ServingContext
from kthena.plugins.links import HookError
from kthena.plugins.steering import Check, Request, Rollout, Step

# Often enough not to slow a stage, and kind to whatever the checks ask.
CHECK_EVERY_SECONDS = 5


def steer(situation: Situation) -> bool:
    """Whether a plugin has taken charge of the groups for this plan."""
    links = () if situation.by_role else situation.live.chain.implementing("steer_rollout")
    old, record = situation.old_record, situation.record
    record.steering, record.request = {}, situation.serving.metadata.annotations.get(names.ROLLOUT_REQUEST, "")
    if not links:
        return _leave_to_core(situation)
    protected = min(situation.budget.partition, situation.budget.desired)
    fleet.protect(situation.groups, protected)
    ctx, rollout = situation.serving_context(), _rollout(situation, situation.budget.desired - protected)
    for link in links:
        own = replace(rollout, state=old.steering["state"] if old.steering.get("plugin") == link.name else {})
        try:
            step = link.call("steer_rollout", lambda result: _checked(result, situation, rollout), rollout=own, ctx=ctx)
        except HookError as error:
            situation.hook_failed(error)
            record.steering, record.request = old.steering, old.request
            return True
        if step is None:
            continue
        situation.step = step
        situation.conditions += step.conditions
        stored = {
            "state": step.state,
            "keep": list(step.keep),
            "check": step.check,
            "summary": step.summary,
            "deadline": step.deadline,
        }
        failure = next((f"{each.reason}: {each.message}" for each in step.conditions if each.status is False), None)
        record.steering = {"plugin": link.name, "failure": failure, **stored}
        situation.waits_until(step.wake_at or 0)
        _ask_for_checks(situation, step, ctx)
        if step.counts is None:
            break
        _follow(situation, step, step.counts, protected)
        return True
    return _leave_to_core(situation)


def _leave_to_core(situation: Situation) -> bool:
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
    for position, link in enumerate(situation.live.chain.implementing("check_rollout")):
        outcome = situation.memo.outcomes.get(_check_id(situation, old.steering.get("check"), position))
        waiting = Check(None, f"plugin {link.name!r} has not answered yet")
        verdicts.append(waiting if outcome is None else Check(None, outcome.error) if outcome.error else outcome.value)
    return Rollout(
        replicas=replicas,
        revisions=tuple(revision.label for revision in ranked if catalog.blueprint(revision.label, report=False)),
        current_revision=situation.current_revision,
        paused=not situation.may_roll,
        request=typing.cast(Request, verb) if is_new and verb in typing.get_args(Request) else None,
        state={},
        checks=tuple(verdicts),
        now=situation.now,
    )


def _checked(result: object, situation: Situation, rollout: Rollout) -> Step | None:
    step = checks.step(result)
    running = [group.revision for group in situation.staying if not group.protected]
    counts = (step and step.counts) or {}
    for revision, wanted in counts.items():
        if wanted > running.count(revision) and revision not in rollout.revisions:
            raise ContractError(f"asked for groups of {revision!r}, which is not a revision that can be rendered")
    if sum(counts.values()) > max(2 * rollout.replicas, len(running)):
        raise ContractError(f"asked for {sum(counts.values())} groups, more than twice the {rollout.replicas} wanted")
    return step


def _check_id(situation: Situation, token: str | None, position: int) -> tuple[str, str]:
    return f"check {situation.update} {token}", str(position)


def _ask_for_checks(situation: Situation, step: Step, ctx: ServingContext) -> None:
    arguments = {"revision": situation.update, "ctx": ctx}
    for position, link in enumerate(situation.live.chain.implementing("check_rollout") if step.check else ()):
        call_id, subject = _check_id(situation, step.check, position), f"revision {situation.update}"
        call = HookCall(call_id, link, "check_rollout", subject, arguments.copy, checks.check)
        outcome = situation.memo.outcomes.get(call_id)
        situation.request_call(call, not_before=outcome.at + CHECK_EVERY_SECONDS if outcome else 0)


def _follow(situation: Situation, step: Step, counts: Mapping[str, int], protected: int) -> None:
    groups = situation.groups
    for group in groups:
        group.surge = False
    short = protected - sum(group.protected for group in groups)
    for ordinal in list(islice(fleet.free_ordinals(groups), short)):
        add_group(situation, ordinal, revision_for_new_group(situation, 0))
    fleet.protect(groups, protected)
    steered = [group for group in situation.staying if not group.protected]
    excess = len(steered) + protected - situation.budget.desired
    victims: list[Group] = []
    for revision in dict.fromkeys(group.revision for group in steered):
        members = [group for group in steered if group.revision == revision]
        victims += expendable_groups(situation, members, counts.get(revision, 0))
    wanted = [
        revision
        for revision, count in counts.items()
        for _ in range(count - sum(group.revision == revision for group in steered))
        if revision != situation.update or situation.may_update
    ]
    if not situation.may_roll:
        victims, wanted = victims[: max(0, excess)], wanted[: max(0, -excess)]
    doomed = set(victims)
    for group in steered:
        if group in doomed:
            _drain(situation, group, step.drain_seconds)
        else:
            group.draining, group.drained_at = False, None
    # Above the protected groups, so that a new one cannot push one of them over the line.
    first = 1 + max((group.ordinal for group in groups if group.protected), default=-1)
    for revision, ordinal in zip(wanted, fleet.free_ordinals(groups, first), strict=False):
        add_group(situation, ordinal, revision)
    put_in_order(situation)


def _drain(situation: Situation, group: Group, seconds: float) -> None:
    labelled = any(pod.serving is not None for pod in group.pods)
    if seconds > 0 and (labelled or group.draining) and group.teardown is None:
        group.draining = True
        # The clock starts when the label is seen to be off, not when we mean to take it off.
        group.drained_at = None if labelled else group.drained_at or situation.now
        if group.drained_at is None or situation.waits_until(group.drained_at + seconds):
            return
    group.tear_down(Teardown.REMOVE)
