"""The work queue."""

import asyncio

from kthena.client import queue
from kthena.client.queue import Result, WorkQueue


def test_keys_run_in_parallel_and_each_in_series_with_its_requests_folded():
    async def scenario():
        started, release = asyncio.Queue(), asyncio.Event()

        async def work(key):
            started.put_nowait(key)
            await release.wait()
            return Result()

        work_queue = WorkQueue(work, workers=4)
        running = asyncio.create_task(work_queue.run())
        work_queue.add("a")
        order = [await started.get()]
        for key in "aaab":
            work_queue.add(key)
        order.append(await started.get())
        release.set()
        order.append(await started.get())
        work_queue.add("last")
        order.append(await started.get())
        running.cancel()
        return order

    assert asyncio.run(scenario()) == ["a", "b", "a", "last"]


def test_a_crash_is_retried_with_growing_delays_and_a_success_resets_them(monkeypatch):
    monkeypatch.setattr(queue.random, "uniform", lambda low, high: low)
    outcomes = [None, True, True, False, True]

    async def scenario():
        loop, delays, done = asyncio.get_running_loop(), [], asyncio.Event()
        call_later = loop.call_later

        def at_once(delay, callback, *arguments):
            delays.extend([delay] if callback == work_queue.add else [])
            return call_later(0, callback, *arguments)

        async def work(key):
            if not outcomes:
                done.set()
                return Result()
            if (failed := outcomes.pop(0)) is None:
                raise RuntimeError
            return Result(failed, None if failed else 99)

        work_queue, loop.call_later = WorkQueue(work, workers=1), at_once
        running = asyncio.create_task(work_queue.run())
        work_queue.add("a")
        await done.wait()
        running.cancel()
        return delays

    assert asyncio.run(scenario()) == [0.25, 0.5, 1, 99, 0.25]
