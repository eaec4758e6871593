"""What the planner keeps between plans of one ModelServing, so that an event costs little however many groups it has.

Only the planner touches it. With an empty cache a plan decides the same, which the fault simulation checks at every
step; at most it leaves some groups' companions to be checked by the next plans.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.cluster import Cluster, Read, Reads, Source
from kthena.plugins.registry import Registry
from kthena.render.companions import Key

_T = TypeVar("_T")
_I = TypeVar("_I")


class Entry(NamedTuple):
    """A value, and all that it was computed from."""

    inputs: object
    reads: Reads
    value: Any


class Cache:
    def __init__(self, registry: Registry) -> None:
        self.builder = ChainBuilder(registry)
        self.hits = 0
        """How often a group's work was skipped."""
        self.clear()

    def clear(self) -> None:
        """Frees its memory. Not while a plan is using it."""
        self._with_state = self.builder.with_state()
        self._values: dict[Hashable, Entry] = {}
        self._steps: dict[str, tuple[object, dict[int, tuple[Any, Any]]]] = {}
        self._rendered: dict[int, Entry] = {}
        self._rendered_reads: Reads = {}
        self._in_order: dict[Key, tuple[str, str]] = {}
        self._render_from = 0


class CacheSession:
    """One plan's use of the cache. It also notes what the plan has read from the cluster."""

    def __init__(self, cache: Cache, source: Source, namespace: str) -> None:
        self._cache, self._source, self._namespace = cache, source, namespace
        self._used: dict[Hashable, Entry] = {}
        self.builder = cache.builder
        self.reads: Reads = {}
        self.in_order = cache._in_order
        """The digest and resourceVersion at which each companion was found to need no write."""
        self.render_from = cache._render_from
        """The first group that may be rendered again only to check it. They take turns, so that a read which keeps
        changing cannot use every plan's allowance on the first ones."""
        if not self._still_holds(cache._rendered_reads):
            cache._steps, cache._rendered_reads = {}, {}

    def close(self, groups: Collection[int], render_from: int) -> None:
        """Forgets the values that this plan did not ask for, and the groups that are gone."""
        cache = self._cache
        cache._values, cache._render_from, cache._with_state = self._used, render_from, []
        tables: list[dict[int, Any]] = [cache._rendered, *(table for _, table in cache._steps.values())]
        for table in tables:
            for ordinal in table.keys() - groups if len(table) > len(groups) else ():
                del table[ordinal]

    def cluster(self) -> Cluster:
        return Cluster(self._source, self._namespace, self.reads)

    def version(self, read: Read) -> object:
        if read not in self.reads:
            self.reads[read] = self._source.version(read)
        return self.reads[read]

    def value(
        self, key: Hashable, inputs: object, compute: Callable[[Cluster], _T], keep: Callable[[_T], bool] | None = None
    ) -> _T:
        """The result of `compute`, reused while its inputs and what it read are the same."""
        entry = self._used.get(key) or self._cache._values.get(key)
        if entry is None or not self._is_fresh(entry, inputs):
            entry = self._computed(inputs, compute)
        value: _T = entry.value
        if keep is None or keep(value):
            self._used[key] = self._cache._values[key] = entry
        return value

    def per_group(
        self,
        step: str,
        shared: object,
        inputs: Iterable[tuple[int, _I]],
        work: Callable[[int, _I], _T | None],
        *,
        timeless: bool = False,
    ) -> dict[int, _T]:
        """Runs one step for each group, given as its ordinal and its inputs. `shared` is what all of them depend on.

        `work` gives `None` when the group needs nothing and no clock is running for it. It is then skipped until its
        inputs change. Any other result may depend on the time, so it is reused only if the step is `timeless`.
        """
        before, table = self._cache._steps.get(step) or (None, {})
        if before != shared:
            table = {}
        self._cache._steps[step] = shared, table
        results, hits = {}, 0
        for ordinal, own in inputs:
            known = table.get(ordinal)
            if known is not None and known[0] == own:
                result = known[1]
                hits += 1
            elif (result := work(ordinal, own)) is None or timeless:
                table[ordinal] = own, result
            if result is not None:
                results[ordinal] = result
        self._cache.hits += hits
        return results

    def rendered(self, ordinal: int, inputs: object) -> Any:
        """What `render` last gave for this group, if that still holds."""
        entry = self._cache._rendered.get(ordinal)
        if entry is None or not self._is_fresh(entry, inputs):
            return None
        self._note_rendered(entry)
        return entry.value

    def render(self, ordinal: int, inputs: object, compute: Callable[[Cluster], _T], keep: Callable[[_T], bool]) -> _T:
        entry = self._computed(inputs, compute)
        value: _T = entry.value
        if keep(value):
            self._cache._rendered[ordinal] = entry
            self._note_rendered(entry)
        else:
            self._cache._rendered.pop(ordinal, None)
        return value

    def _computed(self, inputs: object, compute: Callable[[Cluster], object]) -> Entry:
        reads: Reads = {}
        entry = Entry(inputs, reads, compute(Cluster(self._source, self._namespace, reads)))
        for read, version in reads.items():
            self.reads.setdefault(read, version)
        return entry

    def _note_rendered(self, entry: Entry) -> None:
        """With the version that this plan saw first, so that a change since then has every group checked again."""
        self._cache._rendered_reads |= {read: self.reads[read] for read in entry.reads}

    def _is_fresh(self, entry: Entry, inputs: object) -> bool:
        return entry.inputs == inputs and self._still_holds(entry.reads)

    def _still_holds(self, reads: Reads) -> bool:
        return all(self.version(read) == seen for read, seen in reads.items())
