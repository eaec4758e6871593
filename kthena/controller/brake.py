"""Slows down a write that keeps being repeated and achieves nothing.

A companion that differs on each call would be written as fast as the server answers. So would one that another
controller keeps undoing, and a pod that something deletes as soon as it is made.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from kthena.api.names import Label
from kthena.k8s.kinds import POD
from kthena.k8s.objects import digest
from kthena.plan.actions import Write
from kthena.state.pods import PodView, Trouble

FREE_REPEATS = 10
MAX_DELAY_SECONDS = 60
# A write that is wanted no sooner than this, after it could have been made, is no repeat. A pod takes longer to go.
_QUIET_SECONDS, _POD_QUIET_SECONDS = 5, 60


@dataclass(slots=True)
class _Series:
    cause: Hashable
    last: float
    quiet: float
    repeats: int = 0
    trouble: Trouble | None = None

    @property
    def next_try(self) -> float:
        excess = self.repeats - FREE_REPEATS
        return self.last + (min(MAX_DELAY_SECONDS, 1 << excess) if excess >= 0 else 0)

    @property
    def end(self) -> float:
        return self.next_try + self.quiet


class Brake:
    """Serves one ModelServing. A write that has a new cause, such as an edit or a change to a pod, is never held."""

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}
        self._seen: set[Hashable] = set()
        self._now = 0.0
        self._edit: Hashable = None
        self._pods_stamp: Hashable = None

    def begin(self, now: float, edit: Hashable, pods: Mapping[str, PodView], pods_stamp: Hashable) -> None:
        """Starts a pass. `edit` changes with the spec and the annotations, and `pods_stamp` with the pods."""
        self._now, self._edit, self._pods_stamp, self._seen = now, edit, pods_stamp, set()
        # A pod's creates go by its name, and have achieved something once it is ready.
        self._series = {
            key: series
            for key, series in self._series.items()
            if now < series.end and not (isinstance(key, str) and key in pods and pods[key].ready)
        }

    def holds(self, write: Write) -> bool:
        if write.verb == "delete":
            return False
        key, cause = self._identify(write)
        series = self._series.get(key)
        if series is None or series.trouble is None or key in self._seen:
            return False
        return series.cause == cause and self._now < series.next_try

    def note(self, write: Write) -> None:
        """Of a write that was made. Refused ones have the queue's back-off."""
        if write.verb == "delete":
            return
        key, cause = self._identify(write)
        if key in self._seen:
            return
        self._seen.add(key)
        if (series := self._series.get(key)) is None:
            self._series[key] = _Series(
                cause, self._now, _POD_QUIET_SECONDS if isinstance(key, str) else _QUIET_SECONDS
            )
            return
        series.repeats = (
            min(FREE_REPEATS + 6, series.repeats + 1) if series.cause == cause else max(0, series.repeats - 1)
        )
        series.cause, series.last = cause, self._now
        series.trouble = (series.trouble or _trouble(write)) if series.repeats >= FREE_REPEATS else None

    def troubles(self) -> list[Trouble]:
        return [series.trouble for series in self._series.values() if series.trouble]

    def wake_at(self) -> float | None:
        """When a write may be made again, or a trouble is over."""
        engaged = (series for series in self._series.values() if series.trouble)
        return min((each.next_try if each.next_try > self._now else each.end for each in engaged), default=None)

    def _identify(self, write: Write) -> tuple[Hashable, Hashable]:
        """What makes two writes the same, and what would give a reason for the second."""
        if write.kind == POD:
            return (write.name, self._edit) if write.verb == "create" else ((write.uid, digest(write.body)), self._edit)
        cause = self._edit, self._pods_stamp
        if write.verb == "create" and write.companion and write.body:
            # Not by name, as that may be what differs each time.
            labels = write.body["metadata"]["labels"]
            return (write.kind, write.companion.plugin, labels.get(Label.GROUP_NAME), labels.get(Label.ROLE_ID)), cause
        return write.key, cause


def _trouble(write: Write) -> Trouble:
    if write.kind == POD and write.verb == "create":
        why = "it keeps going away before it is ready; find what deletes it"
    elif write.companion:
        why = f"plugin {write.companion.plugin!r} returns something else on each call, or someone keeps undoing it"
    elif write.kind == POD or write.verb != "update":
        why = "someone keeps undoing it"
    else:
        why = "a plugin's rollout state differs on each call, or someone keeps undoing it"
    return Trouble("RepeatedWrites", f"slowed down after {FREE_REPEATS} repeats of `{write}`: {why}")
