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


def test_a_key_that_has_had_its_turn_waits_for_a_later_one_of_its_tenant(monkeypatch):
    monkeypatch.setattr(queue, "GATHER_SECONDS", 0)

    async def scenario():
        order, done = [], asyncio.Event()

        async def work(key):
            order.append(key)
            for each in {"-": "abc", "b": "ad"}.get(key, ""):
                work_queue.add(each)
            # Until those have joined the line.
            for _ in range(10):
                await asyncio.sleep(0)
            if len(order) == 6:
                done.set()
            return Result()

        work_queue = WorkQueue(work, workers=1, tenant=lambda _: "tenant")
        running = asyncio.create_task(work_queue.run())
        work_queue.add("-")
        await asyncio.wait_for(done.wait(), 5)
        running.cancel()
        return "".join(order)

    assert asyncio.run(scenario()) == "-abcda"
