"""Holds each planned stop back until the unit has drained.

A unit leaves traffic, waits for the route's drain time, has its drain hooks run, and is then stopped. The stop is
decided anew in every plan, and only the clock is stored. So a unit that no plan wants stopped any more is taken back.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kthena.plan.actions import Action, Decision, Draining, Effects, HookCall
from kthena.plan.context import PlanContext
from kthena.plan.health import assess_group
from kthena.plan.lifecycle import Trigger, after
from kthena.plan.plugin_view import cluster_for_call, has_passed, request_call, serving_context
from kthena.plan.transitions import TEARDOWNS, apply
from kthena.plan.units import Fleet, Group, Replica, revisions_in_use
from kthena.plugins import calls
from kthena.plugins.chain import Answers
from kthena.plugins.instance import PluginInstance
from kthena.plugins.results import Event
from kthena.plugins.routing import Drain
from kthena.render.blueprint import Blueprint
from kthena.state.pods import PodView
from kthena.state.record import GroupRecord, ReplicaRecord

# A gateway takes a route up within seconds. One that says nothing for this long must not hold a rollout for ever.
MAX_HOLD_SECONDS = 30
_Record = GroupRecord | ReplicaRecord


class _Stop(NamedTuple):
    decision: Decision
    unit: Group | Replica
    """As it was before the decision."""

    @property
    def replicas(self) -> list[Replica]:
        """Those that may have requests to finish. A merely unready one may: it can be too busy for a probe."""
        replicas = self.unit.replicas if isinstance(self.unit, Group) else [self.unit]
        sound = (each for each in replicas if each.intact and not (each.failed or each.teardown))
        return [each for each in sound if each.ready or _has_had_traffic(each)]

    @property
    def record(self) -> _Record:
        return self.unit.observed.record if isinstance(self.unit, Group) else self.unit.record

    def draining(self) -> _Record:
        unit = self.unit
        return (
            after(unit.observed.record, Trigger.DRAIN) if isinstance(unit, Group) else after(unit.record, Trigger.DRAIN)
        )


def drain(
    ctx: PlanContext, found: Fleet[Group], decided: Fleet[Group], seconds: float | None, effects: Effects
) -> Fleet[Group]:
    """The decided groups, with the units that cannot be stopped yet draining. `seconds` overrides the routes' time."""
    groups = _take_back(ctx, decided, effects)
    if not (effects.decisions and (ctx.routed or _has_drain_hooks(ctx, found))):
        return groups
    stops = [stop for stop in _planned_stops(found, groups, effects.decisions) if _is_worth_draining(ctx, stop)]
    if not stops:
        return groups
    leaving = _with_records(ctx, groups, [(stop, stop.draining()) for stop in stops])
    rules = _rules(ctx, leaving, seconds, effects)
    records = [(stop, _advanced(ctx, stop, rules, effects)) for stop in stops]
    waiting = [(stop, record) for stop, record in records if not _is_drained(ctx, stop, record, rules, effects)]
    effects.draining += (Draining(stop.decision, rules.seconds, _hook_seconds(ctx, stop)) for stop, _ in waiting)
    held = {stop.decision for stop, _ in waiting}
    effects.decisions = [each._replace(action=Action.DRAIN) if each in held else each for each in effects.decisions]
    return _with_records(ctx, groups, waiting)


def _has_drain_hooks(ctx: PlanContext, groups: Fleet[Group]) -> bool:
    """A plugin that shapes pods stays with their revision, even after it has left the spec."""
    blueprints = filter(None, map(ctx.revisions.blueprint, {ctx.update, *revisions_in_use(groups)}))
    return any(each.chain.implementing("on_pod_drain") for each in blueprints)


def _take_back(ctx: PlanContext, groups: Fleet[Group], effects: Effects) -> Fleet[Group]:
    """Puts back into traffic each draining unit that this plan has not decided to stop."""
    decisions = [
        Decision(Action.RESUME, group.ordinal, unit, "it is needed after all")
        for group in groups.units
        if group.has_drain and not group.teardown
        for unit in (*[None] * group.draining, *(each.id for each in group.replicas if each.draining))
    ]
    effects.decisions += decisions
    return apply(ctx, groups, decisions)


def _planned_stops(found: Fleet[Group], decided: Fleet[Group], decisions: Sequence[Decision]) -> Iterator[_Stop]:
    stops = {(each.group, each.replica): each for each in decisions if each.planned and each.action in TEARDOWNS}
    before = {group.ordinal: group for group in found.units} if stops else {}
    falling = {group.ordinal for group in decided.units if group.teardown} if stops else ()
    for decision in stops.values():
        group = before[decision.group]
        if decision.replica is None:
            yield _Stop(decision, group)
        elif decision.group not in falling:
            yield from (_Stop(decision, each) for each in group.replicas if each.id == decision.replica)


def _is_worth_draining(ctx: PlanContext, stop: _Stop) -> bool:
    """A unit that has failed, or that never came up, has no request to finish."""
    if stop.unit.teardown or stop.unit.failed:
        return False
    # One that is available but has no label may have lost it a moment ago, with the record that said so.
    was_routed = ctx.routed and any(each.available or _has_had_traffic(each) for each in stop.replicas)
    return was_routed or bool(_pods_with_hooks(ctx, stop))


def _has_had_traffic(replica: Replica) -> bool:
    return replica.in_traffic or replica.draining or replica.record.health.left_traffic is not None


def _rules(ctx: PlanContext, leaving: Fleet[Group], seconds: float | None, effects: Effects) -> Drain:
    if not ctx.routed:
        return Drain(seconds=0)
    answers, errors = ctx.chain.drain_traffic(serving_context(ctx, leaving))
    effects.hook_failed(*errors)
    if seconds is None:
        seconds = max((each.seconds for each in answers), default=0)
    waits = [each.waiting for each in answers if each.waiting]
    # Wait until the replacement is seen with its serving label, since the write that adds it may fail.
    waits += (f"group {ctx.group_name(group.ordinal)} to join traffic" for group in leaving.units if group.joining)
    if not seconds:
        return Drain(seconds=0)
    # During a stop the route is not written any more, so there is no change to wait for.
    waiting = None if ctx.stopped else next(iter(waits), None)
    return Drain(seconds=seconds, waiting=waiting, listed={name for each in answers for name in each.listed})


def _advanced(ctx: PlanContext, stop: _Stop, rules: Drain, effects: Effects) -> _Record:
    """The clock starts when the serving labels are seen to be off, not when we mean to take them off."""
    record, name = stop.record, ctx.unit_name(stop.decision.group, stop.decision.replica)
    pods = (pod for replica in stop.replicas for pod in replica.pods.values())
    if not stop.unit.in_traffic and record.drained_at is None and any(pod.name in rules.listed for pod in pods):
        since = record.held_since or ctx.now
        if effects.waits_until(since + MAX_HOLD_SECONDS):
            return stop.draining()._replace(held_since=since)
        message = f"a backend still lists {name} after {MAX_HOLD_SECONDS} s"
        effects.events.append(Event("Warning", "DrainTimedOut", message))
    held_since = record.held_since if record.draining else ctx.now
    if not (rules.waiting and stop.unit.in_traffic):
        held_since = None
    elif held_since is not None and not effects.waits_until(held_since + MAX_HOLD_SECONDS):
        held_since = None
        message = f"{name} leaves traffic after waiting {MAX_HOLD_SECONDS} s for {rules.waiting}"
        effects.events.append(Event("Warning", "DrainTimedOut", message))
    drained_at = None if stop.unit.in_traffic else record.drained_at or ctx.now
    return stop.draining()._replace(drained_at=drained_at, held_since=held_since)


def _is_drained(ctx: PlanContext, stop: _Stop, record: _Record, rules: Drain, effects: Effects) -> bool:
    pods = _pods_with_hooks(ctx, stop)
    if not (rules.seconds or pods):
        return True
    if record.drained_at is None or effects.waits_until(record.drained_at + rules.seconds):
        return False
    results = [_run_hooks(ctx, *each, record.drained_at, rules, effects) for each in pods]
    if None in results:
        return False
    effects.events += (Event("Warning", "DrainTimedOut", message) for late in results for message in late or ())
    return True


def _pods_with_hooks(ctx: PlanContext, stop: _Stop) -> list[tuple[Blueprint, PodView]]:
    return [
        (blueprint, pod)
        for replica in stop.replicas
        if (blueprint := ctx.revisions.nearest(replica.revision, replica.role))
        for pod in replica.pods.values()
        if drain_hooks(blueprint, pod).values
    ]


def _hook_seconds(ctx: PlanContext, stop: _Stop) -> float:
    limits = (sum(limit for _, limit in drain_hooks(*each).values) for each in _pods_with_hooks(ctx, stop))
    return max(limits, default=0)


def drain_hooks(blueprint: Blueprint, pod: PodView) -> Answers[tuple[PluginInstance, float]]:
    assert pod.place is not None
    return blueprint.chain.drain_hooks(pod.place[1], entry=pod.place[3] == 0)


def _run_hooks(
    ctx: PlanContext, blueprint: Blueprint, pod: PodView, drained_at: float, rules: Drain, effects: Effects
) -> list[str] | None:
    """Asks for the pod's next hook. Once none is left, gives a message for each that ran out of time."""
    assert pod.place is not None
    hooks, errors = drain_hooks(blueprint, pod)
    effects.hook_failed(*errors)
    deadline, late = drained_at + rules.seconds, []
    for position, (instance, limit) in enumerate(hooks):
        call_id, deadline = (pod.uid, f"drain {drained_at} {instance.name} {position}"), deadline + limit
        if has_passed(ctx, call_id, effects):
            continue
        if effects.waits_until(deadline):
            # Wait until the pod has lost its mark of passed ready hooks, so that they run again if it is taken back.
            if not pod.hooks_done:
                about = blueprint.pod_context(cluster_for_call(ctx), *pod.place)
                call = calls.on_pod_drain(instance, pod.packed, about)
                request_call(ctx, HookCall(call_id, f"pod {pod.name}", call, deadline), effects)
            return None
        effects.awaited.append(call_id)
        outcome = ctx.snapshot.outcomes.hooks.get(call_id)
        # An earlier hook with no outcome may have passed before the controller restarted.
        if outcome or position == len(hooks) - 1:
            cause = outcome.error if outcome else "it has not answered, or the controller could not call it in time"
            late.append(f"plugin {instance.name!r} did not drain pod {pod.name} within {limit:g} s: {cause}")
    return late


def _with_records(ctx: PlanContext, groups: Fleet[Group], records: Sequence[tuple[_Stop, _Record]]) -> Fleet[Group]:
    observed = {group.ordinal: group.observed for group in groups.units} if records else {}
    for stop, record in records:
        decision = stop.decision
        group = observed[decision.group]
        if isinstance(record, GroupRecord):
            # Its replicas are marked too, so that one which turns unready is told from one that never came up.
            marked = {each.id: after(each.record, Trigger.DRAIN) for each in stop.replicas}
            group = group._replace(record=record._replace(replicas=group.record.replicas))
            observed[decision.group] = group.with_replicas(marked)
        elif decision.replica is not None:
            observed[decision.group] = group.with_replicas({decision.replica: record})
    changed = {stop.decision.group: observed[stop.decision.group] for stop, _ in records}
    units = [assess_group(ctx, changed[each.ordinal]) if each.ordinal in changed else each for each in groups.units]
    return replace(groups, units=units)
