"""What is remembered about one ModelServing between plans.

All of it is a cache or a hint. Starting again from an empty memo costs time, and at worst repeats a hook or an
event; it breaks no budget and restarts no pod.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from kthena.plan.units import Group
from kthena.plugins.builder import ChainBuilder
from kthena.plugins.cluster import Cluster, Read, Reads, Source
from kthena.plugins.registry import Registry
from kthena.render.companions import Key
from kthena.render.live import LiveSpec
from kthena.state.pods import Trouble
from kthena.state.record import Record

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a hook call or a dry run ended."""

    at: float
    value: Any = None
    error: str | None = None
    failures: int = 0


class Result(NamedTuple):
    """A value, and all that it was computed from."""

    inputs: object
    reads: Reads
    value: Any


@dataclass(slots=True)
class GroupMemo:
    rendered: Result | None = None
    replica_states: dict[tuple[str, int], str] = field(default_factory=dict)
    """What the last event said of each."""
    resting: Group | None = None


class Memo:
    def __init__(self, registry: Registry) -> None:
        self.builder = ChainBuilder(registry)
        self.results: dict[Hashable, Result] = {}
        self.groups: defaultdict[int, GroupMemo] = defaultdict(GroupMemo)
        # What every resting group was judged under.
        self.terms: object = None
        self.resting_reads: Reads = {}
        # Groups take turns to be rendered again, or one read that keeps changing would let only the first ones be.
        self.recheck_from = 0
        # The last reading of the spec. All else is cached by its identity, so an equal one must not replace it.
        self.live: tuple[object, LiveSpec] | None = None
        # The record as last written, which saves decoding it when it comes back.
        self.record: tuple[str, Record] | None = None
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.dry_runs: dict[Hashable, Outcome] = {}
        # The digest and resourceVersion at which a companion last needed no write. It also stops a fight with a
        # server that rewrites what we send.
        self.in_sync: dict[Key, tuple[str, str]] = {}
        self.warned: set[Trouble] | None = None


class Recall:
    """One plan's use of the memo's results. Those that it does not ask for are forgotten."""

    def __init__(self, memo: Memo, source: Source, namespace: str) -> None:
        self._memo, self._source, self._namespace = memo, source, namespace
        self._kept: dict[Hashable, Result] = {}
        self.reads: Reads = {}

    def cluster(self) -> Cluster:
        return Cluster(self._source, self._namespace, self.reads)

    def cached(
        self, key: Hashable, inputs: object, compute: Callable[[Cluster], _T], keep: Callable[[_T], bool] | None = None
    ) -> _T:
        """The result of `compute`, reused while it is fresh."""
        found = self._kept.get(key) or self._memo.results.get(key)
        if found is None or not self.is_fresh(found, inputs):
            found = self.computed(inputs, compute)
        value: _T = found.value
        if keep is None or keep(value):
            self._kept[key] = found
        return value

    def is_fresh(self, result: Result, inputs: object) -> bool:
        return result.inputs == inputs and self.still_holds(result.reads)

    def computed(self, inputs: object, compute: Callable[[Cluster], object]) -> Result:
        reads: Reads = {}
        result = Result(inputs, reads, compute(Cluster(self._source, self._namespace, reads)))
        self.reads.update(reads)
        return result

    def still_holds(self, reads: Reads) -> bool:
        return all(self._version(read) == seen for read, seen in reads.items())

    def finish(self, *, keep_unused: bool) -> None:
        self._memo.results = self._memo.results | self._kept if keep_unused else self._kept

    def _version(self, read: Read) -> object:
        if read not in self.reads:
            self.reads[read] = self._source.version(read)
        return self.reads[read]
