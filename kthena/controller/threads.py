"""Work that must neither hold up the event loop nor be held up by it. The threads are daemons, and never delay exit."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

_T = TypeVar("_T")


def in_thread(work: Callable[[], _T], name: str) -> Future[_T]:
    """The future cannot be cancelled, as a thread cannot be stopped."""
    outcome = Future[_T]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return outcome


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
