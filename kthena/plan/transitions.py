"""Moves units on: by a decision, or because what was decided earlier has happened. The result is assessed anew."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from kthena.api import names
from kthena.plan.actions import Action, Decision, Effects
from kthena.plan.context import PlanContext
from kthena.plan.health import assess_group
from kthena.plan.lifecycle import Phase, R, Trigger, after, next_phase
from kthena.plan.units import Fleet, Group, Replica
from kthena.revisions.equality import Comparison
from kthena.state.observed_units import ObservedGroup, ReplicaId
from kthena.state.record import Failures, GroupRecord, ReplicaRecord, Teardown

TEARDOWNS = {Action.REPLACE: Teardown.UPDATE, Action.REBUILD: Teardown.REBUILD, Action.REMOVE: Teardown.REMOVE}


def apply(ctx: PlanContext, groups: Fleet[Group], decisions: Sequence[Decision]) -> Fleet[Group]:
    """A new group has no replicas yet."""
    if not decisions:
        return groups
    by_group: dict[int, list[Decision]] = {}
    for decision in decisions:
        by_group.setdefault(decision.group, []).append(decision)
    units = {group.ordinal: group for group in groups.units}
    for ordinal, own in by_group.items():
        if ordinal in units:
            units[ordinal] = apply_to_group(ctx, units[ordinal], own)
        else:
            record = GroupRecord(own[0].revision, surge=own[0].surge)
            units[ordinal] = assess_group(ctx, ObservedGroup(ordinal, record, {}))
    return replace(groups, units=[units[ordinal] for ordinal in sorted(units)])


def apply_to_group(ctx: PlanContext, group: Group, decisions: Sequence[Decision]) -> Group:
    if not decisions:
        return group
    record, replicas = group.observed.record, {replica.id: replica for replica in group.replicas}
    changed: dict[ReplicaId, ReplicaRecord] = {}
    for decision in decisions:
        if (key := decision.replica) is None:
            record = _decided(record, decision)
        elif decision.action is Action.CREATE:
            is_newcomer = bool(group.replicas) and group.ready and key[0] not in group.observed.needed_roles
            added = any(group.pods)
            # A group that a rollout has emptied still has its shares, and is not new.
            founding = not (added or record.shares) and bool(ctx.rules.mixes_revisions or ctx.totals)
            changed[key] = ReplicaRecord(
                key[0], decision.revision, newcomer=is_newcomer, added=added, founding=founding, surge=decision.surge
            )
        else:
            changed[key] = _decided(changed.get(key, replicas[key].record), decision)
    return assess_group(ctx, group.observed._replace(record=record).with_replicas(changed))


def _decided(record: R, decision: Decision) -> R:
    if (action := decision.action) is Action.KEEP:
        return record._replace(surge=False)
    if action is Action.RESUME:
        return after(record, Trigger.RESUME)
    return after(record, Trigger.STOP, why=TEARDOWNS[action], scaled=decision.scaled)


def _withdrawn(record: R) -> R:
    return after(record, Trigger.UNTOUCHED if record.drained_at is None else Trigger.UNTOUCHED_AFTER_DRAIN)


def withdraw_untouched(ctx: PlanContext, group: Group) -> Group:
    """Takes back each teardown that has not touched a pod yet. It is decided again if it is still right."""
    observed = group.observed
    if observed.record.abandoned:
        return group
    replicas = {each.id: _withdrawn(each.record) for each in group.replicas if each.teardown and each.intact}
    members = [each for each in group.replicas if not each.leaving or each.intact] if group.teardown else []
    if members and all(each.intact for each in members):
        observed = observed._replace(record=_withdrawn(observed.record))
    return assess_group(ctx, observed.with_replicas(replicas)) if replicas or observed is not group.observed else group


def promote(ctx: PlanContext, group: Group, *, protected: bool) -> Group:
    """Moves a group to the update revision if that would make the same pods anyway. No pod is touched."""
    if not ctx.may_update or group.revision == ctx.update or group.teardown is Teardown.UPDATE:
        return group
    kept = [each for each in group.staying if each.teardown is not Teardown.UPDATE or protected or group.protects(each)]
    data, present = ctx.revisions.data(group.revision), {replica.role for replica in group.replicas}

    def fits(role: str) -> bool:
        # A protected group must also keep the template of a role that it has no replica of now.
        if protected:
            return ctx.revisions.compare(group.revision, role) is Comparison.SAME
        return (data is not None and role in data.roles) or not ctx.revisions.counts[role]

    absent = (role.name for role in ctx.spec.template.roles if role.name not in present)
    if not (all(replica.current for replica in kept) and all(map(fits, absent))):
        return group
    return assess_group(ctx, group.observed._replace(record=group.observed.record._replace(revision=ctx.update)))


def spare_retained(ctx: PlanContext, group: Group, *, groups_are_short: bool) -> Group:
    """A unit that is wanted again before it has gone comes back, so it no longer counts as scaled away."""
    observed = group.observed
    if observed.record.scaled and groups_are_short:
        observed = observed._replace(record=observed.record._replace(scaled=False))
    wanted = {
        each.id: each.record._replace(scaled=False)
        for each in group.replicas
        if each.record.scaled and len((fleet := group.roles[each.role]).regular) < fleet.budget.desired
    }
    return assess_group(ctx, observed.with_replicas(wanted)) if wanted or observed is not group.observed else group


def finish_in_place(ctx: PlanContext, group: Group, effects: Effects) -> Group:
    """Puts the units whose pods have all been updated on their new revision. At the deadline, they are replaced."""
    moving = [(each, *each.record.in_place) for each in group.replicas if each.moves_to and each.record.in_place]
    if not moving:
        return group
    updated = {each.id: _updated(each, target) for each, target, _ in moving if _is_updated(each)}
    late = [each for each, _, deadline in moving if each.id not in updated and not effects.waits_until(deadline)]
    observed, target = group.observed, moving[0][1]
    if group.teardown is None:
        observed = observed.with_replicas(updated | {each.id: each.record._replace(in_place=None) for each in late})
    elif late:
        observed = observed.with_replicas({each.id: each.record._replace(in_place=None) for each, _, _ in moving})
        # A replacement would come back on the update revision, which a rollback is leaving.
        why = Teardown.UPDATE if target == ctx.update else Teardown.REMOVE
        observed = observed._replace(record=after(observed.record, Trigger.STOP, why=why))
    elif all(x.id in updated or x.record.abandoned or not (x.pods or x.moves_to) for x in group.replicas):
        record = after(observed.record, Trigger.UPDATED)._replace(revision=target, replicas=())
        abandoned = {each.id: each.record for each in group.replicas if each.record.abandoned}
        observed = observed._replace(record=record).with_replicas(updated | abandoned)
    return group if observed.record == group.observed.record else assess_group(ctx, observed)


def _is_updated(replica: Replica) -> bool:
    return all(pod.revision == replica.moves_to or pod.terminating for pod in replica.pods.values())


def _updated(replica: Replica, revision: str) -> ReplicaRecord:
    record = after(after(replica.record, Trigger.UPDATED), Trigger.RESUME)
    return record._replace(
        revision=revision, health=Failures(forgiven=record.health.forgiven, unknown=record.health.unknown)
    )


def finish(ctx: PlanContext, group: Group, companions_of: Collection[str | None], *, protected: bool) -> Group | None:
    """Drops the units that are gone, or starts their successors. `None` when the group itself is gone for good.

    `companions_of` has the role id of each companion that the group still has, and `None` for one of its own.
    """
    if group.teardown is None:
        gone = {
            each.id: None if each.leaving else replica_successor(ctx, group, each)
            for each in group.replicas
            if _is_gone(each.record, bool(each.pods) or names.role_id(*each.id) in companions_of)
        }
        return assess_group(ctx, group.observed.with_replicas(gone)) if gone else group
    if not _is_gone(group.observed.record, bool(companions_of) or any(group.pods)):
        return group
    if group.leaving:
        return None
    return assess_group(ctx, ObservedGroup(group.ordinal, group_successor(ctx, group, protected=protected), {}))


def group_successor(ctx: PlanContext, group: Group, *, protected: bool) -> GroupRecord:
    record = after(group.observed.record, Trigger.EMPTY)
    if group.teardown is Teardown.UPDATE and ctx.may_update and not protected:
        return record._replace(revision=ctx.update, replicas=tuple(_on_their_state(ctx, group)))
    return record._replace(replicas=tuple((each.ordinal, _afresh(each, each.revision)) for each in group.staying))


def _on_their_state(ctx: PlanContext, group: Group) -> Iterator[tuple[int, ReplicaRecord]]:
    """The replicas that keep their ordinals through an update, as a lower one may hold another's old claims."""
    has_state = {each.role_id for each in ctx.holdings.retained(group.ordinal)}
    for role, fleet in sorted(group.roles.items()):
        wanted = fleet.regular[: fleet.budget.desired] if ctx.spec.role(role) else ()
        kept = (each for each in wanted if names.role_id(*each.id) in has_state)
        yield from ((each.ordinal, ReplicaRecord(role, ctx.update)) for each in kept)


def _is_gone(record: GroupRecord | ReplicaRecord, has_objects: bool) -> bool:
    return not has_objects and next_phase(record, Trigger.EMPTY) is Phase.GONE


def replica_successor(ctx: PlanContext, group: Group, replica: Replica) -> ReplicaRecord:
    revision = replica.revision
    if replica.teardown is Teardown.UPDATE and not group.protects(replica):
        revision = ctx.update if ctx.rules.mixes_revisions and ctx.may_update else group.revision
    data = ctx.revisions.data(revision)
    return _afresh(replica, revision if data and replica.role in data.roles else replica.revision)


def _afresh(replica: Replica, revision: str) -> ReplicaRecord:
    """The back-off goes on, unless the revision is another."""
    health = replica.record.health
    failures = Failures(unknown=health.unknown)
    if revision == replica.revision:
        ready_since = 0 if health.rebuilds else None
        failures = failures._replace(rebuilds=health.rebuilds, ready_since=ready_since, evicted=health.evicted)
    record = after(after(replica.record, Trigger.EMPTY), Trigger.RESUME)
    return record._replace(revision=revision, whole=False, in_place=None, health=failures)
