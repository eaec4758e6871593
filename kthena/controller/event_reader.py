"""Reads the events of pods that stay unready, beside the passes, so that no repair waits for it.

A cluster's events are too many to watch for this, so a few pods' are listed now and then.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from kthena.client.client import ApiError, Client
from kthena.client.queue import Result, WorkQueue
from kthena.controller.readers import ServingKey
from kthena.k8s.kinds import EVENT
from kthena.k8s.objects import Object
from kthena.state.pod_events import PATIENCE_SECONDS, essentials, events_of
from kthena.state.snapshot import Outcomes

log = logging.getLogger(__name__)

_MAX_INTERVAL_SECONDS = 120.0
# The kubelet's event about a kill may be written after the status that shows the exit.
_EXIT_DELAYS = (0.5, 5.0)
# The server scans the namespace's events for each list. Two readers at this pace make ten a second at most.
_READERS, _REST_SECONDS = 2, 0.2
_TIMEOUT_SECONDS = 10


@dataclass(slots=True)
class _Inquiry:
    since: float
    has_exited: bool
    """Its events are then final."""
    reads: int = 0
    last_read: float = 0

    @property
    def due(self) -> float | None:
        if self.has_exited:
            return self.since + _EXIT_DELAYS[self.reads] if self.reads < len(_EXIT_DELAYS) else None
        if not self.reads:
            return self.since + PATIENCE_SECONDS
        return self.last_read + min(_MAX_INTERVAL_SECONDS, max(PATIENCE_SECONDS, (self.last_read - self.since) / 2))


class EventReader:
    def __init__(self, client: Client, enqueue: Callable[[ServingKey], None]) -> None:
        self._client, self._enqueue = client, enqueue
        self._inquiries: dict[ServingKey, tuple[Outcomes, dict[str, _Inquiry]]] = {}
        self._queue: WorkQueue[ServingKey] = WorkQueue(self._read_next, _READERS, tenant=lambda key: key[0])
        self._was_refused = False

    async def run(self) -> None:
        await self._queue.run()

    def ask(self, key: ServingKey, outcomes: Outcomes, unready: Collection[str], exited: Collection[str]) -> None:
        """Replaces the pods, given by uid, whose events this ModelServing wants in its outcomes."""
        _, before = self._inquiries.pop(key, (None, {}))
        wanted = dict.fromkeys(unready, False) | dict.fromkeys(exited, True)
        going_on = {uid: each for uid, each in before.items() if wanted.get(uid) == each.has_exited}
        inquiries = {uid: going_on.get(uid) or _Inquiry(time.monotonic(), wanted[uid]) for uid in wanted}
        outcomes.pod_events = {uid: events for uid, events in outcomes.pod_events.items() if uid in wanted}
        if inquiries:
            self._inquiries[key] = outcomes, inquiries
        if len(going_on) < len(inquiries):
            self._queue.add(key)

    def forget(self, key: ServingKey) -> None:
        self._inquiries.pop(key, None)

    async def _read_next(self, key: ServingKey) -> Result:
        if key not in self._inquiries:
            return Result()
        outcomes, inquiries = self._inquiries[key]
        due, uid = min(((each.due, uid) for uid, each in inquiries.items() if each.due is not None), default=(0.0, ""))
        if not uid or due > time.monotonic():
            return Result(again_in=due - time.monotonic() if uid else None)
        inquiries[uid].reads, inquiries[uid].last_read = inquiries[uid].reads + 1, time.monotonic()
        events = await self._list(key[0], uid)
        if events is not None and events != outcomes.pod_events.get(uid):
            # A new mapping, since a plan on another thread may be reading the old one.
            outcomes.pod_events = {**outcomes.pod_events, uid: events}
            self._enqueue(key)
        await asyncio.sleep(_REST_SECONDS)
        return Result(again_in=0)

    async def _list(self, namespace: str, uid: str) -> list[Object] | None:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return essentials(await self._client.list(EVENT, namespace, events_of(uid)))
        except (ApiError, TimeoutError) as error:
            if isinstance(error, ApiError) and error.status == 403 and not self._was_refused:
                self._was_refused = True
                log.warning("causes that only pods' events give are left out of statuses: %s", error)
            return None
