"""Work that must neither hold up the event loop nor be held up by it. The threads are daemons, and never delay exit."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
_Inbox = SimpleQueue[Callable[[], None]]

# Starting a thread costs a tenth of a small plan, so a few are kept. `ThreadPoolExecutor`'s would delay exit.
_MAX_IDLE = 4
_idle: list[_Inbox] = []


def in_thread(work: Callable[[], _T], name: str) -> Future[_T]:
    """The future cannot be cancelled, as a thread cannot be stopped."""
    outcome = Future[_T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        threading.current_thread().name = name
        try:
            # The context variables that one tenant's hook has set must not reach the next.
            outcome.set_result(Context().run(work))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        threading.Thread(target=_serve, args=(inbox := _Inbox(),), daemon=True).start()
    inbox.put(run)
    return outcome


def _serve(inbox: _Inbox) -> None:
    inbox.get()()
    while len(_idle) < _MAX_IDLE:
        _idle.append(inbox)
        inbox.get()()


async def on_own_loop(work: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
    """Runs `work` on an event loop of its own. Cancelling this cancels the work, and waits for its end."""
    stop = Future[None]()

    async def run() -> None:
        task = asyncio.create_task(work())
        asyncio.wrap_future(stop).add_done_callback(lambda _: task.cancel())
        with suppress(asyncio.CancelledError):
            await task

    ended = asyncio.wrap_future(in_thread(lambda: asyncio.run(run()), name))
    try:
        await asyncio.shield(ended)
    except asyncio.CancelledError:
        stop.set_result(None)
        await ended
        raise
