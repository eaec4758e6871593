"""Runs the hooks that do I/O, each call on a thread of its own.

A thread cannot be stopped, so a call that has run out of time keeps its slot until it returns. Slots are counted for
each ModelServing and plugin, so a hook that hangs starves nobody else. The threads are daemons and never hold up exit.
"""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from kthena.controller.caches import NotSynced, ServingKey
from kthena.plan.actions import HookCall
from kthena.plan.memo import Memo, Outcome
from kthena.plugins.instance import HookError

log = logging.getLogger(__name__)

SLOTS = 8
DEFAULT_TIMEOUT_SECONDS = 60.0


class HookRunner:
    def __init__(self, enqueue: Callable[[ServingKey], None], timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self._enqueue, self._timeout = enqueue, timeout
        self._running: dict[tuple[ServingKey, str], set[tuple[str, str]]] = {}

    def start(self, key: ServingKey, memo: Memo, calls: Sequence[HookCall]) -> None:
        """Starts those that have a free slot. Each ending asks for a new plan, which offers the rest again."""
        # First tries before retries, so that a few failing pods cannot keep the others waiting.
        for call in sorted(calls, key=lambda call: call.id in memo.outcomes):
            running = self._running.setdefault((key, call.instance.name), set())
            if len(running) < SLOTS and call.id not in running:
                running.add(call.id)
                self._launch(key, memo, call)

    def _launch(self, key: ServingKey, memo: Memo, call: HookCall) -> None:
        loop = asyncio.get_running_loop()
        failures = 1 + (memo.outcomes[call.id].failures if call.id in memo.outcomes else 0)
        too_slow = str(HookError(call.instance.name, call.hook, TimeoutError(f"no answer within {self._timeout:g} s")))

        def note(value: Any, error: str | None) -> None:
            memo.outcomes[call.id] = Outcome(time.time(), value, error, failures if error else 0)
            self._enqueue(key)

        def finish(value: Any, error: str | None) -> None:
            timer.cancel()
            running = self._running[key, call.instance.name]
            running.discard(call.id)
            if not running:
                del self._running[key, call.instance.name]
            note(value, error)

        def work() -> None:
            value, error = None, None
            try:
                with call.instance.guard(call.hook):
                    result = call.instance.start(call.hook, **call.arguments())
                    value = call.check(asyncio.run(self._awaited(result)) if inspect.isawaitable(result) else result)
            except HookError as failure:
                if failures == 1:
                    log.warning("%s/%s: %s: %s", *key, call.subject, failure.for_log())
                error = str(failure)
            except (NotSynced, asyncio.CancelledError) as failure:
                error = str(HookError(call.instance.name, call.hook, failure))
            # The loop is closed if the controller has stopped meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(finish, value, error)

        timer = loop.call_later(self._timeout, note, None, too_slow)
        threading.Thread(target=work, name=f"{call.instance.name}.{call.hook}", daemon=True).start()

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await result
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"no answer within {self._timeout:g} s") from None
            raise
