"""What is measured. Each function is one run on a fresh control plane, and gives its figures by name."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from statistics import median
from typing import TypeVar

import aiohttp

from benchmark import workload
from benchmark.contenders import Contender, Controller, Floor, StatefulSets, cpu_seconds
from benchmark.rig import Rig, fresh_rig
from benchmark.workload import GROUP_PODS, NAMESPACE, NEW_IMAGE, OLD_IMAGE
from kthena import MODEL_SERVING
from kthena.k8s.kinds import POD
from kthena.sandbox.processes import free_port, kthena_command

Figures = dict[str, float]
Command = Sequence[str | Path]
_C = TypeVar("_C", bound=Contender)

SAMPLES = 7
REST_SECONDS = 3
_WRITES = ("create", "update", "patch", "delete", "deletecollection")


async def timed(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def bring(contender: Contender, verb: str, names: Sequence[str], groups: int, limit: float = 1800) -> float:
    """The seconds from asking until every pod is ready on the image, and every companion exists."""
    image, total = OLD_IMAGE if verb == "create" else NEW_IMAGE, len(names) * groups
    await contender.prepare(names, groups, image)
    wanted = {image: GROUP_PODS * total} | (
        {"Service": 2 * total, "PodGroup": total} if contender.makes_companions else {}
    )
    counts, family = contender.rig.counts, names[0].partition("-")[0]
    done = contender.rig.until(lambda: all(counts[family, key] == count for key, count in wanted.items()), limit)
    return await timed(asyncio.gather(getattr(contender, verb)(), done))


@asynccontextmanager
async def warmed_up(make: Callable[[Rig], _C]) -> AsyncIterator[_C]:
    async with fresh_rig() as rig:
        contender = make(rig)
        await contender.start()
        try:
            await bring(contender, "create", ["warm"], 8, limit=60)
            await rig.quiet(0.3)
            rig.plane.new_requests()
            yield contender
        finally:
            await contender.stop()


async def _until_replaced(rig: Rig, pods: Sequence[str], start: Awaitable[object], rest: float | None = None) -> float:
    """Afterwards it waits for `rest`, or else until the contender is quiet."""
    store = rig.stores[POD]
    old = {view.uid for name in pods if (view := store.get(NAMESPACE, name))}
    replaced = rig.until(
        lambda: all((view := store.get(NAMESPACE, name)) and view.uid not in old for name in pods), 300
    )
    started, starting = time.perf_counter(), asyncio.ensure_future(start)
    await replaced
    seconds = time.perf_counter() - started
    await starting
    await (rig.quiet(0.3) if rest is None else asyncio.sleep(rest))
    return seconds


def _role_pods(group: int, role: str, size: int, name: str = "llm") -> list[str]:
    return [f"{name}-{group}-{role}-0-{worker}" for worker in range(size)]


async def role_replaced(rig: Rig, name: str, group: int, rest: float | None = None) -> float:
    """The seconds from deleting a pod until all of its role replica has been made again."""
    role = _role_pods(group, "decode", 3, name)
    return await _until_replaced(rig, role, rig.client.delete(POD, NAMESPACE, role[1]), rest)


async def floor(pods: int) -> Figures:
    async with warmed_up(Floor) as bare:
        figures = {"up": await bring(bare, "create", ["llm"], pods // GROUP_PODS)}
        figures["list"] = median([await timed(bare.ask("list")) for _ in range(3)])
        await bare.ask("watch")
        figures["roll"] = await bring(bare, "roll", ["llm"], pods // GROUP_PODS)
        await bare.ask("prepare", ["llm-0"], NEW_IMAGE)
        group = [*_role_pods(0, "prefill", 2), *_role_pods(0, "decode", 3)]
        return figures | {"heal": median([await _until_replaced(bare.rig, group, bare.roll()) for _ in range(SAMPLES)])}


async def stateful_set(pods: int, limit: float) -> Figures:
    """A step that takes longer than the limit is given up, and has no figure."""
    figures = {"limit": limit}
    async with warmed_up(StatefulSets) as sets:
        with suppress(TimeoutError):
            figures["up"] = await bring(sets, "create", ["llm"], pods // GROUP_PODS, limit)
            figures["roll"] = await bring(sets, "roll", ["llm"], pods // GROUP_PODS, limit)
    return figures


async def _small_one(rig: Rig, name: str) -> float:
    creating = rig.client.create(MODEL_SERVING, NAMESPACE, workload.model_serving(name, 1, OLD_IMAGE))
    return await timed(asyncio.gather(creating, rig.until(lambda: rig.counts[name, POD.kind] == GROUP_PODS)))


async def _small_ones_meanwhile(rig: Rig, pods: int) -> list[float]:
    """Spread over the bring-up."""
    seconds = []
    for index in range(SAMPLES):
        threshold = pods * (index + 1) // (SAMPLES + 2)
        await rig.until(lambda: rig.counts["llm", POD.kind] >= threshold)  # noqa: B023
        seconds.append(await _small_one(rig, f"busy{index}"))
    return seconds


async def _cost_of_bring_up(subject: Controller, groups: int) -> Figures:
    await subject.rig.quiet()
    requests = len(subject.rig.plane.new_requests())
    await asyncio.sleep(REST_SECONDS)
    # The revision, the record and events count as requests, but not as objects.
    return {
        "requests": requests / (groups * (GROUP_PODS + 3)),
        "requests at rest": len(subject.rig.plane.new_requests()),
    }


async def controller(pods: int, command: Command | None, *, with_neighbours: bool) -> Figures:
    port, groups, figures = free_port(), pods // GROUP_PODS, Figures()
    ours = kthena_command("run", f"--metrics-port={port}")
    async with warmed_up(lambda rig: Controller(rig, command or ours)) as subject:
        rig = subject.rig
        if with_neighbours:
            idle = []
            for index in range(SAMPLES):
                idle.append(await _small_one(rig, f"idle{index}"))
                await rig.quiet(0.3)
            rig.plane.new_requests()
            up, busy = await asyncio.gather(bring(subject, "create", ["llm"], groups), _small_ones_meanwhile(rig, pods))
            figures |= {"up": up, "neighbour": median(busy) / median(idle)}
        else:
            figures["up"] = await bring(subject, "create", ["llm"], groups)
        figures |= await _cost_of_bring_up(subject, groups)
        figures["roll"] = await bring(subject, "roll", ["llm"], groups)
        await rig.quiet()
        heals = [await role_replaced(rig, "llm", group) for group in range(SAMPLES)]
        figures |= {"heal": median(heals), "memory": subject.peak_mib(), "cpu": subject.cpu_seconds()}
        await rig.quiet()
        await subject.stop()
        rig.plane.new_requests()
        await subject.start()
        figures |= {"restart": await timed(_until_ready(port))} if command is None else {}
        await asyncio.sleep(REST_SECONDS)
        await _until_idle(subject)
        await rig.quiet()
        figures["memory"] = max(figures["memory"], subject.peak_mib())
        figures["writes on restart"] = sum(each["verb"] in _WRITES for each in rig.plane.new_requests())
        if command is None:
            await subject.stop()
            figures["hand-over"] = await _hand_over(rig)
            await subject.start()
        return figures


async def _until_ready(port: int) -> None:
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session, asyncio.timeout(120):
        while True:
            await asyncio.sleep(0.05)
            with suppress(aiohttp.ClientError):
                async with session.get("/readyz", raise_for_status=True):
                    return


async def _until_idle(subject: Controller) -> None:
    cpu, deadline = 0.0, time.monotonic() + 120
    while cpu + 0.05 < (cpu := subject.cpu_seconds()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(REST_SECONDS)


async def many(make: Callable[[Rig], Contender], count: int, limit: float = 1800) -> Figures:
    async with warmed_up(make) as contender:
        before, started = contender.peak_mib() if isinstance(contender, Controller) else 0, time.perf_counter()
        try:
            figures = {"up": await bring(contender, "create", [f"many-{index}" for index in range(count)], 1, limit)}
        except TimeoutError:
            return {"limit": limit}
        if isinstance(contender, Controller) and contender.makes_companions:
            await contender.rig.until(lambda: contender.rig.counts["many", "reported"] == count, limit)
            figures["reported"] = time.perf_counter() - started
            figures |= await _cost_of_bring_up(contender, count) | {"memory": contender.peak_mib()}
            figures["added"] = figures["memory"] - before
            figures["each"] = figures["added"] * 1024 / count
        return figures


async def in_place(pods: int) -> Figures:
    async with warmed_up(lambda rig: Controller(rig, kthena_command("run"), [{"name": "in-place-update"}])) as subject:
        await bring(subject, "create", ["llm"], pods // GROUP_PODS)
        await subject.rig.quiet()
        return {"roll": await bring(subject, "roll", ["llm"], pods // GROUP_PODS)}


async def plugin_cpu(pods: int, plugins: int) -> Figures:
    """The controller's CPU for a bring-up and a rollout, against the API server's. That cancels the machine's speed."""
    command = kthena_command("run", workload.TRIVIAL_PLUGIN)
    async with warmed_up(lambda rig: Controller(rig, command, workload.trivial_chain(plugins))) as subject:
        server = subject.rig.plane.processes["kube-apiserver"]
        ours, servers = subject.cpu_seconds(), cpu_seconds(server)
        for verb in ("create", "roll"):
            await bring(subject, verb, ["llm"], pods // GROUP_PODS)
            await subject.rig.quiet(0.3)
        return {"cpu": (subject.cpu_seconds() - ours) / (cpu_seconds(server) - servers)}


async def _hand_over(rig: Rig) -> float:
    """The seconds from the leader's SIGTERM until the standby has replaced a pod that was lost just after."""
    leader, standby = (Controller(rig, kthena_command("run", "--leader-elect")) for _ in range(2))
    async with AsyncExitStack() as stack:
        for each, state in ((leader, "reconciling"), (standby, "standing by")):
            await each.start()
            stack.callback(each.process.stop, kill=True)
            await asyncio.to_thread(each.process.wait_until, lambda: state in each.process.output())  # noqa: B023
            await _until_idle(each)
        return await timed(asyncio.to_thread(leader.process.stop)) + await role_replaced(rig, "llm", SAMPLES)
