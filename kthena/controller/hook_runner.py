"""Runs the hooks that do I/O, each call on a thread of its own.

A thread cannot be stopped, so a call that has run out of time keeps its slot until it returns. Slots are counted for
each ModelServing and plugin, so a hook that hangs starves nobody else. The threads are daemons and never hold up exit.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from kthena.controller.caches import Caches, NotSynced, ServingKey
from kthena.plan.actions import HookCall
from kthena.plugins.instance import HookError
from kthena.state.snapshot import CallId, Outcome, Outcomes

log = logging.getLogger(__name__)

SLOTS = 8
DEFAULT_TIMEOUT_SECONDS = 60.0


class HookRunner:
    def __init__(
        self, caches: Caches, enqueue: Callable[[ServingKey], None], timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        self._caches, self._enqueue, self._timeout = caches, enqueue, timeout
        self._running: dict[tuple[ServingKey, str], set[CallId]] = {}

    def start(self, key: ServingKey, outcomes: Outcomes, calls: Sequence[HookCall]) -> None:
        """Starts those that have a free slot. Each ending asks for a new plan, which offers the rest again."""
        # First tries before retries, so that a few failing pods cannot keep the others waiting.
        for wanted in sorted(calls, key=lambda each: each.id in outcomes.hooks):
            running = self._running.setdefault((key, wanted.call.instance.name), set())
            if len(running) < SLOTS and wanted.id not in running:
                running.add(wanted.id)
                self._launch(key, outcomes, wanted)

    def _launch(self, key: ServingKey, outcomes: Outcomes, wanted: HookCall) -> None:
        loop, call, plugin = asyncio.get_running_loop(), wanted.call, wanted.call.instance.name
        failures = 1 + (outcomes.hooks[wanted.id].failures if wanted.id in outcomes.hooks else 0)
        too_slow = str(HookError(plugin, call.hook, TimeoutError(f"no answer within {self._timeout:g} s")))

        def note(value: Any, error: str | None) -> None:
            outcomes.hooks[wanted.id] = Outcome(time.time(), value, error, failures if error else 0)
            self._enqueue(key)

        def finish(value: Any, error: str | None) -> None:
            timer.cancel()
            running = self._running[key, plugin]
            running.discard(wanted.id)
            if not running:
                del self._running[key, plugin]
            note(value, error)

        def on_loop(function: Callable[..., object], *arguments: object) -> None:
            # The loop is closed if the controller has stopped meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(function, *arguments)

        def work() -> None:
            value, error = None, None
            try:
                value = call.run(lambda result: asyncio.run(self._awaited(result)))
            except HookError as failure:
                if failures == 1:
                    log.warning("%s/%s: %s: %s", *key, wanted.subject, failure.for_log())
                error = str(failure)
            except NotSynced as missing:
                on_loop(self._caches.start, missing.watch)
                error = f"plugin {plugin!r} waits for the list of {missing.watch.kind.resource}"
            except asyncio.CancelledError as failure:
                error = str(HookError(plugin, call.hook, failure))
            on_loop(finish, value, error)

        timer = loop.call_later(self._timeout, note, None, too_slow)
        threading.Thread(target=work, name=f"{plugin}.{call.hook}", daemon=True).start()

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await result
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"no answer within {self._timeout:g} s") from None
            raise
