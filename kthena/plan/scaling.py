"""Proposes how to bring the groups, and each role's replicas in them, to the number that is wanted."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, groupby, islice

from kthena.plan.actions import MAX_CREATES, Effects
from kthena.plan.budgets import Proposal
from kthena.plan.context import PlanContext
from kthena.plan.units import Fleet, Group, Replica, U
from kthena.plugins.instance import HookError
from kthena.render.blueprint import Blueprint


def scale_groups(ctx: PlanContext, groups: Fleet[Group], current: str, effects: Effects) -> Proposal[Group]:
    """`current` is the revision that the groups which are behind are on."""
    # Parked groups come back on the first ordinals, in whatever order those fall free.
    ordinals, kept = _grow(groups, fills_gaps=bool(ctx.record.parked))
    # Groups join as fast as their pods can be made, so that a large bring-up is not planned over and over.
    room, created = MAX_CREATES - sum(group.unmade for group in groups.units) if ordinals else 0, []
    for ordinal in ordinals:
        if room <= 0:
            break
        revision = revision_for_new_group(ctx, groups, ordinal, current)
        created.append((ordinal, revision))
        room -= max(1, _size(ctx, revision))
    return Proposal(
        "the number of groups",
        keep=kept,
        create=created,
        remove=expendable_groups(ctx, groups, groups.regular, groups.budget.desired, effects),
        # While it may roll, that is the strategy's to say.
        retires_surge=not ctx.may_roll and sum(group.surge for group in groups.staying) > groups.budget.max_surge,
    )


def revision_for_new_group(ctx: PlanContext, groups: Fleet[Group], position: int, current: str) -> str:
    protected = position < groups.budget.partition or _partitions_roles(ctx)
    behind = [current] if protected or not ctx.may_roll else []
    parked = _parked_at(ctx, position) if protected else []
    return next((each for each in (*parked, *behind) if ctx.revisions.blueprint(each)), ctx.update)


def old_revision(ctx: PlanContext, group: Group) -> str:
    """The revision that it, or the part of it that is behind, is on."""
    if group.revision != ctx.update:
        return group.revision
    return next((replica.revision for replica in group.staying if not replica.current), group.revision)


def parked(ctx: PlanContext, before: Fleet[Group], after: Fleet[Group]) -> tuple[tuple[str, int], ...]:
    """For the record: the revisions of the protected groups, from when one is removed until all are back."""
    known = ctx.record.parked
    settings = [ctx.spec.rolling_update.partition, *(role.partition for role in ctx.spec.template.roles)]
    if all(each in (None, 0, "0%") for each in settings):
        return () if ctx.valid else known
    if known:
        are_back = len(after.units) == len(after.staying) and len(after.regular) >= sum(n for _, n in known)
        return () if are_back else known
    # A percentage of the new count may be 0, so the groups that are behind count as protected too.
    behind = [position for position, group in enumerate(before.regular) if not group.current]
    size = len(before.regular) if _partitions_roles(ctx) else len(before.protected)
    kept_back = before.regular[: max(size, 0 if after.regular else 1 + max(behind, default=-1))]
    if len(after.regular) >= len(kept_back):
        return ()
    return tuple((label, len(list(run))) for label, run in groupby(old_revision(ctx, each) for each in kept_back))


def _parked_at(ctx: PlanContext, position: int) -> list[str]:
    for revision, size in ctx.record.parked:
        if (position := position - size) < 0:
            return [revision]
    return []


def _partitions_roles(ctx: PlanContext) -> bool:
    return any(budget.partition for budget in ctx.rules.role_budgets.values())


def _size(ctx: PlanContext, revision: str) -> int:
    data = ctx.revisions.data(revision)
    roles = data.roles.values() if data else ()
    return sum(ctx.revisions.counts.get(role.name, 1) * (role.worker_replicas + 1) for role in roles)


def scale_role(ctx: PlanContext, group: Group, role: str, effects: Effects) -> Proposal[Replica] | None:
    replicas = group.roles[role]
    desired = replicas.budget.desired
    if len(replicas.units) == desired and not any(replica.surge for replica in replicas.units):
        return None
    ordinals, kept = _grow(replicas)
    revisions = ((ordinal, _revision_for_new_replica(ctx, group, role, ordinal)) for ordinal in ordinals)
    removable = replicas.regular if desired else replicas.staying
    return Proposal(
        "the role's number of replicas",
        keep=kept,
        create=[(ordinal, revision) for ordinal, revision in revisions if revision],
        remove=_expendable(replicas, removable, desired, partial(_replica_cost, ctx, group), effects),
    )


def _revision_for_new_replica(ctx: PlanContext, group: Group, role: str, ordinal: int) -> str | None:
    siblings = group.roles[role]
    if ctx.roles_follow_spec and ordinal >= siblings.budget.partition:
        return ctx.update
    # Like its siblings, so that templates never mix in a group; but under the newest label that means the same.
    behind = [each.revision for each in siblings.regular if not each.current]
    alike = [group.revision, *(each.revision for each in siblings.units[:1]), *[ctx.update] * ctx.roles_follow_spec]
    return next((each for each in behind[:1] or alike if ctx.revisions.can_render(each, role)), None)


def _grow(fleet: Fleet[U], *, fills_gaps: bool = False) -> tuple[list[int], list[U]]:
    """The ordinals to add, and the surge units in their way, which are kept instead. A leaving unit still counts."""
    short = fleet.budget.desired - sum(not unit.surge for unit in fleet.units)
    if short <= 0:
        return [], []
    units = {unit.ordinal: unit for unit in fleet.units}

    def usable(start: int) -> Iterator[int]:
        return (n for n in count(start) if n not in units or (units[n].surge and not units[n].leaving))

    chosen = list(islice(usable(0), short))
    if not fills_gaps and any(units[ordinal].outdated for ordinal in fleet.protected):
        # Protection goes by position, so filling a gap below the line would push an old unit over it.
        chosen = chosen[: max(0, fleet.budget.partition - len(fleet.protected))]
        chosen += islice(usable(max(*chosen, *fleet.protected, -1) + 1), short - len(chosen))
    return [n for n in chosen if n not in units], [units[n] for n in chosen if n in units]


def expendable_groups(
    ctx: PlanContext, groups: Fleet[Group], among: Sequence[Group], keep: int, effects: Effects
) -> list[Group]:
    return _expendable(groups, among, keep, partial(_group_cost, ctx), effects)


def _expendable(fleet: Fleet[U], units: Sequence[U], keep: int, cost: Callable[[U], int], effects: Effects) -> list[U]:
    """All but `keep` of the units: unprotected first, then those that serve least, then cheap, then the highest."""
    if len(units) <= keep or keep == 0:
        return list(units[keep:])

    def rank(unit: U) -> tuple[int, ...]:
        health = (unit.ready, not unit.draining, unit.can_serve, unit.available)
        return unit.ordinal in fleet.protected, *health, cost(unit), -unit.ordinal

    try:
        return sorted(units, key=rank)[: len(units) - keep]
    except HookError as error:
        effects.hook_failed(error)
        return []


def _blueprint(ctx: PlanContext, revision: str) -> Blueprint:
    """Scorers come from the live spec, and their context from the unit's own revision where that can be read."""
    blueprint = ctx.revisions.blueprint(revision) or ctx.revisions.blueprint(ctx.update)
    assert blueprint is not None
    return blueprint


def _group_cost(ctx: PlanContext, group: Group) -> int:
    about = _blueprint(ctx, group.revision).group_context(ctx.cache.cluster(), group.ordinal)
    return ctx.live.chain.deletion_cost([pod.body for pod in group.pods], about)


def _replica_cost(ctx: PlanContext, group: Group, replica: Replica) -> int:
    revision = replica.revision if ctx.revisions.can_render(replica.revision, replica.role) else ctx.update
    about = _blueprint(ctx, revision).role_context(ctx.cache.cluster(), group.ordinal, *replica.id)
    return ctx.live.chain.deletion_cost([pod.body for pod in replica.pods.values()], about)
