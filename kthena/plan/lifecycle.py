"""A unit's end, as a state machine. It is the same for a group and for a role replica.

The phase is not stored as such: it follows from the `teardown` and `draining` of the unit's record.
"""

from enum import Enum, auto
from typing import TypeVar

from kthena.state.record import GroupRecord, ReplicaRecord, Teardown

R = TypeVar("R", GroupRecord, ReplicaRecord)


class Phase(Enum):
    SERVING = auto()
    """Or starting: it is meant to be up."""
    DRAINING = auto()
    """Its pods run, and are kept out of traffic."""
    STOPPING = auto()
    """Its pods and companions are being deleted, or its pods are being updated to another revision."""
    GONE = auto()
    """Nothing is left. Its teardown says whether a unit takes its place, and on which revision."""


class Trigger(Enum):
    DRAIN = auto()
    STOP = auto()
    RESUME = auto()
    UNTOUCHED = auto()
    """A new plan finds all its pods still running. The controller may have stopped right after recording the
    decision, and what the budget allowed then it may not allow now."""
    UNTOUCHED_AFTER_DRAIN = auto()
    UPDATED = auto()
    """All its pods have the other revision's images."""
    EMPTY = auto()
    """Its last pod and companion are gone."""


# A pair that is not listed changes nothing.
TRANSITIONS = {
    (Phase.SERVING, Trigger.DRAIN): Phase.DRAINING,
    (Phase.SERVING, Trigger.STOP): Phase.STOPPING,
    (Phase.DRAINING, Trigger.DRAIN): Phase.DRAINING,
    (Phase.DRAINING, Trigger.RESUME): Phase.SERVING,
    (Phase.DRAINING, Trigger.STOP): Phase.STOPPING,
    # With a new reason, as when a unit that is being rebuilt is scaled away.
    (Phase.STOPPING, Trigger.STOP): Phase.STOPPING,
    (Phase.STOPPING, Trigger.UNTOUCHED): Phase.SERVING,
    (Phase.STOPPING, Trigger.UNTOUCHED_AFTER_DRAIN): Phase.DRAINING,
    (Phase.STOPPING, Trigger.UPDATED): Phase.SERVING,
    (Phase.STOPPING, Trigger.EMPTY): Phase.GONE,
}


def next_phase(record: GroupRecord | ReplicaRecord, trigger: Trigger) -> Phase | None:
    now = Phase.STOPPING if record.teardown else Phase.DRAINING if record.draining else Phase.SERVING
    return TRANSITIONS.get((now, trigger))


def after(record: R, trigger: Trigger, *, why: Teardown | None = None, scaled: bool = False) -> R:
    """The record in its next phase. That of a unit which is gone is ready for its successor."""
    phase = next_phase(record, trigger)
    if phase is None:
        return record
    return record._replace(
        teardown=why if phase is Phase.STOPPING else None,
        scaled=scaled,
        draining=phase is Phase.DRAINING,
        # A stop keeps the drain's clock, in case it is withdrawn.
        drained_at=record.drained_at if phase in (Phase.DRAINING, Phase.STOPPING) else None,
        held_since=record.held_since if phase is Phase.DRAINING else None,
    )
