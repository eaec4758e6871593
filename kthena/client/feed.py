"""Caches a few objects of a kind that may have many, with one watch however many of them are asked for.

A watch for each name would cost a connection for each, and a store of the whole kind would hold everyone's data.
"""

import asyncio
from collections.abc import Iterable
from typing import Any

from kthena.client.client import Client, Params
from kthena.client.informer import Informer
from kthena.client.store import State, Store
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object


class Feed(Store[Any]):
    """Keeps no object. It passes each event on to the followers that it concerns."""

    def __init__(self) -> None:
        super().__init__(lambda _: None)
        self.followers: dict[tuple[str | None, str | None], Follower] = {}
        """By namespace and name."""

    def apply(self, event: Object) -> None:
        metadata = event["object"]["metadata"]
        self.version = int(metadata["resourceVersion"])
        for name in (metadata["name"], None) if event["type"] != "BOOKMARK" else ():
            if follower := self.followers.get((metadata.get("namespace"), name)):
                follower.events.put_nowait(event)

    def replace(self, views: Iterable[Any], version: int, state: State = State.SYNCED, error: str = "") -> None:
        # The watch starts afresh, so the followers have missed events.
        for follower in self.followers.values():
            follower.reconnect()
        super().replace(views, version, state, error)


class FeedInformer(Informer):
    async def _list(self) -> tuple[list[Any], int]:
        return [], await self._client.version(self._kind, self._namespace)


class Follower(Informer):
    """Lists one name, or one namespace, and takes the later changes from a feed.

    Its store is up to date only while the feed is synced, so a reader checks the feed first.
    """

    def __init__(self, client: Client, store: Store[Any], kind: Kind, namespace: str | None, params: Params) -> None:
        super().__init__(client, store, kind, namespace, params)
        self.events: asyncio.Queue[Object] = asyncio.Queue()

    async def _list(self) -> tuple[list[Any], int]:
        self.events = asyncio.Queue()
        return await super()._list()

    async def _watch(self, params: Params, until: float = float("inf")) -> None:
        while True:
            event = await self.events.get()
            # The feed may lag behind the list.
            if int(event["object"]["metadata"]["resourceVersion"]) > self._store.version:
                self._store.apply(event)
