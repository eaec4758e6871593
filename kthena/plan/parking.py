"""Remembers the revisions of units while none of them exists: during a stop, or with their count at zero.

A partition or a pause keeps units on old revisions, and with no unit left there would be nothing to tell which.
"""

from collections.abc import Iterable
from itertools import groupby

from kthena.plan.context import PlanContext
from kthena.plan.units import Fleet, Group, U
from kthena.state.record import Parked

GROUPS = ""
"""The key in `Parked` that is no role's."""


def parked_after(ctx: PlanContext, before: Fleet[Group], after: Fleet[Group]) -> Parked:
    """For the record: what is still parked after this plan's decisions, and what they park."""
    known = ctx.record.parked
    if before.regular and not after.regular:
        roles = {role: fleet.regular for role, fleet in before.regular[0].roles.items() if fleet.regular}
        of_roles = {role: _runs(each.revision for each in replicas) for role, replicas in roles.items()}
        return known | of_roles | {GROUPS: _runs(old_revision(ctx, group) for group in before.regular)}
    if GROUPS in known and not _is_back(after, known[GROUPS]):
        return known
    if not ctx.rules.mixes_revisions:
        return {} if ctx.valid else {role: runs for role, runs in known.items() if role != GROUPS}
    parked = {}
    for role in ctx.spec.template.roles:
        had = before.regular[0].roles.get(role.name) if before.regular else None
        fleets = (group.roles[role.name] for group in after.regular if role.name in group.roles)
        if ctx.valid and not role.replicas and had and had.regular:
            parked[role.name] = _runs(each.revision for each in had.regular)
        elif role.name in known and not all(_is_back(fleet, known[role.name]) for fleet in fleets):
            parked[role.name] = known[role.name]
    return parked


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
