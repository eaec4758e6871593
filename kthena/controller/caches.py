"""The watch caches. Each says which ModelServings a change concerns.

Reading starts no watch, since plans are pure and run on other threads. A reader that finds no cache raises `NotSynced`,
and whoever called it starts the watch on the event loop and tries again. A hook that does I/O waits instead.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from kthena.api.names import MODEL_SERVING, Label
from kthena.client.client import Client
from kthena.client.feed import Feed, FeedInformer, Follower
from kthena.client.informer import Informer
from kthena.client.store import State, Store
from kthena.controller.readers import Readers, ServingKey
from kthena.k8s.kinds import CRD, POD, Kind
from kthena.plugins.cluster import Read
from kthena.state.objects import Holdings, ObjectView, view_object
from kthena.state.pods import PodView, view_pod

# A cache of other people's objects goes when nothing has read it for one to two of these.
UNUSED_SECONDS = 60.0
_CATCH_UP_SECONDS = 2.5

waits_on: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("waits_on", default=None)
"""Set on a thread that may block until a cache is filled: the loop that fills it."""
_View = PodView | ObjectView | None


class Watch(NamedTuple):
    kind: Kind
    namespace: str | None = None
    owned: bool = False
    """Only objects that carry a ModelServing's name label."""
    name: str | None = None
    feed: bool = False
    """It keeps nothing, and serves the watches that follow it."""

    @property
    def follows(self) -> bool:
        """It has no connection, and gets its events from its kind's feed."""
        # A CRD has a watch of its own, since RBAC allows us only certain names.
        return not (self.owned or self.feed or self.kind == MODEL_SERVING or (self.kind == CRD and self.name))


class NotSynced(BaseException):
    """A cache is not filled yet. It passes through hooks, which must not take it for their own failure."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch


class Caches:
    def __init__(self, client: Client, enqueue: Callable[[ServingKey], None], namespaces: Collection[str] = ()) -> None:
        self._client, self._enqueue = client, enqueue
        self.namespaces = tuple(namespaces)
        self.stores: dict[Watch, Store[Any]] = {}
        self.cluster_scoped: dict[Kind, Store[Any]] = {}
        """Those of the stores that hold companions with no namespace."""
        self.holdings: dict[tuple[ServingKey, str | None], Holdings] = {}
        """By owner's name and uid. `None` has the objects that carry the name label and have no controller."""
        self.readers = Readers()
        self.on_serving: list[Callable[[ServingKey], None]] = []
        """They hear of each change to a ModelServing, its status included."""
        self._informers: dict[Watch, tuple[Informer, asyncio.Task[None]]] = {}
        self._on_settled: dict[Watch, list[Callable[[], None]]] = {}
        self._used: set[Watch] = set()
        self._pinned: dict[ServingKey, list[Callable[[], None]]] = {}

    def watch_for(self, kind: Kind, namespace: str | None, *, owned: bool) -> Watch:
        """The watch that receives these objects' events from the server. For other people's objects, that is a feed."""
        scope = namespace if self.namespaces and kind.namespaced else None
        return Watch(kind, scope, owned, feed=not owned and kind != MODEL_SERVING)

    def definition_watch(self, kind: Kind) -> Watch | None:
        """The watch on the kind's CRD, if it could have one."""
        return Watch(CRD, name=kind.resource) if "." in kind.group and kind != CRD else None

    def store(self, watch: Watch) -> Store[Any]:
        """Raises `NotSynced` until the first list has been answered, or has missed its deadline."""
        self._used.add(watch)
        while (store := self.stores.get(watch)) is None or store.state is State.STARTING:
            if (loop := waits_on.get()) is None:
                raise NotSynced(watch)
            asyncio.run_coroutine_threadsafe(self.settled(watch), loop).result()
        return store

    def start_and_check(self, watch: Watch, otherwise: Callable[[], None]) -> bool:
        """Starts the watch if need be, and says whether it is settled. If not, `otherwise` is called once it is."""
        if self.start(watch).state is not State.STARTING:
            return True
        self._on_settled.setdefault(watch, []).append(otherwise)
        return False

    async def settled(self, watch: Watch) -> None:
        event = asyncio.Event()
        if not self.start_and_check(watch, event.set):
            await event.wait()

    def start(self, watch: Watch) -> Store[Any]:
        if watch in self.stores:
            return self.stores[watch]
        store: Store[Any] = Feed() if watch.feed else Store(view_object)
        if watch.owned:
            store = Store(view_pod if watch.kind == POD else view_object, owner_key)
            self.cluster_scoped |= {} if watch.kind.namespaced else {watch.kind: store}
        self.stores[watch] = store
        store.on_change, store.on_state = partial(self._changed, watch), partial(self._state_changed, watch)
        self.fill(watch, store)
        return store

    def fill(self, watch: Watch, store: Store[Any]) -> None:
        params = {"labelSelector": Label.NAME} if watch.owned else {}
        params |= {"fieldSelector": name_selector(watch.name)} if watch.name else {}
        make = FeedInformer if watch.feed else Follower if watch.follows else Informer
        informer = make(self._client, store, watch.kind, watch.namespace, params)
        if isinstance(informer, Follower):
            self._feed_of(watch).followers[watch.namespace, watch.name] = informer
        elif definition := self.definition_watch(watch.kind):
            definitions = self.start(definition)
            informer.expected = lambda: bool(definitions.all()) or definitions.state is not State.SYNCED
        self._informers[watch] = informer, asyncio.create_task(informer.run())

    def _feed_of(self, watch: Watch) -> Feed:
        feed = self.start(self.watch_for(watch.kind, watch.namespace, owned=False))
        assert isinstance(feed, Feed)
        return feed

    async def run(self) -> None:
        """Drops the caches that are no longer read. All watches end when this is cancelled."""
        try:
            while True:
                await asyncio.sleep(UNUSED_SECONDS)
                self._drop_unused()
        finally:
            tasks = [task for _, task in self._informers.values()]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _drop_unused(self) -> None:
        used, self._used = self._used | self._on_settled.keys(), set()
        for watch, store in sorted(self.stores.items(), key=lambda each: each[0].feed):
            if watch in used:
                continue
            if watch.follows and not self.readers.of(Read(watch.kind, watch.namespace, watch.name)):
                del self._feed_of(watch).followers[watch.namespace, watch.name]
            elif not isinstance(store, Feed) or store.followers or self.readers.of_resource(watch.kind.resource):
                continue
            del self.stores[watch]
            self._informers.pop(watch)[1].cancel()

    def reconnect(self, watch: Watch) -> None:
        if watch in self._informers:
            self._informers[watch][0].reconnect()

    async def catch_up(self) -> None:
        """Nothing is planned from a cache of what a controller writes until that is known to be up to date."""
        written = [watch for watch in self._informers if watch.owned or watch.kind == MODEL_SERVING]
        for watch in written:
            self._informers[watch][0].catch_up()
        # Briefly, since a kind that takes longer holds up only the plans that need it.
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*map(self.settled, written)), _CATCH_UP_SECONDS)

    @contextmanager
    def pinned(self, key: ServingKey) -> Iterator[None]:
        """Keeps a ModelServing's holdings as they are, while another thread plans from them."""
        self._pinned[key] = []
        try:
            yield
        finally:
            for change in self._pinned.pop(key):
                change()

    def _changed(self, watch: Watch, old: _View, new: _View) -> None:
        view = new or old
        assert view is not None
        if watch.owned:
            for each, is_added in ((old, False), (new, True)):
                if each is not None:
                    self._hold(watch.kind, each, is_added)
            self._wake({owner_key(each) for each in (old, new) if each is not None})
            return
        if watch.kind == CRD and watch.name:
            self._kind_changed(watch.name)
        elif watch.kind == MODEL_SERVING:
            for listener in self.on_serving:
                listener((view.namespace, view.name))
            if not _only_status_differs(old, new):
                self._wake([(view.namespace, view.name)])
        for name in (watch.name,) if watch.follows else (view.name, None):
            self._wake(self.readers.of(Read(watch.kind, view.namespace or None, name)))

    def _hold(self, kind: Kind, view: PodView | ObjectView, is_added: bool) -> None:
        owner = owner_key(view), view.owner_uid
        if owner[0] in self._pinned:
            self._pinned[owner[0]].append(partial(self._hold, kind, view, is_added))
        elif is_added:
            if owner not in self.holdings:
                self.holdings[owner] = Holdings()
            self.holdings[owner].add(kind, view)
        else:
            self.holdings[owner].remove(kind, view)
            if not self.holdings[owner]:
                del self.holdings[owner]

    def _state_changed(self, watch: Watch) -> None:
        if self.stores[watch].state is State.STARTING:
            return
        for callback in self._on_settled.pop(watch, ()):
            callback()
        if watch.follows:
            self._wake(self.readers.of(Read(watch.kind, watch.namespace, watch.name)))
        else:
            self._wake(self.readers.of_resource(watch.name or watch.kind.resource))

    def _kind_changed(self, resource: str) -> None:
        for watch, (informer, _) in self._informers.items():
            if watch.kind.resource == resource:
                informer.poke()
        self._wake(self.readers.of_resource(resource))

    def _wake(self, keys: Iterable[ServingKey]) -> None:
        for key in keys:
            if not self.namespaces or key[0] in self.namespaces:
                self._enqueue(key)


def name_selector(name: str) -> str:
    """A plugin may ask for any text, and one that no object can be named must select nothing."""
    return "metadata.name=" + name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")


def owner_key(view: PodView | ObjectView) -> ServingKey:
    return view.namespace if isinstance(view, PodView) else view.owner_namespace, view.serving_name


def _only_status_differs(old: _View, new: _View) -> bool:
    """Our own status writes must not start another pass, or a failure whose message varies would spin."""
    if old is None or new is None:
        return False
    before, after = (view.body["metadata"] | {"resourceVersion": ""} for view in (old, new))
    return bool(before == after)
