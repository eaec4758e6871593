"""The work queue: serial for each key, parallel across keys, with any number of requests folded into one pass."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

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
    def __init__(self, work: Callable[[K], Awaitable[Result]], workers: int) -> None:
        self._work = work
        self._workers = asyncio.Semaphore(workers)
        self._open = asyncio.Event()
        self._dirty: set[K] = set()
        self._tasks: dict[K, asyncio.Task[None]] = {}
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._failures: dict[K, int] = {}

    def __len__(self) -> int:
        return len(self._dirty)

    def add(self, key: K) -> None:
        self._dirty.add(key)
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._drain(key))

    async def run(self) -> None:
        """Keys wait until this is called, and work ends when it is cancelled."""
        self._open.set()
        try:
            await asyncio.Future()
        finally:
            self._open.clear()
            for timer in self._timers.values():
                timer.cancel()
            for task in self._tasks.values():
                task.cancel()

    async def _drain(self, key: K) -> None:
        try:
            while key in self._dirty:
                await asyncio.sleep(GATHER_SECONDS)
                await self._open.wait()
                async with self._workers:
                    self._dirty.discard(key)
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
