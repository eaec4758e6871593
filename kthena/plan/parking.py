"""Remembers the revisions of units while none of them exists: during a stop, or with their count at zero.

A partition or a pause keeps units on old revisions, and with no unit left there would be nothing to tell which.
"""

from collections.abc import Iterable, Mapping
from itertools import groupby

from kthena.plan.context import PlanContext
from kthena.plan.units import Fleet, Group, U
from kthena.state.record import Parked

GROUPS = ""
"""The key in `Parked` that is no role's."""
# The record is one ConfigMap.
_MAX_EXCEPTIONS = 1000


def parked_after(ctx: PlanContext, before: Fleet[Group], after: Fleet[Group]) -> Parked:
    """For the record: what is still parked after this plan's decisions, and what they park.

    Only the first plan that removes the units parks them: they may finish draining one by one.
    """
    known = ctx.record.parked
    if before.regular and not after.regular and GROUPS not in known:
        parked = {GROUPS: _runs(old_revision(ctx, group) for group in before.by_position)}
        for name in before.regular[0].roles:
            # They come back on the first ordinals, whichever they had.
            parked |= _of_role(name, dict(enumerate(before.by_position)))
        return known | parked
    if GROUPS in known and not _is_back(after, known[GROUPS]):
        return known
    if not ctx.rules.mixes_revisions:
        return {} if ctx.valid else {key: runs for key, runs in known.items() if key != GROUPS}
    parked = {}
    for role in ctx.spec.template.roles:
        fleets = (group.roles[role.name] for group in after.regular if role.name in group.roles)
        if role.name not in known and ctx.valid and not role.replicas:
            parked |= _of_role(role.name, {group.ordinal: group for group in before.regular})
        elif role.name in known and not all(_is_back(fleet, known[role.name]) for fleet in fleets):
            parked |= {key: runs for key, runs in known.items() if key.partition("/")[0] == role.name}
    return parked


def _of_role(role: str, groups: Mapping[int, Group]) -> Parked:
    """The first group's replicas stand for all, except in the groups whose protected replicas differ from them."""
    fleets = {number: fleet for number, group in groups.items() if (fleet := group.roles.get(role)) and fleet.regular}
    revisions = {number: [each.revision for each in fleet.by_position] for number, fleet in fleets.items()}
    runs = {number: _runs(own) for number, own in revisions.items()}
    protected = {number: own[: fleets[number].budget.partition] for number, own in revisions.items()}
    for first in runs:
        exceptions = [number for number in runs if protected[number] != protected[first]]
        return {role: runs[first]} | {f"{role}/{number}": runs[number] for number in exceptions[:_MAX_EXCEPTIONS]}
    return {}


def parked_replica(ctx: PlanContext, group: int, role: str, position: int) -> list[str]:
    return parked_at(ctx, f"{role}/{group}", position) or parked_at(ctx, role, position)


def parked_at(ctx: PlanContext, key: str, position: int) -> list[str]:
    """The revision of the unit that had this position, or of the last one if there were fewer. Empty if none."""
    found = []
    for revision, size in ctx.record.parked.get(key, ()):
        found = [revision]
        if (position := position - size) < 0:
            break
    return found


def old_revision(ctx: PlanContext, group: Group) -> str:
    """The revision that it, or the part of it that is behind, is on."""
    if group.revision != ctx.update:
        return group.revision
    return next((replica.revision for replica in group.staying if not replica.current), group.revision)


def _runs(revisions: Iterable[str]) -> tuple[tuple[str, int], ...]:
    return tuple((revision, len(list(run))) for revision, run in groupby(revisions))


def _is_back(fleet: Fleet[U], runs: Iterable[tuple[str, int]]) -> bool:
    wanted = min(fleet.budget.desired, sum(size for _, size in runs))
    return len(fleet.regular) >= wanted > 0 and len(fleet.units) == len(fleet.staying)
