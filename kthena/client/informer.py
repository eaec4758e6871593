"""Keeps a store up to date: list, then watch from there, resume after a break, and list again after 410."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from kthena.client.client import UNREACHABLE, ApiError, Client, Params
from kthena.client.store import State, Store
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 10
# A kind that is not served is looked for again when its CRD changes. This is for kinds that come without one.
ABSENT_RETRY_SECONDS = 1800
# With no page of a list for this long, the store is marked as failing. The informer keeps trying.
LIST_DEADLINE_SECONDS = 10.0
# A watch that lasted this long was healthy, so its end is no reason to back off.
_HEALTHY_SECONDS = 5
_FAILED_WATCHES_BEFORE_LIST = 3


class Informer:
    def __init__(self, client: Client, store: Store[Any], kind: Kind, namespace: str | None, params: Params) -> None:
        self._client, self._store, self._kind, self._namespace, self._params = client, store, kind, namespace, params
        self.expected: Callable[[], bool] = lambda: False
        """Whether the kind should be served by now, so that a 404 is worth retrying soon."""
        self._poked = asyncio.Event()
        self._must_list = True
        self._must_catch_up = False
        self._watching: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._refusal = ""
        self._failed_watches = 0

    def poke(self) -> None:
        """Cuts a pause short."""
        self._poked.set()

    def reconnect(self) -> None:
        """Drops a watch that may have gone silent, and lists again. A list that is under way does not count."""
        self._must_list = True
        self._drop_watch()

    def catch_up(self) -> None:
        """Marks the store as starting until it is known to hold every write that was made before this call."""
        self._must_catch_up = True
        if self._store.state is State.SYNCED:
            self._store.set_state(State.STARTING)
        self._drop_watch()

    def _drop_watch(self) -> None:
        self.poke()
        if self._watching is not None:
            self._watching.cancel()

    async def run(self) -> None:
        try:
            await self._keep_fresh()
        finally:
            self._clear_deadline()

    async def _keep_fresh(self) -> None:
        loop = asyncio.get_running_loop()
        delay = FIRST_RETRY_SECONDS
        while True:
            started = loop.time()
            self._poked.clear()
            try:
                while self._must_list or self._must_catch_up:
                    await self._sync()
                since = self._store.version
                await self._watch_until_dropped()
                # The server ends a watch that falls behind for a moment, and a pause would only widen the gap.
                if self._store.version != since:
                    delay = FIRST_RETRY_SECONDS
                    continue
            except ApiError as error:
                self._failed(error)
            except Exception as error:
                log.exception("watching %s failed", self._kind.resource)
                self._must_list, self._refusal = True, repr(error)
            if loop.time() - started > _HEALTHY_SECONDS:
                delay = FIRST_RETRY_SECONDS
            gone = self._store.state is State.ABSENT and not self.expected()
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._poked.wait(), ABSENT_RETRY_SECONDS if gone else delay * random.uniform(0.8, 1.2)
                )
            delay = FIRST_RETRY_SECONDS if gone else min(2 * delay, MAX_RETRY_SECONDS)

    def _failed(self, error: ApiError) -> None:
        self._refusal = str(error)
        # A server that cannot be reached says nothing about this kind.
        if error.reason == UNREACHABLE or error.status in (403, 404):
            self._clear_deadline()
        if error.status == 404:
            self._store.replace((), 0, State.ABSENT)
        elif error.status == 403:
            self._mark_failing(f"permission is missing to list and watch {self._what}")
        elif error.status != 410:
            log.warning("watching %s: %s", self._kind.resource, error)
            self._failed_watches += error.reason != UNREACHABLE
        # 504 is the answer to a version that the server has not reached, as after a restore of etcd.
        self._must_list |= error.status in (403, 404, 410, 504) or self._failed_watches >= _FAILED_WATCHES_BEFORE_LIST

    @property
    def _what(self) -> str:
        return f"{self._kind.resource} " + (
            f"in namespace {self._namespace}" if self._namespace else "in all namespaces"
        )

    def _mark_failing(self, message: str) -> None:
        if self._store.state is not State.FAILING:
            log.warning("%s", message)
        self._store.set_state(State.FAILING, message)

    def _set_deadline(self) -> None:
        """A deadline that is already running stays, so that retries do not move it."""

        def expire() -> None:
            self._mark_failing(f"cannot list {self._what}: {self._refusal or 'the API server has not answered'}")

        self._deadline = self._deadline or asyncio.get_running_loop().call_later(LIST_DEADLINE_SECONDS, expire)

    def _clear_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline, self._refusal = None, ""

    async def _sync(self) -> None:
        # Cleared first, so that a request which comes meanwhile leads to another round.
        lists, self._must_list, self._must_catch_up = self._must_list, False, False
        self._set_deadline()
        try:
            if lists:
                views, version = await self._list()
                self._store.replace(views, version, State.STARTING if self._must_catch_up else State.SYNCED)
            elif await self._watch_up_to_now():
                self._store.set_state(State.STARTING if self._must_catch_up else State.SYNCED)
            else:
                self._must_list = True
        except Exception:
            self._must_list = True
            raise
        self._failed_watches = 0
        self._clear_deadline()

    async def _list(self) -> tuple[list[Any], int]:
        views, version = [], 0
        async with aclosing(self._client.pages(self._kind, self._namespace, self._params)) as pages:
            async for page in pages:
                views += [self._store.unchanged(item) or self._store.view(_trimmed(item)) for item in page["items"]]
                version = int(page["metadata"]["resourceVersion"])
                self._clear_deadline()
                self._set_deadline()
        return views, version

    async def _watch_up_to_now(self) -> bool:
        """Spares a list of everything. Says whether it has worked.

        A quiet kind has no event that reaches the server's present version. But a new watch begins with all that we
        have missed, so one that runs for its full second with nothing to send proves the same.
        """
        loop, store = asyncio.get_running_loop(), self._store
        present = await self._client.version(self._kind, self._namespace, self._params)
        while store.version < present:
            stamp, started = store.stamp, loop.time()
            await self._watch({"timeoutSeconds": "1"}, until=present)
            if store.version < present and store.stamp == stamp:
                return 0.9 < loop.time() - started < _HEALTHY_SECONDS
        return True

    async def _watch_until_dropped(self) -> None:
        watching = self._watching = asyncio.create_task(self._watch({}))
        try:
            await asyncio.wait([watching])
        finally:
            self._watching = None
            watching.cancel()
        if not watching.cancelled():
            watching.result()

    async def _watch(self, params: Params, until: float = float("inf")) -> None:
        async with aclosing(
            self._client.watch(self._kind, self._namespace, str(self._store.version), {**self._params, **params})
        ) as events:
            async for event in events:
                _trimmed(event["object"])
                self._store.apply(event)
                self._failed_watches = 0
                if self._store.version >= until:
                    return


def _trimmed(obj: Object) -> Object:
    # Often half of an object's size. An update that leaves it out keeps the server's.
    obj["metadata"].pop("managedFields", None)
    return obj
