"""The work queue: serial for each key, parallel across keys, with any number of requests folded into one pass."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

from kthena.client.shares import SLOW_SECONDS, Shares

log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)

FIRST_RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 60
# Events come in bursts: a pod's whole group starts, stops or turns ready at once.
GATHER_SECONDS = 0.004


class Result(NamedTuple):
    failed: bool | None = False
    """Try again after a back-off. `None` when the pass could not tell."""
    again_in: float | None = None
    rest: float = 0
    """Time to let events gather before the next pass."""


class WorkQueue(Generic[K]):
    """Tenants take turns at the workers, and so do the keys of one tenant."""

    def __init__(
        self, work: Callable[[K], Awaitable[Result]], workers: int, tenant: Callable[[K], Hashable] = lambda key: key
    ) -> None:
        self._work, self._workers, self._tenant = work, workers, tenant
        self._shares = Shares(workers)
        self._is_running = False
        self._dirty: dict[K, None] = {}
        """In the order of their last request."""
        self._tasks: dict[K, asyncio.Task[None]] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}

    def __len__(self) -> int:
        return len(self._dirty)

    def is_crowded(self, key: K) -> bool:
        return self._shares.is_crowded(self._tenant(key))

    def add(self, key: K) -> None:
        self._dirty[key] = self._dirty.pop(key, None)
        if self._is_running and key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._drain(key))

    async def run(self) -> None:
        """Keys wait until this is called, and work ends when it is cancelled."""
        self._is_running, backlog = True, self._backlog()
        try:
            await asyncio.gather(*(self._work_off(backlog) for _ in range(self._workers)))
            await asyncio.Future()
        finally:
            self._is_running = False
            for timer in self._timers.values():
                timer.cancel()
            for task in self._tasks.values():
                task.cancel()

    def _backlog(self) -> Iterator[K]:
        """The keys from before the start: tenant by tenant in turn, and the latest requests first."""
        seen, ranks = Counter[Hashable](), {}
        for key in reversed(self._dirty):
            ranks[key] = seen[self._tenant(key)]
            seen[self._tenant(key)] += 1
        return iter(sorted(ranks, key=ranks.__getitem__))

    async def _work_off(self, backlog: Iterator[K]) -> None:
        """A few at a time. After a restart most need nothing, and a fresh event must not wait behind them all."""
        for key in backlog:
            if key in self._dirty and key not in self._tasks:
                self.add(key)
                await asyncio.wait([self._tasks[key]], timeout=SLOW_SECONDS)

    async def _drain(self, key: K) -> None:
        try:
            while key in self._dirty:
                await asyncio.sleep(GATHER_SECONDS)
                async with self._shares.slot(self._tenant(key), key):
                    del self._dirty[key]
                    try:
                        result = await self._work(key)
                    except Exception:
                        log.exception("reconciling %s failed", key)
                        result = Result(failed=True)
                self._schedule(key, result)
                await asyncio.sleep(result.rest)
        finally:
            del self._tasks[key]

    def _schedule(self, key: K, result: Result) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        delays = [] if result.again_in is None else [max(0.0, result.again_in)]
        if result.failed:
            failures = self._failures[key] = min(self._failures.get(key, 0) + 1, 16)
            delays.append(min(MAX_RETRY_SECONDS, FIRST_RETRY_SECONDS * 2 ** (failures - 1)) * random.uniform(1, 1.2))
        elif result.failed is not None:
            self._failures.pop(key, None)
        if delays:
            self._timers[key] = asyncio.get_running_loop().call_later(min(delays), self.add, key)
