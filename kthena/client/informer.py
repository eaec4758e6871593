"""Keeps a store up to date: list, then watch from there, resume after a break, and list again after 410."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from kthena.client.client import ApiError, Client, Params
from kthena.client.store import State, Store
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 10
# A kind that is not served is looked for again when its CRD changes. This is for kinds that come without one.
ABSENT_RETRY_SECONDS = 1800
# A watch that lasted this long was healthy, so its end is no reason to back off.
_HEALTHY_SECONDS = 5


class Informer:
    def __init__(self, client: Client, store: Store[Any], kind: Kind, namespace: str | None, params: Params) -> None:
        self._client, self._store, self._kind, self._namespace, self._params = client, store, kind, namespace, params
        self.expected: Callable[[], bool] = lambda: False
        """Whether the kind should be served by now, so that a 404 is worth retrying soon."""
        self._poked = asyncio.Event()
        self._must_list = True
        self._relists_asked = 0
        self._watching: asyncio.Task[None] | None = None

    def poke(self) -> None:
        """Cuts a pause short."""
        self._poked.set()

    def reconnect(self, *, anew: bool = False) -> None:
        """Drops a watch that may have gone silent, and lists again. With `anew`, a list under way does not count."""
        self._must_list = True
        self._relists_asked += anew
        self.poke()
        if self._watching is not None:
            self._watching.cancel()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        delay = FIRST_RETRY_SECONDS
        while True:
            started = loop.time()
            self._poked.clear()
            try:
                while self._must_list:
                    await self._list()
                since = self._store.version
                await self._watch_until_dropped()
                # The server ends a watch that falls behind for a moment, and a pause would only widen the gap.
                if self._store.version != since:
                    delay = FIRST_RETRY_SECONDS
                    continue
            except ApiError as error:
                self._failed(error)
            except Exception:
                log.exception("watching %s failed", self._kind.resource)
                self._must_list = True
            if loop.time() - started > _HEALTHY_SECONDS:
                delay = FIRST_RETRY_SECONDS
            gone = self._store.state is State.ABSENT and not self.expected()
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._poked.wait(), ABSENT_RETRY_SECONDS if gone else delay * random.uniform(0.8, 1.2)
                )
            delay = FIRST_RETRY_SECONDS if gone else min(2 * delay, MAX_RETRY_SECONDS)

    def _failed(self, error: ApiError) -> None:
        store, resource = self._store, self._kind.resource
        if error.status == 404:
            store.replace((), 0, State.ABSENT)
        elif error.status == 403:
            where = f"in namespace {self._namespace}" if self._namespace else "in all namespaces"
            message = f"permission is missing to list and watch {resource} {where}"
            if store.state is not State.FORBIDDEN:
                log.warning("%s", message)
            store.set_state(State.FORBIDDEN, message)
        elif error.status != 410:
            log.warning("watching %s: %s", resource, error)
        # 504 is the answer to a version that the server has not reached, as after a restore of etcd.
        self._must_list = self._must_list or error.status in (403, 404, 410, 504)

    async def _list(self) -> None:
        views, version, asked = [], 0, self._relists_asked
        async for page in self._client.pages(self._kind, self._namespace, self._params):
            views += [self._store.unchanged(item) or self._store.view(_trimmed(item)) for item in page["items"]]
            version = int(page["metadata"]["resourceVersion"])
        # A list that began before it was asked for proves nothing.
        if asked == self._relists_asked:
            self._store.replace(views, version)
            self._must_list = False

    async def _watch_until_dropped(self) -> None:
        watching = self._watching = asyncio.create_task(self._watch())
        try:
            await asyncio.wait([watching])
        finally:
            self._watching = None
            watching.cancel()
        if not watching.cancelled():
            watching.result()

    async def _watch(self) -> None:
        async with aclosing(
            self._client.watch(self._kind, self._namespace, str(self._store.version), self._params)
        ) as events:
            async for event in events:
                _trimmed(event["object"])
                self._store.apply(event)


def _trimmed(obj: Object) -> Object:
    # Often half of an object's size. An update that leaves it out keeps the server's.
    obj["metadata"].pop("managedFields", None)
    return obj
