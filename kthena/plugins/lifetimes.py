"""Companions that outlive their unit. The lifetime is on the object, so it holds once the plugin has left the chain."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from kthena.api.names import RETAINED_UNTIL
from kthena.k8s.objects import Object

End: TypeAlias = Literal["Dropped", "Scaled", "Deleted"]


def retain(obj: Object, *, until: Iterable[End] = ()) -> Object:
    """Marks a companion that holds state, and returns it. Its `spec` is set only when it is made.

    It outlives rebuilds, rollouts and stops, and is deleted only on one of the ends in `until`:

    - `Dropped`: its unit is up, and no hook returns it any more.
    - `Scaled`: a lowered count has removed its unit.
    - `Deleted`: the ModelServing is deleted. Without this it has no owner, and one of the same name takes it back.

    Without `Dropped`, one that a group or role replica no longer asks for is kept for good.
    """
    ends = sorted(set(until))
    if not set(ends) <= set(get_args(End)):
        raise ValueError(f"until takes a list of {', '.join(get_args(End))}, not {until!r}")
    obj["metadata"]["annotations"] = (obj["metadata"].get("annotations") or {}) | {RETAINED_UNTIL: ",".join(ends)}
    return obj


def retained_until(obj: Object) -> frozenset[str] | None:
    """`None` for an ordinary companion, which goes with its unit."""
    ends: str | None = (obj["metadata"].get("annotations") or {}).get(RETAINED_UNTIL)
    return None if ends is None else frozenset(ends.split(","))
