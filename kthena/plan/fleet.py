"""The arithmetic of scaling and rolling. It is the same for the groups and for one role's replicas in a group."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import TypeVar

from kthena.api.budget import Budget
from kthena.plan.units import Unit
from kthena.state.record import Teardown

_U = TypeVar("_U", bound=Unit)


def regular(units: Sequence[_U]) -> list[_U]:
    return [unit for unit in units if not unit.surge and not unit.leaving]


def protect(units: Sequence[Unit], partition: int) -> None:
    """Protects the first units in ordinal order. One that is being rebuilt keeps its place, so the line never moves."""
    for unit in units:
        unit.protected = False
    for unit in sorted(regular(units), key=lambda unit: unit.ordinal)[:partition] if partition else ():
        unit.protected = True


def free_ordinals(units: Sequence[Unit], start: int = 0) -> Iterator[int]:
    taken = {unit.ordinal for unit in units}
    return (ordinal for ordinal in count(start) if ordinal not in taken)


def grow(units: Sequence[Unit], desired: int, partition: int) -> list[int]:
    """The ordinals to add. A unit that is leaving still counts, and a surge unit in the way is kept instead."""
    short = desired - sum(not unit.surge for unit in units)
    if short <= 0:
        return []
    by_ordinal = {unit.ordinal: unit for unit in units}

    def usable(start: int) -> Iterator[int]:
        return (n for n in count(start) if n not in by_ordinal or (by_ordinal[n].surge and not by_ordinal[n].leaving))

    chosen, protected = list(islice(usable(0), short)), [unit for unit in units if unit.protected]
    if any(unit.outdated for unit in protected):
        # Protection goes by position, so filling a gap below the line would push an old unit over it.
        chosen = chosen[: max(0, partition - len(protected))]
        line = max(*chosen, -1, *(unit.ordinal for unit in protected))
        chosen += islice(usable(line + 1), short - len(chosen))
    for ordinal in by_ordinal.keys() & chosen:
        by_ordinal[ordinal].surge = False
    return [ordinal for ordinal in chosen if ordinal not in by_ordinal]


def expendable(units: Sequence[_U], keep: int, cost: Callable[[_U], int]) -> list[_U]:
    """All but `keep` of the units: unprotected first, then unready, then cheap, then the highest."""
    if len(units) <= keep or keep == 0:
        return list(units[keep:])
    ranked = sorted(
        units,
        key=lambda unit: (unit.protected, not unit.draining, unit.ready, unit.available, cost(unit), -unit.ordinal),
    )
    return ranked[: len(units) - keep]


def _to_replace(units: Sequence[_U]) -> list[_U]:
    return [
        unit for unit in units if unit.outdated and not unit.protected and unit.teardown in (None, Teardown.REBUILD)
    ]


def retire_surge(units: Sequence[Unit], budget: Budget) -> None:
    """Removes the surge units that are no longer needed, as soon as the budget can spare them.

    It does not wait for the last replacement to be ready, which may need the very nodes that they hold.
    """
    surge = [unit for unit in units if unit.surge and not unit.leaving]
    excess = len(surge) - (budget.max_surge if surge and _to_replace(regular(units)) else 0)
    available = sum(unit.available for unit in units)
    for unit in sorted(surge, key=lambda unit: (unit.ready, -unit.ordinal))[: max(0, excess)]:
        if not unit.ready or available - unit.available >= budget.min_available:
            available -= unit.available
            unit.tear_down(Teardown.REMOVE)


def surge_ordinals(units: Sequence[Unit], budget: Budget) -> list[int]:
    wanted = min(budget.max_surge, len(_to_replace(regular(units)))) - sum(unit.surge for unit in units)
    room = budget.desired + budget.max_surge - len(units)
    return list(islice(free_ordinals(units, budget.desired), max(0, min(wanted, room))))


def next_to_update(units: Sequence[_U], budget: Budget) -> list[_U]:
    """The outdated units that may be replaced now."""
    staying = [unit for unit in units if not unit.leaving]
    candidates = _to_replace(staying)
    if not _to_replace(regular(staying)):
        # Only surge units are outdated, and they are about to go anyway.
        candidates = [unit for unit in candidates if not unit.ready]
    waiting_for = set(candidates)
    # Replacements that have yet to prove themselves. If the new template is bad, these stop the rollout.
    unproven = sum(not unit.available and not unit.protected and unit not in waiting_for for unit in staying)
    slots = len(staying) - budget.min_available - unproven
    available = sum(unit.available for unit in staying)
    awaiting_hooks = sum(unit.ready and not unit.available for unit in candidates)
    chosen = []
    for unit in sorted(candidates, key=lambda unit: (unit.ready, unit.available, not unit.broken, -unit.ordinal)):
        if unit.available:
            allowed = available - 1 >= budget.min_available
        elif unit.ready:
            # Its pods may be serving, so it is no free kill; but a hook that never succeeds must not block the fix.
            allowed = slots > 0 and available + awaiting_hooks - 1 >= budget.min_available
        else:
            # With nothing against the new template yet, what is broken anyway need not wait its turn.
            allowed = slots > 0 or (unit.broken and unproven == 0)
        if allowed:
            chosen.append(unit)
            slots -= 1
            available -= unit.available
            awaiting_hooks -= unit.ready and not unit.available
    return chosen
