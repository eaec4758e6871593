"""How tenants share the workers and the requests."""

import asyncio
import random

import pytest

from kthena.client import shares
from kthena.client.queue import Result, WorkQueue
from kthena.client.shares import Shares


def test_tenants_take_turns_however_much_each_has_waiting():
    async def scenario():
        limit, order = Shares(1), []

        async def work(tenant):
            async with limit.slot(tenant):
                order.append(tenant)
                await asyncio.sleep(0)

        await asyncio.gather(*map(work, "aaaaabbc"))
        return "".join(order)

    assert asyncio.run(scenario()) == "aabcabaa"


def test_a_member_that_has_had_its_turn_waits_for_those_that_have_not_even_if_they_ask_later():
    async def scenario():
        limit, order, later = Shares(1), [], []

        async def work(member, turns=1):
            for _ in range(turns):
                async with limit.slot("tenant", member):
                    order.append(member)
                    if member == "c":
                        later.append(asyncio.create_task(work("d")))
                    await asyncio.sleep(0)

        await asyncio.gather(work("-"), work("a", 3), work("b", 2), work("c"))
        await asyncio.gather(*later)
        return "".join(order)

    assert asyncio.run(scenario()) == "-abcdaba"


def test_slots_that_hang_stop_counting_against_others_but_not_against_their_tenant(monkeypatch):
    monkeypatch.setattr(shares, "SLOW_SECONDS", 0.01)

    async def scenario():
        limit, entered = Shares(3), []

        async def hang(tenant):
            async with limit.slot(tenant):
                entered.append(tenant)
                await asyncio.Future()

        hanging = [asyncio.create_task(hang(tenant)) for tenant in "a" * 10]
        await asyncio.sleep(0)
        for _ in range(5):
            async with limit.slot("b"):
                assert limit.is_crowded("a") and not limit.is_crowded("b")
        return entered, len(hanging)

    assert asyncio.run(scenario()) == (["a"] * 3, 10)


@pytest.mark.parametrize("seed", range(20))
def test_no_slot_is_lost_or_made_up_whenever_work_is_cancelled(seed, monkeypatch):
    monkeypatch.setattr(shares, "SLOW_SECONDS", 600)
    rng = random.Random(seed)

    async def scenario():
        limit, inside, most = Shares(4), set(), []

        async def work(tenant, steps):
            async with limit.slot(tenant):
                inside.add(me := object())
                most.append(len(inside))
                try:
                    for _ in range(steps):
                        await asyncio.sleep(0)
                finally:
                    inside.remove(me)

        tasks = [asyncio.create_task(work(rng.randrange(5), rng.randrange(4))) for _ in range(100)]
        for task in rng.sample(tasks, 50):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait(tasks)
        most.clear()
        await asyncio.gather(*(work(0, 3) for _ in range(10)))
        return max(most)

    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == 4


def test_a_fresh_request_does_not_wait_behind_the_backlog_from_before_the_start():
    async def scenario():
        order, done = [], asyncio.Event()

        async def work(key):
            order.append(key)
            if len(order) == 1:
                queue.add(("a", 0))
            if len(order) == 21:
                done.set()
            return Result()

        queue = WorkQueue(work, workers=1, tenant=lambda key: key[0])
        for key in [("b", 0), *(("a", index) for index in range(20))]:
            queue.add(key)
        running = asyncio.create_task(queue.run())
        await done.wait()
        running.cancel()
        return order

    order = asyncio.run(scenario())

    assert order[0] == ("a", 19) and set(order[1:3]) == {("a", 0), ("b", 0)} and len(set(order)) == 21


def test_when_everyone_hangs_there_is_a_ceiling(monkeypatch):
    monkeypatch.setattr(shares, "SLOW_SECONDS", 0)

    async def scenario():
        limit, entered = Shares(2), []

        async def hang(tenant):
            async with limit.slot(tenant):
                entered.append(tenant)
                await asyncio.Future()

        hanging = [asyncio.create_task(hang(tenant % 100)) for tenant in range(300)]
        for _ in range(200):
            await asyncio.sleep(0)
        return len(entered), len(hanging)

    assert asyncio.run(scenario()) == (32, 300)
