"""What is remembered about one ModelServing between plans.

All of it is a cache or a hint. Starting again from an empty memo costs time, and at worst repeats a hook or an
event; it breaks no budget and restarts no pod.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

from kthena.plan.pods import Trouble
from kthena.plugins.builder import ChainBuilder
from kthena.plugins.cluster import Cluster, Read, Reads, Source
from kthena.plugins.registry import Registry
from kthena.render.companions import Key

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a hook call or a dry run ended."""

    at: float
    value: Any = None
    error: str | None = None
    failures: int = 0


class Memo:
    def __init__(self, registry: Registry) -> None:
        self.builder = ChainBuilder(registry)
        self.results: dict[Hashable, tuple[object, Reads, Any]] = {}
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.dry_runs: dict[Hashable, Outcome] = {}
        # The digest and resourceVersion at which a companion last needed no write. It also stops a fight with a
        # server that rewrites what we send.
        self.in_sync: dict[Key, tuple[str, str]] = {}
        self.replica_states: dict[tuple[int, str, int], str] = {}
        self.warned: set[Trouble] | None = None


class Recall:
    """One plan's use of the memo's results. Those that it does not ask for are forgotten."""

    def __init__(self, memo: Memo, source: Source, namespace: str) -> None:
        self._memo, self._source, self._namespace = memo, source, namespace
        self._kept: dict[Hashable, tuple[object, Reads, Any]] = {}
        self.reads: Reads = {}

    def cluster(self) -> Cluster:
        return Cluster(self._source, self._namespace, self.reads)

    def cached(
        self, key: Hashable, inputs: object, compute: Callable[[Cluster], _T], keep: Callable[[_T], bool] | None = None
    ) -> _T:
        """The result of `compute`, reused while the inputs and whatever it read from the cluster stay the same."""
        found = self._kept.get(key) or self._memo.results.get(key)
        if found is None or found[0] != inputs or any(self._version(read) != seen for read, seen in found[1].items()):
            reads: Reads = {}
            found = (inputs, reads, compute(Cluster(self._source, self._namespace, reads)))
            self.reads.update(reads)
        result: _T = found[2]
        if keep is None or keep(result):
            self._kept[key] = found
        return result

    def forget(self, key: Hashable) -> None:
        self._kept.pop(key, None)
        self._memo.results.pop(key, None)

    def finish(self, *, keep_unused: bool) -> None:
        self._memo.results = self._memo.results | self._kept if keep_unused else self._kept

    def _version(self, read: Read) -> object:
        if read not in self.reads:
            self.reads[read] = self._source.version(read)
        return self.reads[read]
