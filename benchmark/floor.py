"""The floor: the controller's writes, from a loop that decides nothing. It takes one command a line, in JSON."""

import asyncio
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable

import aiohttp
import orjson
import uvloop

from benchmark.workload import NAMESPACE, POD_GROUP, SERVICE, group_objects
from kthena.client.credentials import Credentials
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object, find_condition

CONCURRENCY = 16
_KINDS = {kind.kind: kind for kind in (POD, SERVICE, POD_GROUP)}
Group = list[tuple[str, str, bytes]]


class Floor:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._slots = asyncio.Semaphore(CONCURRENCY)
        self._seen: defaultdict[tuple[str, str], asyncio.Event] = defaultdict(asyncio.Event)

    async def _send(self, method: str, path: str, body: bytes | None = None) -> None:
        async with self._slots, self._session.request(method, path, data=body) as response:
            await response.read()
            response.raise_for_status()

    async def create(self, groups: list[Group]) -> None:
        objects = (each for group in groups for each in group)

        async def work() -> None:
            for kind, _, body in objects:
                await self._send("POST", _KINDS[kind].path(NAMESPACE) + "?fieldValidation=Strict", body)

        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))

    async def roll(self, groups: list[Group]) -> None:
        budget = asyncio.Semaphore(max(1, len(groups) // 4))

        async def until_ready(group: Group) -> None:
            async with budget:
                await self._replace(group)
                await self._until("ready", group)

        self._seen.clear()
        await asyncio.gather(*map(until_ready, groups))

    async def _replace(self, group: Group) -> None:
        await asyncio.gather(*(self._send("DELETE", _KINDS[kind].path(NAMESPACE, name)) for kind, name, _ in group))
        await self._until("gone", group)
        await self.create([group])

    async def _until(self, state: str, group: Group) -> None:
        for name in (name for kind, name, _ in group if kind == POD.kind):
            await self._seen[state, name].wait()

    async def watch(self, started: Callable[[], None]) -> None:
        async with self._session.get(POD.path(NAMESPACE), params={"limit": "1"}) as response:
            version = orjson.loads(await response.read())["metadata"]["resourceVersion"]
        # The server ends a watch that falls behind for a moment.
        while True:
            params = {"watch": "1", "resourceVersion": version}
            async with self._session.get(POD.path(NAMESPACE), params=params) as response:
                started()
                async for line in response.content:
                    event = orjson.loads(line)
                    version = event["object"]["metadata"]["resourceVersion"]
                    self._note(event["type"], event["object"])

    def _note(self, change: str, pod: Object) -> None:
        name = pod["metadata"]["name"]
        if change == "DELETED":
            self._seen["gone", name].set()
        elif self._seen["gone", name].is_set() and find_condition(pod, "Ready"):
            self._seen["ready", name].set()

    async def list_pods(self) -> None:
        params = {"limit": "500"}
        while True:
            async with self._session.get(POD.path(NAMESPACE), params=params) as response:
                params["continue"] = orjson.loads(await response.read())["metadata"].get("continue", "")
            if not params["continue"]:
                return


def _give_up(watching: asyncio.Task[None]) -> None:
    """Without its watch the floor would wait for ever."""
    if not watching.cancelled():
        print(f"the floor's watch failed: {watching.exception()!r}", file=sys.stderr)
        os._exit(1)


async def main(kubeconfig: str) -> None:
    access = await Credentials(kubeconfig).access()
    headers = {
        "Authorization": access.authorization or "",
        "Content-Type": "application/json",
        "Accept-Encoding": "identity",
    }
    connector = aiohttp.TCPConnector(ssl=access.tls)
    async with aiohttp.ClientSession(
        access.server, connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()
    ) as session:
        floor, groups, watching = Floor(session), list[Group](), None
        while line := await asyncio.to_thread(sys.stdin.readline):
            command, *arguments = json.loads(line)
            if command == "prepare":
                groups = group_objects(*arguments)
            elif command == "watch" and watching is None:
                started = asyncio.Event()
                watching = asyncio.create_task(floor.watch(started.set))
                watching.add_done_callback(_give_up)
                await started.wait()
            elif command != "watch":
                await (floor.list_pods() if command == "list" else getattr(floor, command)(groups))
            print("done", flush=True)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
