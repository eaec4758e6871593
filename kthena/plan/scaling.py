"""Proposes how to bring the groups, and each role's replicas in them, to the number that is wanted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count, islice

from kthena.plan.actions import Effects, Hold
from kthena.plan.budgets import Proposal
from kthena.plan.context import PlanContext
from kthena.plan.parking import GROUPS, parked_at, parked_replica
from kthena.plan.units import Fleet, Group, Replica, U
from kthena.plugins.instance import HookError
from kthena.render.blueprint import Blueprint


def scale_groups(ctx: PlanContext, groups: Fleet[Group], current: str, effects: Effects) -> Proposal[Group]:
    """`current` is the revision that the groups which are behind are on."""
    ordinals, kept = _grow(groups, groups_with_state(ctx, groups), is_parked=GROUPS in ctx.record.parked)
    wanted = ((each, revision_for_new_group(ctx, groups, groups.position_at(each), current)) for each in ordinals)
    return Proposal(
        "the number of groups",
        keep=kept,
        create=first_to_create(ctx, groups, wanted),
        remove=expendable_groups(ctx, groups, groups.regular, groups.budget.desired, effects),
        scaled=ctx.record.last_size > groups.budget.desired,
        # In a rollout the strategy removes surge groups. While that is paused or refused, it is done here.
        retires_surge=not ctx.may_roll and sum(group.surge for group in groups.staying) > groups.budget.max_surge,
    )


def first_to_create(ctx: PlanContext, groups: Fleet[Group], wanted: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """Groups join as fast as their pods can be made, so that a large bring-up is not planned over and over."""
    created, unmade = [], None
    # Once a group has begun, its other pods may be waiting for those that run.
    may_wait = bool(ctx.chain.implementing("hold_pod"))
    for ordinal, revision in wanted:
        # Counted only now, since most plans want no group.
        if unmade is None:
            unmade = sum(group.unmade for group in groups.units if not (may_wait and any(group.pods)))
        if unmade >= ctx.max_creates:
            break
        created.append((ordinal, revision))
        unmade += max(1, _size(ctx, revision))
    return created


def revision_for_new_group(ctx: PlanContext, groups: Fleet[Group], position: int, current: str) -> str:
    is_kept_back = position < groups.budget.partition or _partitions_roles(ctx) or not ctx.may_roll
    behind = [*parked_at(ctx, GROUPS, position), current] if is_kept_back else []
    return next((each for each in behind if ctx.revisions.blueprint(each)), ctx.update)


def _partitions_roles(ctx: PlanContext) -> bool:
    return any(budget.partition for budget in ctx.rules.role_budgets.values())


def _size(ctx: PlanContext, revision: str) -> int:
    data = ctx.revisions.data(revision)
    roles = data.roles.values() if data else ()
    counts = ctx.revisions.counts | {role.name: ctx.even_share(role) for role in ctx.spec.template.roles}
    return sum(counts.get(role.name, 1) * (role.worker_replicas + 1) for role in roles)


def scale_role(ctx: PlanContext, group: Group, role: str, effects: Effects) -> Proposal[Replica] | None:
    replicas = group.roles[role]
    desired = replicas.budget.desired
    if len(replicas.units) == desired and not any(replica.surge for replica in replicas.units):
        return None
    is_parked = role in ctx.record.parked and ctx.rules.mixes_revisions
    ordinals, kept = _grow(replicas, _replicas_with_state(ctx, group, role), is_parked=is_parked)
    revisions = ((ordinal, _revision_for_new_replica(ctx, group, role, ordinal)) for ordinal in ordinals)
    removable, in_spec = replicas.regular if desired else replicas.staying, ctx.spec.role(role) is not None
    pinned = _pinned(ctx, group, removable, desired, effects) if in_spec and len(removable) > desired else []
    free = [each for each in removable if each not in pinned]
    return Proposal(
        "the role's number of replicas",
        keep=kept,
        create=[(ordinal, revision) for ordinal, revision in revisions if revision],
        remove=_expendable(replicas, free, max(0, desired - len(pinned)), partial(_replica_cost, ctx, group), effects),
        scaled=in_spec,
    )


def _pinned(ctx: PlanContext, group: Group, replicas: list[Replica], desired: int, effects: Effects) -> list[Replica]:
    """Those that `pin_replica` keeps from a scale-down."""
    pins = {}
    try:
        for replica in (each for each in replicas if ctx.revisions.can_render(each.revision, each.role)):
            blueprint = _blueprint(ctx, replica.revision)
            about = blueprint.role_context(ctx.cache.cluster(), group.ordinal, *replica.id)
            pins[replica] = blueprint.chain.pin_replica(about)
    except HookError as error:
        effects.hook_failed(error)
        return replicas
    pinned = [replica for replica, why in pins.items() if why]
    if len(pinned) > desired:
        role, name = pinned[0].role, ctx.group_name(group.ordinal)
        message = f"group {name} keeps {len(pinned)} {role} replicas where {desired} would do: {pins[pinned[-1]]}"
        effects.holds.append(Hold("RolesScaled", "ScaleDownHeld", role, message, is_lasting=True))
    return pinned


def _revision_for_new_replica(ctx: PlanContext, group: Group, role: str, ordinal: int) -> str | None:
    siblings = group.roles[role]
    position = siblings.position_at(ordinal)
    if ctx.roles_follow_spec and position >= siblings.budget.partition:
        return ctx.update
    for revision in parked_replica(ctx, group.ordinal, role, position) if ctx.rules.mixes_revisions else ():
        if ctx.revisions.can_render(revision, role):
            return revision
    # The outdated siblings' revision if there are any, so that a group does not mix templates; otherwise the group's.
    behind = [each.revision for each in siblings.regular if not each.current]
    alike = [group.revision, *(each.revision for each in siblings.units[:1]), *[ctx.update] * ctx.roles_follow_spec]
    return next((each for each in behind[:1] or alike if ctx.revisions.can_render(each, role)), None)


def groups_with_state(ctx: PlanContext, groups: Fleet[Group]) -> Iterator[int]:
    """The free ordinals that retained companions wait at. None under a partition, which goes by the lowest ordinals."""
    if not (groups.budget.partition or _partitions_roles(ctx)):
        free = ctx.holdings.groups.keys() - {group.ordinal for group in groups.with_abandoned}
        yield from sorted(ordinal for ordinal in free if any(ctx.holdings.retained(ordinal)))


def _replicas_with_state(ctx: PlanContext, group: Group, role: str) -> Iterator[int]:
    if not group.roles[role].budget.partition:
        found = ctx.holdings.retained_replicas(group.ordinal, role)
        yield from sorted(found - {replica.ordinal for replica in group.roles[role].with_abandoned})


def _grow(fleet: Fleet[U], with_state: Iterable[int], *, is_parked: bool) -> tuple[list[int], list[U]]:
    """The ordinals to add, and the surge units in their way, which are kept instead. A leaving unit still counts."""
    short = fleet.budget.desired - sum(not unit.surge for unit in fleet.units)
    if short <= 0:
        return [], []
    units = {unit.ordinal: unit for unit in fleet.with_abandoned}

    def usable(start: int) -> Iterator[int]:
        return (n for n in count(start) if n not in units or (units[n].surge and not units[n].leaving))

    chosen = list(islice(usable(0), short))
    if first := list(islice(with_state, short - sum(n in units for n in chosen))):
        # After a scale-down that left a gap, the lowest ordinal would start on empty claims beside full ones.
        chosen = sorted([*dict.fromkeys([*(n for n in chosen if n in units), *first, *chosen])][:short])
    # Parked units come back on the first ordinals, in whatever order those fall free.
    if not is_parked and any(units[ordinal].outdated for ordinal in fleet.protected):
        # The partition protects the lowest ordinals, so a new lower one would take protection from an old unit.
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
