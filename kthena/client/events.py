"""Writes Events: merged when they repeat, rate-limited for each object, and never a reason to fail."""

import logging
import secrets
import time
from collections import OrderedDict, deque
from dataclasses import dataclass

from kthena.client.client import ApiError, Client
from kthena.client.queue import Result, WorkQueue
from kthena.k8s.kinds import EVENT
from kthena.k8s.objects import Object
from kthena.k8s.times import format_time

log = logging.getLogger(__name__)

# client-go's burst. Normal events and warnings have a bucket each, so that a busy rollout cannot hide a warning.
BURST = 25
REFILL_SECONDS = 10
_REMEMBERED = 4096
_MAX_MESSAGE = 2048
_WRITERS = 2
_MAX_WAITING = 1000
"""In one namespace."""
_AT_ONE_TURN = 10


@dataclass
class _Series:
    name: str
    count: int = 0


class Recorder:
    def __init__(self, client: Client, component: str) -> None:
        self._client, self._component = client, component
        self._buckets: OrderedDict[tuple[str, str], tuple[float, float]] = OrderedDict()
        self._series: OrderedDict[tuple[str, str, str], _Series] = OrderedDict()
        self._waiting: dict[str, deque[tuple[Object, str, str, str]]] = {}
        self._queue: WorkQueue[str] = WorkQueue(self._write_waiting, _WRITERS)

    def emit(self, about: Object, event_type: str, reason: str, message: str) -> None:
        """Queues an event, unless this object or its namespace has had too many."""
        namespace, message = about["metadata"]["namespace"], message[:_MAX_MESSAGE]
        has_room = len(self._waiting.get(namespace, ())) < _MAX_WAITING
        if has_room and self._take_token(about["metadata"]["uid"], event_type):
            self._waiting.setdefault(namespace, deque()).append((_reference(about), event_type, reason, message))
            self._queue.add(namespace)

    async def emit_now(self, about: Object, event_type: str, reason: str, message: str) -> None:
        """Writes an event before returning. Only its repeats are limited."""
        uid, message = about["metadata"]["uid"], message[:_MAX_MESSAGE]
        if (uid, reason, message) not in self._series or self._take_token(uid, event_type):
            await self._write(_reference(about), event_type, reason, message)

    async def run(self) -> None:
        await self._queue.run()

    async def _write_waiting(self, namespace: str) -> Result:
        waiting = self._waiting.get(namespace, deque())
        for _ in range(min(len(waiting), _AT_ONE_TURN)):
            await self._write(*waiting.popleft())
        if not waiting:
            self._waiting.pop(namespace, None)
        return Result(again_in=0 if waiting else None)

    def _take_token(self, uid: str, event_type: str) -> bool:
        now = time.monotonic()
        tokens, then = self._buckets.pop((uid, event_type), (BURST, now))
        tokens = min(BURST, tokens + (now - then) / REFILL_SECONDS)
        self._buckets[uid, event_type] = (tokens - (tokens >= 1), now)
        if len(self._buckets) > _REMEMBERED:
            self._buckets.popitem(last=False)
        return tokens >= 1

    async def _write(self, reference: Object, event_type: str, reason: str, message: str) -> None:
        key, namespace = (reference["uid"], reason, message), reference["namespace"]
        now = format_time(self._client.clock())
        series = self._series.setdefault(
            key, _Series(f"{reference['name'][:200]}.{time.time_ns():x}{secrets.token_hex(2)}")
        )
        series.count += 1
        if len(self._series) > _REMEMBERED:
            self._series.popitem(last=False)
        seen = {"count": series.count, "lastTimestamp": now}
        event = {
            "metadata": {"name": series.name},
            "involvedObject": reference,
            "type": event_type,
            "reason": reason,
            "message": message,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": now,
        }
        try:
            if series.count == 1 or not await self._repeat(namespace, series.name, seen):
                await self._client.create(EVENT, namespace, event | seen)
        except ApiError as error:
            log.info("dropped the event %s on %s/%s: %s", reason, namespace, reference["name"], error)

    async def _repeat(self, namespace: str, name: str, seen: Object) -> bool:
        try:
            await self._client.patch(EVENT, namespace, name, seen)
        except ApiError as error:
            # Events expire after an hour.
            if error.status != 404:
                raise
            return False
        return True


def _reference(obj: Object) -> Object:
    return {"apiVersion": obj["apiVersion"], "kind": obj["kind"]} | {
        key: obj["metadata"][key] for key in ("name", "namespace", "uid")
    }
