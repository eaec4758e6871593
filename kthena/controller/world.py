"""The caches, as one ModelServing and its plugins see them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from kthena.client.store import State, Store
from kthena.controller.caches import Caches, Watch
from kthena.controller.readers import ServingKey
from kthena.k8s.kinds import POD, Kind
from kthena.k8s.objects import Object
from kthena.plugins.cluster import ANY_SCHEMA, KindUnavailableError, Read, schema_in
from kthena.state.objects import Holdings, ObjectView


class CachedWorld:
    def __init__(self, caches: Caches, key: ServingKey, uid: str, controller_namespace: str) -> None:
        self._caches, self._key, self._uid = caches, key, uid
        self.controller_namespace = controller_namespace

    def children(self, kind: Kind) -> Mapping[str, ObjectView]:
        self._readable(Read(kind, owned=True))
        return self.holdings().objects.get(kind, {})

    def holdings(self) -> Holdings:
        self._readable(Read(POD, owned=True))
        return self._caches.holdings.get((self._key, self._uid)) or Holdings()

    def objects(self, read: Read) -> list[Object]:
        store = self._readable(read)
        if read.name is not None:
            views = list(filter(None, [store.get(read.namespace or "", read.name)]))
        else:
            # Copied in one step, since the event loop may be changing it.
            views = list(store.indexed(self._key if read.owned else read.namespace or "").values())
        return [view.body for view in views if not read.owned or read.derived or view.owner_uid == self._uid]

    def schema(self, read: Read) -> Object | None:
        # A kind that cannot be listed still counts as served, so that pods which need it can be rendered and heal.
        if self._store(read).state is State.ABSENT:
            return None
        definition = self._definition(read.kind)
        if definition is None:
            return ANY_SCHEMA
        return None if definition.terminating else _schema(definition, read.kind)

    def version(self, read: Read) -> object:
        store = self._store(read)
        if read.schema:
            definition = self._definition(read.kind)
            return store.state, definition and definition.resource_version
        if read.name is None:
            return store.state, store.stamp
        view = store.get(read.namespace or "", read.name)
        return store.state, view and view.resource_version

    def _definition(self, kind: Kind) -> ObjectView | None:
        watch = self._caches.definition_watch(kind)
        return None if watch is None else self._caches.store(watch).get("", kind.resource)

    def _store(self, read: Read) -> Store[Any]:
        namespace = self._key[0] if read.owned else read.namespace or self._key[0]
        watch = self._caches.watch_for(read.kind, namespace, owned=read.owned)
        store = self._caches.store(watch)
        if watch.feed and store.state is State.SYNCED and not read.schema and read.name != "":
            return self._caches.store(Watch(read.kind, read.namespace, name=read.name))
        return store

    def _readable(self, read: Read) -> Store[Any]:
        store = self._store(read)
        if store.state is State.FAILING:
            raise KindUnavailableError(store.error)
        return store


@lru_cache(maxsize=16)
def _schema(definition: ObjectView, kind: Kind) -> Object | None:
    return schema_in(definition.body, kind)
