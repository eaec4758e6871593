"""Turns what scaling or a strategy proposes into decisions. Only here are budgets and the partition applied.

It is the same for the groups and for one role's replicas in a group. A draining unit is decided on again in each plan,
as if it still served, and ahead of those that do. So it counts against the budget, and is taken back if another fails.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Generic

from kthena.api.budget import Budget
from kthena.plan.actions import Action, Decision
from kthena.plan.units import Fleet, U, Unit
from kthena.state.record import Teardown


@dataclass(frozen=True)
class Proposal(Generic[U]):
    reason: str
    keep: Sequence[U] = ()
    """Surge units to keep as ordinary ones."""
    create: Sequence[tuple[int, str]] = ()
    """Ordinals, each with its revision."""
    remove: Sequence[U] = ()
    """Removed whatever `maxUnavailable` says, so the proposer must leave enough units."""
    scaled: bool = False
    """Those go because a count was lowered."""
    successors: Mapping[int, str] = field(default_factory=dict)
    """By ordinal, the revision that is to take the place of one of those."""
    replace: Sequence[U] = ()
    """Outdated units. As many go as `maxUnavailable` allows, and none that is protected."""
    restart: Sequence[U] = ()
    """The same, but they come back on their own revision, and one may always be down."""
    surge_on: str | None = None
    """The revision for extra units, up to `maxSurge`, while there is something to replace."""
    retires_surge: bool = False
    """Surge units go once they are not needed, or `maxSurge` has no room for them."""


def admit(fleet: Fleet[U], proposal: Proposal[U]) -> list[Decision]:
    def decision(action: Action, ordinal: int, reason: str, revision: str = "", surge: bool = False) -> Decision:
        group, replica = (fleet.role_in[0], (fleet.role_in[1], ordinal)) if fleet.role_in else (ordinal, None)
        return Decision(action, group, replica, reason, revision, surge)

    def stops(action: Action, units: Sequence[U], reason: str) -> list[Decision]:
        return [decision(action, unit.ordinal, reason) for unit in units]

    budget, reason = fleet.budget, proposal.reason
    staying = _without(fleet.staying, proposal.remove)
    retired = _surge_to_retire(fleet, staying, proposal.keep) if proposal.retires_surge else []
    staying = _without(staying, retired)
    outdated = _unprotected(fleet, proposal.replace)
    surge = surge_ordinals(fleet, budget, outdated) if proposal.surge_on and outdated else []
    replaced = next_to_replace(staying, _without(outdated, retired), budget, fleet.protected, len(surge))
    at_least_one = replace(budget, max_unavailable=max(1, budget.max_unavailable)) if proposal.restart else budget
    restarted = next_to_replace(staying, _unprotected(fleet, proposal.restart), at_least_one, fleet.protected, 0)
    return [
        *(decision(Action.KEEP, unit.ordinal, "it is needed after all") for unit in proposal.keep),
        *(decision(Action.CREATE, ordinal, reason, revision) for ordinal, revision in proposal.create),
        *(decision(Action.CREATE, ordinal, "a surge", proposal.surge_on or "", True) for ordinal in surge),
        *(
            decision(Action.REMOVE, each.ordinal, reason, proposal.successors.get(each.ordinal, ""))._replace(
                scaled=proposal.scaled
            )
            for each in proposal.remove
        ),
        *stops(Action.REMOVE, retired, "the surge is over"),
        *stops(Action.REPLACE, replaced, reason),
        *stops(Action.REBUILD, restarted, "a restart was asked for"),
    ]


def _unprotected(fleet: Fleet[U], units: Sequence[U]) -> list[U]:
    """Without those that are stopping, except for a rebuild: that one may as well come back updated."""
    return [unit for unit in units if unit.ordinal not in fleet.protected and unit.teardown in (None, Teardown.REBUILD)]


def _without(units: Sequence[U], others: Sequence[U]) -> Sequence[U]:
    left_out = set(others)
    return [unit for unit in units if unit not in left_out] if left_out else units


def _surge_to_retire(fleet: Fleet[U], staying: Sequence[U], kept: Sequence[U]) -> list[U]:
    """Surge units go before the last replacement is ready, because it may need their nodes."""
    surge = _without([unit for unit in staying if unit.surge], kept)
    if not surge:
        return []
    is_rolling = _unprotected(fleet, [unit for unit in staying if unit.outdated and not unit.surge])
    excess = len(surge) - (fleet.budget.max_surge if is_rolling else 0)
    spare, retired = _Spare(staying, fleet.budget), []
    for unit in sorted(surge, key=lambda u: (u.ready, not u.draining, u.available, -u.ordinal))[: max(0, excess)]:
        if not unit.ready or spare.covers(unit):
            spare.spend(unit)
            retired.append(unit)
    return retired


def surge_ordinals(fleet: Fleet[U], budget: Budget, outdated: Sequence[U]) -> list[int]:
    wanted = min(budget.max_surge, sum(not unit.surge for unit in outdated)) - sum(unit.surge for unit in fleet.units)
    room = budget.desired + budget.max_surge - len(fleet.units)
    return list(islice(fleet.free_ordinals(budget.desired), max(0, min(wanted, room))))


def next_to_replace(
    staying: Sequence[U], candidates: Sequence[U], budget: Budget, protected: Collection[int], starting: int
) -> list[U]:
    """The candidates that may go now. `starting` units are about to join those that stay."""
    if all(unit.surge for unit in candidates):
        # Only surge units are outdated. They will be retired, so only the unready ones are replaced.
        candidates = [unit for unit in candidates if not unit.ready]
    if not candidates:
        return []
    waiting = set(candidates)
    # Replacements that have yet to prove themselves. If the new template is bad, these stop the rollout.
    unproven = starting + sum(not (unit.available or unit.ordinal in protected or unit in waiting) for unit in staying)
    slots = len(staying) + starting - budget.min_available - unproven
    awaiting_hooks = sum(unit.ready and not unit.can_serve for unit in candidates)
    spare, chosen = _Spare(staying, budget), []
    for unit in sorted(candidates, key=_cheapest_first):
        if unit.can_serve:
            allowed = spare.covers(unit) and (unit.available or slots > 0)
        elif unit.ready:
            # Its pods may be getting requests, so it is not free; but a hook that never passes must not block the fix.
            allowed = slots > 0 and (spare.available if unit.complete else spare.serving) + awaiting_hooks >= 1
        else:
            # Failed units may all be replaced at once, unless an earlier replacement is still unavailable.
            allowed = slots > 0 or (unit.failed and unproven == 0)
        if allowed:
            chosen.append(unit)
            spare.spend(unit)
            slots -= 1
            awaiting_hooks -= unit.ready and not unit.can_serve
    return chosen


def _cheapest_first(unit: Unit) -> tuple[int, ...]:
    health = (unit.can_serve, unit.available, not unit.failed)
    return unit.ready, not unit.draining, not unit.has_drain, *health, -unit.ordinal


class _Spare:
    """How many units there are above the budget's floor, both of those that are available and of those that serve."""

    def __init__(self, units: Sequence[Unit], budget: Budget) -> None:
        up = [unit for unit in units if unit.can_serve]
        self.serving = len(up) - budget.min_available
        self.available = sum(unit.available for unit in up) - budget.min_available

    def covers(self, unit: Unit) -> bool:
        return self.available >= 1 if unit.available else self.serving >= unit.can_serve

    def spend(self, unit: Unit) -> None:
        self.serving -= unit.can_serve
        self.available -= unit.available
