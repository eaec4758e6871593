"""Gives plans their time and their memory, so that one tenant's cannot crowd out another's."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar
from weakref import WeakValueDictionary

from kthena.controller.threads import in_thread
from kthena.plan.cache import Cache

_T = TypeVar("_T")

# The event loop blocks on a plan for this long, since taking turns with it would only slow a short one down.
_UNDISTURBED_SECONDS = 0.05
# A ModelServing of up to this many pods is planned from nothing in milliseconds, and its cache outweighs its pods.
_SMALL_PODS = 50
_SMALL_CACHES_KEPT = 16


class Planning:
    def __init__(self, *, threaded: bool = True) -> None:
        self._threaded = threaded
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._small: OrderedDict[Cache, None] = OrderedDict()
        """The caches of the small ModelServings that were planned last. None of them is in use."""

    def turn(self, namespace: str) -> asyncio.Lock:
        """A namespace makes one plan at a time."""
        return self._turns.setdefault(namespace, asyncio.Lock())

    async def run(self, work: Callable[[], _T], cache: Cache) -> tuple[_T, bool]:
        """Its result, and whether the event loop has gone on meanwhile."""
        self._small.pop(cache, None)
        if not self._threaded:
            return work(), False
        outcome = in_thread(work, "plan")
        if wait([outcome], _UNDISTURBED_SECONDS).done:
            return outcome.result(), False
        return await asyncio.wrap_future(outcome), True

    def put_away(self, cache: Cache, pods: int) -> None:
        """After a plan. It may clear another ModelServing's cache."""
        if pods <= _SMALL_PODS:
            self._small[cache] = None
        if len(self._small) > _SMALL_CACHES_KEPT:
            self._small.popitem(last=False)[0].clear()
