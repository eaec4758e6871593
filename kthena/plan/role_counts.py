"""The roles that a plugin counts: their totals, and each group's share of them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from kthena.api.validation import MAX_GROUP_PODS
from kthena.plan.actions import Effects, Hold
from kthena.plan.cache import CacheSession
from kthena.plan.context import PlanContext
from kthena.plan.health import assess_group
from kthena.plan.units import Fleet, Group, Replica
from kthena.plugins.cluster import Cluster
from kthena.plugins.instance import HookError
from kthena.render.live_spec import LiveSpec
from kthena.state.objects import Holdings
from kthena.state.record import Record


def find_totals(
    live: LiveSpec, record: Record, holdings: Holdings, cache: CacheSession, effects: Effects
) -> dict[str, int]:
    """For a valid spec."""
    if not live.chain.implementing("role_replicas"):
        return {}
    # With the record lost, the spec's counts would delete what a plugin had added, until it can answer again.
    spec, last = live.serving.spec, record.totals if record.update else _running_totals(live, holdings)
    known = {role.name: last.get(role.name, role.replicas * max(1, spec.replicas)) for role in spec.template.roles}

    def ask(cluster: Cluster) -> tuple[dict[str, int], list[HookError]]:
        answers, errors = live.chain.role_replicas(known, live.context(cluster), partial(_bounded, live))
        # What runs is only a guess at the last answers, so it stands for no role outside the failing plugins' scopes.
        kept = {role: n for role, n in last.items() if record.update or any(x.scope.covers(role) for x in errors)}
        return _bounded(live, kept | answers) if errors else answers, list(errors.values())

    totals, errors = cache.value("totals", (live, last), ask, keep=lambda result: not result[1])
    effects.hook_failed(*errors)
    return totals


def _running_totals(live: LiveSpec, holdings: Holdings) -> dict[str, int]:
    """Of the roles that a plugin seems to have counted. The others must go on following the spec."""
    pods = (pod for members in holdings.groups.values() for pod in members.pods.values())
    replicas = {pod.place[:3] for pod in pods if pod.place and not pod.terminating}
    running, groups = Counter(role for _, role, _ in replicas), len({group for group, _, _ in replicas})
    counters = live.chain.implementing("role_replicas")
    return {
        role.name: running[role.name]
        for role in live.serving.spec.template.roles
        if running[role.name] not in (0, role.replicas * groups) and any(x.scope.covers(role.name) for x in counters)
    }


def _bounded(live: LiveSpec, totals: Mapping[str, int]) -> dict[str, int]:
    """Each total, raised to what the groups need, and cut to the largest that validation would pass in the spec."""
    spec, groups = live.serving.spec, max(1, live.serving.spec.replicas)
    minimums = (spec.template.gang_policy and spec.template.gang_policy.min_role_replicas) or {}
    bounded, largest = {}, dict[str, int]()
    for role in (each for each in spec.template.roles if each.name in totals and each.replicas):
        # A group with none of a role would not miss it, and would take requests that it cannot answer.
        total = max(totals[role.name], groups * max(1, minimums.get(role.name, 1)))
        above_spec = range(role.replicas + 1, min(MAX_GROUP_PODS, -(-total // groups)) + 1)
        allowed = bisect_left(above_spec, True, key=lambda count: not live.allows(largest | {role.name: count}))
        largest[role.name] = role.replicas + allowed
        bounded[role.name] = min(total, groups * largest[role.name])
    return bounded


def with_shares(ctx: PlanContext, groups: Fleet[Group]) -> Fleet[Group]:
    """Assesses again each group whose share of a total has changed."""
    if not (ctx.valid and (ctx.totals or ctx.record.totals)):
        return groups
    uneven = {role: _uneven_shares(ctx, groups.staying, role) for role in sorted(ctx.totals)}
    units = []
    for group in groups.units:
        shares = tuple((role, own[group.ordinal]) for role, own in uneven.items() if group.ordinal in own)
        observed = group.observed._replace(record=group.observed.record._replace(shares=shares))
        units.append(group if shares == group.observed.record.shares else assess_group(ctx, observed))
    return replace(groups, units=units)


def handovers(ctx: PlanContext, groups: Fleet[Group]) -> Iterator[Hold]:
    """Says where a group keeps more than its part, which lasts for as long as another's replicas find no node."""
    for role, total in ctx.totals.items():
        for group, kept, due in _above_their_part(ctx, groups.staying, role, total):
            what = f"group {ctx.group_name(group.ordinal)} keeps {kept} {role} replicas where {due} would do"
            why = "the other groups' are not available yet; if they lack room, lower the role's count"
            yield Hold("RolesScaled", "HandingOver", role, f"{what}: {why}")


def _above_their_part(
    ctx: PlanContext, groups: Sequence[Group], role: str, total: int
) -> Iterator[tuple[Group, int, int]]:
    """Each with its share and its part of the total. Beside a surge, any group may have one of the remainder."""
    even, remainder = divmod(total, max(1, ctx.spec.replicas))
    larger = len(groups) if remainder and len(groups) > ctx.spec.replicas else remainder
    for rank, group in enumerate(sorted(groups, key=lambda each: -_share(each, role))):
        if (share := _share(group, role)) > (due := even + (rank < larger)):
            yield group, share, due


def _share(group: Group, role: str) -> int:
    """0 for the even one."""
    return dict(group.observed.record.shares).get(role, 0)


def _uneven_shares(ctx: PlanContext, groups: Sequence[Group], role: str) -> dict[int, int]:
    """By ordinal, the shares that are above the even one."""
    even, remainder = divmod(ctx.totals[role], max(1, ctx.spec.replicas))

    def replicas(group: Group) -> Sequence[Replica]:
        return group.roles[role].regular if role in group.roles else ()

    def available(group: Group) -> int:
        return sum(each.available for each in replicas(group)) if group.can_serve else 0

    def placed(group: Group) -> int:
        return sum(not each.scaling_up for each in replicas(group))

    def claim(group: Group) -> tuple[int, ...]:
        """Who gets the remainder: first who had it, then who has the pods or their state, as neither can move."""
        had_more = _share(group, role) > even
        in_use = sum(not each.draining for each in replicas(group))
        health = min(len(replicas(group)), even + 1), in_use, available(group)
        has_state = len(ctx.holdings.retained_replicas(group.ordinal, role)) > even
        return had_more, *health, has_state, group.current, -group.ordinal

    ranked = sorted((group for group in groups if not group.surge), key=claim, reverse=True)
    shares = {group.ordinal: even + 1 for group in ranked[:remainder]}
    if remainder and len(groups) > ctx.spec.replicas and any(group.outdated for group in groups):
        # A group that is made ahead of its predecessor's end may take the place of one with the larger share.
        shares |= {group.ordinal: even + 1 for group in groups if group.current}
    # A group gives up its excess only as fast as the others' replicas come up. Available ones make up for any lack.
    lacking = awaited = unplaced = ctx.totals[role]
    for group in groups:
        share = shares.get(group.ordinal, even)
        lacking -= (up := min(available(group), share))
        awaited -= share if placed(group) > share else up
        unplaced -= min(placed(group), share)
    # In a hand-over the others are kept too, or a missed probe or a rollout would scale them away.
    if not (unplaced or any(_above_their_part(ctx, groups, role, ctx.record.totals.get(role, 0)))):
        awaited = 0
    for group in ranked:
        share = shares.get(group.ordinal, even)
        if (kept := max(min(lacking, available(group) - share), min(awaited, placed(group) - share))) > 0:
            shares[group.ordinal], lacking, awaited = share + kept, lacking - kept, awaited - kept
    return shares
