"""The watch caches. Each says which ModelServings a change concerns.

Reading starts no watch, since plans are pure and hooks read from other threads. A reader that finds no cache raises
`NotSynced`, and whoever called it starts the watch on the event loop and tries again.
"""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kthena.api.names import MODEL_SERVING, Label
from kthena.client.client import Client
from kthena.client.informer import Informer
from kthena.client.store import State, Store
from kthena.k8s.kinds import CRD, POD, Kind
from kthena.plugins.cluster import Read
from kthena.state.objects import Holdings, ObjectView, view_object
from kthena.state.pods import PodView, view_pod

ServingKey = tuple[str, str]
"""A ModelServing's namespace and name."""


class Watch(NamedTuple):
    kind: Kind
    namespace: str | None = None
    owned: bool = False
    """Only objects that carry a ModelServing's name label."""
    name: str | None = None


class NotSynced(BaseException):
    """A cache is not filled yet. It passes through hooks, which must not take it for their own failure."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch


class Caches:
    def __init__(
        self,
        client: Client,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        enqueue: Callable[[ServingKey], None],
        namespaces: Collection[str] = (),
    ) -> None:
        self._client, self._spawn, self._enqueue = client, spawn, enqueue
        self.namespaces = tuple(namespaces)
        self.stores: dict[Watch, Store[Any]] = {}
        self.holdings: dict[tuple[ServingKey, str | None], Holdings] = {}
        """By owner's name and uid."""
        self._informers: dict[Watch, Informer] = {}
        self._settled: dict[Watch, asyncio.Event] = {}
        self._readers: dict[Kind, dict[Read, set[ServingKey]]] = {}
        self._reads: dict[ServingKey, frozenset[Read]] = {}

    def watch_for(self, kind: Kind, namespace: str | None, *, owned: bool) -> Watch:
        return Watch(kind, namespace if self.namespaces and kind.namespaced else None, owned)

    def store(self, watch: Watch) -> Store[Any]:
        """Raises `NotSynced` until the first list has been answered."""
        store = self.stores.get(watch)
        if store is None or store.state is State.STARTING:
            raise NotSynced(watch)
        return store

    async def settled(self, watch: Watch, timeout: float | None = None) -> bool:
        """Starts the watch if need be, and says whether its first list was answered in time."""
        store = self.start(watch)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled[watch].wait(), timeout)
        return store.state is not State.STARTING

    def definition_watch(self, kind: Kind) -> Watch | None:
        """The watch on the kind's CRD, if it could have one."""
        return Watch(CRD, name=kind.resource) if "." in kind.group and kind != CRD else None

    def start(self, watch: Watch) -> Store[Any]:
        if watch in self.stores:
            return self.stores[watch]
        store: Store[Any] = Store(view_object)
        if watch.owned:
            store = Store(view_pod if watch.kind == POD else view_object, owner_key)
        self.stores[watch], self._settled[watch] = store, asyncio.Event()
        store.on_change, store.on_state = partial(self._changed, watch), partial(self._state_changed, watch)
        self.feed(watch, store)
        return store

    def feed(self, watch: Watch, store: Store[Any]) -> None:
        params = {"labelSelector": Label.NAME} if watch.owned else {}
        params |= {"fieldSelector": f"metadata.name={watch.name}"} if watch.name else {}
        informer = self._informers[watch] = Informer(self._client, store, watch.kind, watch.namespace, params)
        if definition := self.definition_watch(watch.kind):
            definitions = self.start(definition)
            informer.expected = lambda: bool(definitions.all()) or definitions.state is not State.SYNCED
        self._spawn(informer.run())

    def reconnect(self, watch: Watch) -> None:
        if watch in self._informers:
            self._informers[watch].reconnect()

    def list_again(self) -> None:
        """Nothing is planned from a cache until it has been filled anew."""
        for watch, informer in self._informers.items():
            if self.stores[watch].state in (State.SYNCED, State.STARTING):
                self.stores[watch].state = State.STARTING
                self._settled[watch].clear()
                informer.reconnect(anew=True)

    def set_reads(self, key: ServingKey, reads: frozenset[Read]) -> None:
        """Notes what a ModelServing's last plan depended on."""
        before = self._reads.pop(key, frozenset())
        for read in before - reads:
            readers = self._readers[read.kind]
            readers[read].discard(key)
            if not readers[read]:
                del readers[read]
        for read in reads - before:
            self._readers.setdefault(read.kind, {}).setdefault(read, set()).add(key)
        if reads:
            self._reads[key] = reads

    def _changed(self, watch: Watch, old: PodView | ObjectView | None, new: PodView | ObjectView | None) -> None:
        view = new or old
        assert view is not None
        if watch.owned:
            self._hold(watch.kind, old, new)
            self._wake({owner_key(each) for each in (old, new) if each is not None})
        elif watch.kind == CRD and watch.name:
            self._kind_changed(watch.name)
        else:
            if watch.kind == MODEL_SERVING and not _only_status_differs(old, new):
                self._wake([(view.namespace, view.name)])
            readers = self._readers.get(watch.kind, {})
            for name in (view.name, None):
                self._wake(readers.get(Read(watch.kind, view.namespace or None, name), ()))

    def _hold(self, kind: Kind, old: PodView | ObjectView | None, new: PodView | ObjectView | None) -> None:
        if old is not None:
            owner = owner_key(old), old.owner_uid
            self.holdings[owner].remove(kind, old)
            if not self.holdings[owner]:
                del self.holdings[owner]
        if new is not None:
            owner = owner_key(new), new.owner_uid
            if owner not in self.holdings:
                self.holdings[owner] = Holdings()
            self.holdings[owner].add(kind, new)

    def _state_changed(self, watch: Watch) -> None:
        self._settled[watch].set()
        self._wake_readers(watch.name or watch.kind.resource)

    def _kind_changed(self, resource: str) -> None:
        for watch, informer in self._informers.items():
            if watch.kind.resource == resource:
                informer.poke()
        self._wake_readers(resource)

    def _wake_readers(self, resource: str) -> None:
        for kind, readers in self._readers.items():
            for keys in readers.values() if kind.resource == resource else ():
                self._wake(keys)

    def _wake(self, keys: Iterable[ServingKey]) -> None:
        for key in keys:
            if not self.namespaces or key[0] in self.namespaces:
                self._enqueue(key)


def owner_key(view: PodView | ObjectView) -> ServingKey:
    return view.namespace if isinstance(view, PodView) else view.owner_namespace, view.serving_name


def _only_status_differs(old: PodView | ObjectView | None, new: PodView | ObjectView | None) -> bool:
    """Our own status writes must not start another pass, or a failure whose message varies would spin."""
    if old is None or new is None:
        return False
    before, after = (view.body["metadata"] | {"resourceVersion": ""} for view in (old, new))
    return bool(before == after)
