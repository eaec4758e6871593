"""Runs the hooks that do I/O, each call on a thread of its own.

A thread cannot be stopped, so a call that has run out of time keeps its slot until it returns. Slots are counted for
each ModelServing and plugin, so a hook that hangs starves nobody else, and for each namespace, so that none can use up
the process's files. The threads are daemons and never hold up exit.
"""

import asyncio
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kthena.controller.caches import waits_on
from kthena.controller.readers import ServingKey
from kthena.plan.actions import HookCall
from kthena.plugins.instance import HookError
from kthena.state.snapshot import CallId, Outcome, Outcomes

log = logging.getLogger(__name__)

SLOTS = 8
# Calls with a deadline of their own mostly wait, and a rollout may drain many pods at once.
SLOTS_WITH_DEADLINE = 256
_NAMESPACE_SLOTS = 1024
# An async call holds about four files, so a namespace that fills all five hooks still leaves a third of them.
_FILES_PER_NAMESPACE_SLOT = 32
DEFAULT_TIMEOUT_SECONDS = 60.0
_Lane = tuple[ServingKey, str]
"""A ModelServing and a plugin."""


@dataclass
class _Running:
    calls: dict[CallId, str] = field(default_factory=dict)
    """Each with its hook."""
    in_time: dict[CallId, str] = field(default_factory=dict)
    """Those of them that have not run out of time."""
    abandon: dict[CallId, Callable[[], None]] = field(default_factory=dict)
    """For those with a deadline of their own: how to end them early."""
    backlog: deque[HookCall] = field(default_factory=deque)
    """Best-effort calls, of which the first is running."""


class HookRunner:
    def __init__(
        self,
        clock: Callable[[], float],
        enqueue: Callable[[ServingKey], None],
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._clock, self._enqueue, self._timeout = clock, enqueue, timeout
        self._running: dict[_Lane, _Running] = {}
        self._namespace_slots = min(_NAMESPACE_SLOTS, os.sysconf("SC_OPEN_MAX") // _FILES_PER_NAMESPACE_SLOT)
        self._taken = Counter[tuple[str, str]]()
        self._waiting: dict[tuple[str, str], set[ServingKey]] = {}
        """Both are by namespace and hook."""

    def start(self, key: ServingKey, outcomes: Outcomes, calls: Sequence[HookCall], planned_at: float) -> None:
        """Starts those that have a free slot. Each ending asks for a new plan, which offers the rest again."""
        # First tries before retries, so that a few failing pods cannot keep the others waiting.
        for wanted in sorted(calls, key=lambda each: each.id in outcomes.hooks):
            if wanted.id in outcomes.hooks and outcomes.hooks[wanted.id].at > planned_at:
                # It has ended since the plan's snapshot, and the next plan will see how.
                continue
            hook = wanted.call.hook
            if self._taken[key[0], hook] >= self._namespace_slots:
                self._waiting.setdefault((key[0], hook), set()).add(key)
                continue
            running = self._running.setdefault((key, wanted.call.instance.name), _Running())
            slots = SLOTS_WITH_DEADLINE if wanted.deadline else SLOTS
            if Counter(running.calls.values())[hook] >= slots or wanted.id in running.calls:
                continue
            # One plugin's hooks on one pod take turns, or a registration could overtake the removal before it.
            if not any(about == wanted.id[0] and other != hook for (about, _), other in running.in_time.items()):
                self._start_planned(key, outcomes, wanted)

    def _start_planned(self, key: ServingKey, outcomes: Outcomes, wanted: HookCall) -> None:
        failures = 1 + (outcomes.hooks[wanted.id].failures if wanted.id in outcomes.hooks else 0)

        def note(value: Any, error: HookError | None) -> None:
            now = self._clock()
            failed = error and Outcome(now, None, str(error), failures, error.reason)
            outcomes.hooks[wanted.id] = failed or Outcome(now, value)
            self._enqueue(key)

        self._launch(key, wanted, note, logs=failures == 1)

    def abandon(self, key: ServingKey, wanted: Collection[CallId]) -> None:
        """Cuts short the other calls that have a deadline, as when their unit has been taken back or stopped."""
        for running in [each for lane, each in self._running.items() if lane[0] == key]:
            for call_id in running.abandon.keys() - wanted:
                running.abandon.pop(call_id)()

    def offer(self, key: ServingKey, calls: Iterable[HookCall], *, backlog: int | None = None) -> None:
        """Tries each call once, one after another for each plugin. Those beyond the `backlog` are dropped."""
        for wanted in calls:
            running = self._running.setdefault((key, wanted.call.instance.name), _Running())
            if backlog is None or len(running.backlog) < backlog:
                running.backlog.append(wanted)
                if len(running.backlog) == 1:
                    self._start_offered(key, running)

    def _start_offered(self, key: ServingKey, running: _Running) -> None:
        # Each try gets an id of its own, as a call that has timed out may still be running.
        wanted = running.backlog[0]
        wanted = running.backlog[0] = wanted._replace(id=(wanted.id[0], f"offer {time.monotonic_ns()}"))
        hook = wanted.call.hook
        if Counter(running.calls.values())[hook] >= SLOTS or self._taken[key[0], hook] >= self._namespace_slots:
            running.backlog.clear()
            if not running.calls:
                del self._running[key, wanted.call.instance.name]
            return

        def go_on(*_: object) -> None:
            if running.backlog and running.backlog[0] is wanted:
                running.backlog.popleft()
                if running.backlog:
                    self._start_offered(key, running)

        self._launch(key, wanted, go_on, logs=True)

    def _launch(
        self, key: ServingKey, wanted: HookCall, note: Callable[[Any, HookError | None], None], *, logs: bool
    ) -> None:
        """`note` is called when the time is up, and when the call ends."""
        loop, call, lane = asyncio.get_running_loop(), wanted.call, (key, wanted.call.instance.name)
        running, limit = self._running[lane], self._timeout
        if wanted.deadline is not None:
            limit = max(0.0, wanted.deadline - self._clock())
        too_slow = TimeoutError(
            "it was still running at its deadline" if wanted.deadline else f"no answer within {limit:g} s"
        )

        def time_out() -> None:
            del running.in_time[wanted.id]
            note(None, HookError(lane[1], call.hook, too_slow))

        timer, unwanted = loop.call_later(limit, time_out), Future[None]()

        def finish(value: Any, error: HookError | None) -> None:
            timer.cancel()
            del running.calls[wanted.id]
            running.in_time.pop(wanted.id, None)
            running.abandon.pop(wanted.id, None)
            self._free(key[0], call.hook)
            note(value, error)
            if not (running.calls or running.backlog):
                self._running.pop(lane, None)

        def abandon() -> None:
            """A coroutine is cancelled. A plain function cannot be, and gets the usual time limit from now."""
            nonlocal timer
            unwanted.set_result(None)
            if wanted.id in running.in_time and timer.when() > loop.time() + self._timeout:
                timer.cancel()
                timer = loop.call_later(self._timeout, time_out)

        def on_loop(function: Callable[..., object], *arguments: object) -> None:
            # The loop is closed if the controller has stopped meanwhile.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(function, *arguments)

        def work() -> None:
            value, error = None, None
            waits_on.set(loop)
            try:
                value = call.run(lambda result: asyncio.run(_within(limit, result, too_slow, unwanted)))
            except HookError as failure:
                if logs:
                    log.warning("%s/%s: %s: %s", *key, wanted.subject, failure.for_log())
                error = failure
            except asyncio.CancelledError as failure:
                error = HookError(lane[1], call.hook, failure)
            on_loop(finish, value, error)

        running.calls[wanted.id] = running.in_time[wanted.id] = call.hook
        self._taken[key[0], call.hook] += 1
        if wanted.deadline is not None:
            running.abandon[wanted.id] = abandon
        threading.Thread(target=work, name=f"{lane[1]}.{call.hook}", daemon=True).start()

    def _free(self, namespace: str, hook: str) -> None:
        self._taken[namespace, hook] -= 1
        if not self._taken[namespace, hook]:
            del self._taken[namespace, hook]
        for key in self._waiting.pop((namespace, hook), ()):
            self._enqueue(key)


async def _within(seconds: float, result: Awaitable[Any], too_slow: TimeoutError, unwanted: Future[None]) -> Any:
    task = asyncio.ensure_future(result)
    asyncio.wrap_future(unwanted).add_done_callback(lambda _: task.cancel())
    try:
        async with asyncio.timeout(seconds) as limit:
            return await task
    except TimeoutError:
        if limit.expired():
            raise too_slow from None
        raise
