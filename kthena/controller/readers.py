"""What each ModelServing's last plan read, so that a change wakes those whom it concerns."""

from collections.abc import Collection

from kthena.plugins.cluster import Read

ServingKey = tuple[str, str]
"""A ModelServing's namespace and name."""


class Readers:
    def __init__(self) -> None:
        self._by_resource: dict[str, dict[Read, set[ServingKey]]] = {}
        self._reads: dict[ServingKey, frozenset[Read]] = {}

    def note(self, key: ServingKey, reads: frozenset[Read]) -> bool:
        """Says whether any of them is new."""
        before = self._reads.pop(key, frozenset())
        for read in before - reads:
            readers = self._by_resource[read.kind.resource]
            readers[read].discard(key)
            if not readers[read]:
                del readers[read]
        for read in reads - before:
            self._by_resource.setdefault(read.kind.resource, {}).setdefault(read, set()).add(key)
        if reads:
            self._reads[key] = reads
        return not reads <= before

    def of(self, read: Read) -> Collection[ServingKey]:
        return self._by_resource.get(read.kind.resource, {}).get(read, ())

    def of_resource(self, resource: str) -> set[ServingKey]:
        return set().union(*self._by_resource.get(resource, {}).values())
