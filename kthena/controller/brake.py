"""Slows down a write that keeps being repeated and achieves nothing.

A companion that differs on each call would be written as fast as the server answers. So would one that another
controller keeps undoing, and a pod that something deletes as soon as it is made.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from kthena.api.names import Label
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.objects import digest
from kthena.plan.actions import Write
from kthena.state.pods import PodView, Trouble

FREE_REPEATS = 10
MAX_DELAY_SECONDS = 60
_MAX_REPEATS = FREE_REPEATS + MAX_DELAY_SECONDS.bit_length()
# A series ends when its write could have been made for this long, and was not wanted.
_QUIET_SECONDS = 5
# A deleted pod takes its grace period to go, so its creates are further apart.
_NEW_POD_QUIET_SECONDS = 60


@dataclass(slots=True)
class _Series:
    """The repeats of one write."""

    cause: Hashable
    last: float
    new_pod: str | None
    """The name of the pod that it creates."""
    repeats: int = 0
    trouble: Trouble | None = None
    """Set while it is slowed down."""

    @property
    def next_try(self) -> float:
        excess = self.repeats - FREE_REPEATS
        return self.last + (min(MAX_DELAY_SECONDS, 1 << excess) if excess >= 0 else 0)

    @property
    def end(self) -> float:
        return self.next_try + (_NEW_POD_QUIET_SECONDS if self.new_pod else _QUIET_SECONDS)


class Brake:
    """Serves one ModelServing. A write is never held when its cause is another than the last time."""

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}
        self._made_in_pass: set[Hashable] = set()
        self._now = 0.0
        self._edit: Hashable = None
        self._progress: Hashable = None

    def begin(self, now: float, edit: Hashable, pods: Mapping[str, PodView], progress: Hashable) -> None:
        """Starts a pass. `edit` changes with the spec and the annotations, and `progress` with the pods and groups."""
        self._now, self._edit, self._progress, self._made_in_pass = now, edit, progress, set()
        self._series = {
            key: series
            for key, series in self._series.items()
            if now < series.end and not ((pod := pods.get(series.new_pod or "")) and pod.ready)
        }

    def holds(self, write: Write) -> bool:
        if write.verb == "delete":
            return False
        key, cause = self._identify(write)
        series = self._series.get(key)
        if series is None or series.trouble is None or key in self._made_in_pass:
            return False
        return series.cause == cause and self._now < series.next_try

    def note(self, write: Write) -> None:
        """Counts a write that has succeeded. One that is refused has the queue's back-off."""
        if write.verb == "delete":
            return
        key, cause = self._identify(write)
        if key in self._made_in_pass:
            return
        self._made_in_pass.add(key)
        if (series := self._series.get(key)) is None:
            creates_pod = write.kind == POD and write.verb == "create"
            self._series[key] = _Series(cause, self._now, write.name if creates_pod else None)
            return
        # A new cause takes back one repeat and not all, or each change to a pod would buy a loop ten more writes.
        series.repeats = min(_MAX_REPEATS, series.repeats + 1) if series.cause == cause else max(0, series.repeats - 1)
        series.cause, series.last = cause, self._now
        series.trouble = (series.trouble or _trouble(write)) if series.repeats >= FREE_REPEATS else None

    def troubles(self) -> list[Trouble]:
        return [series.trouble for series in self._series.values() if series.trouble]

    def wake_at(self) -> float | None:
        """When a write may be made again, or a trouble is over."""
        engaged = (series for series in self._series.values() if series.trouble)
        return min((each.next_try if each.next_try > self._now else each.end for each in engaged), default=None)

    def _identify(self, write: Write) -> tuple[Hashable, Hashable]:
        """What makes two writes the same, and their cause."""
        assert write.body is not None
        if write.kind == POD and write.verb == "create":
            return write.key, self._edit
        if write.kind == POD and write.verb == "update":
            # It carries the whole pod, in which others may change something each time.
            return write.uid, (self._edit, write.body["metadata"]["labels"][Label.REVISION])
        if write.kind == POD:
            # Only the same patch twice in a row is a repeat. A pod may join and leave traffic any number of times.
            return write.uid, (self._edit, digest(write.body["metadata"] | {"resourceVersion": None}))
        cause = self._edit, self._progress
        if write.verb == "create" and write.companion:
            # Not by name, as that may be what differs each time.
            labels = write.body["metadata"]["labels"]
            return (write.kind, write.companion.plugin, labels.get(Label.GROUP_NAME), labels.get(Label.ROLE_ID)), cause
        return write.key, cause


def _trouble(write: Write) -> Trouble:
    if write.kind == POD and write.verb == "create":
        why = "it keeps going away before it is ready; find what deletes it"
    elif write.companion:
        why = f"plugin {write.companion.plugin!r} returns something else on each call, or someone keeps undoing it"
    elif write.verb == "update" and write.kind == CONFIG_MAP:
        why = "a plugin's rollout state differs on each call, or someone keeps undoing it"
    else:
        why = "someone keeps undoing it"
    return Trouble("RepeatedWrites", f"slowed down after {FREE_REPEATS} repeats of `{write}`: {why}")
