"""Our own writes that the caches have yet to show. No plan is made for a ModelServing while it has any."""

import time
from typing import NamedTuple

from kthena.api.names import Label
from kthena.client.client import Client
from kthena.client.store import State
from kthena.controller.caches import Caches, Watch
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object

# A watch shows a write within milliseconds. After this long it is taken to be stuck, and is started again.
PATIENCE_SECONDS = 10.0


class _Deleted(NamedTuple):
    watch: Watch
    name: str
    uid: str


class Expectations:
    def __init__(self, caches: Caches, namespace: str) -> None:
        self._caches, self._namespace = caches, namespace
        self._versions: dict[Watch, int] = {}
        self._deleted: set[_Deleted] = set()
        self._doubts: set[tuple[Kind, str]] = set()
        self._since = 0.0

    def _watch(self, kind: Kind) -> Watch:
        self._since = time.monotonic()
        return self._caches.watch_for(kind, self._namespace, owned=True)

    def wrote(self, kind: Kind, result: Object) -> None:
        watch = self._watch(kind)
        self._versions[watch] = max(self._versions.get(watch, 0), int(result["metadata"]["resourceVersion"]))

    def deleted(self, kind: Kind, name: str, uid: str) -> None:
        self._deleted.add(_Deleted(self._watch(kind), name, uid))

    def in_doubt(self, kind: Kind, name: str) -> None:
        """A write to this object may or may not have been applied."""
        self._doubts.add((kind, name))

    async def settle_doubts(self, client: Client) -> None:
        """Asks the server what became of each such object, and then expects the cache to show the same."""
        for kind, name in list(self._doubts):
            found = await client.get(kind, self._namespace, name)
            cached = self._caches.start(self._watch(kind)).get(self._namespace if kind.namespaced else "", name)
            if found is not None and (cached is not None or _is_labelled(found)):
                self.wrote(kind, found)
            elif cached is not None:
                self.deleted(kind, name, cached.uid)
            self._doubts.discard((kind, name))

    def caught_up(self) -> bool:
        stores = self._caches.stores
        self._versions = {
            watch: version
            for watch, version in self._versions.items()
            if watch in stores and stores[watch].state is State.SYNCED and stores[watch].version < version
        }
        self._deleted = {each for each in self._deleted if self._still_shows(each)}
        behind = {*self._versions, *(each.watch for each in self._deleted)}
        if behind and time.monotonic() - self._since > PATIENCE_SECONDS:
            self._since = time.monotonic()
            for watch in behind:
                self._caches.reconnect(watch)
        return not behind

    def _still_shows(self, deleted: _Deleted) -> bool:
        store = self._caches.stores[deleted.watch]
        view = store.get(self._namespace if deleted.watch.kind.namespaced else "", deleted.name)
        return store.state is State.SYNCED and view is not None and view.uid == deleted.uid and not view.terminating


def _is_labelled(obj: Object) -> bool:
    """Whether the caches of owned objects would show it."""
    return Label.NAME in (obj["metadata"].get("labels") or {})
