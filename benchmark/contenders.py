"""The three that are timed. Each is a process of its own, and is asked for the same things."""

import asyncio
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmark import workload
from benchmark.rig import FEATURE_GATE, Rig
from benchmark.workload import GROUP_PODS, NAMESPACE
from kthena import MODEL_SERVING, Kind
from kthena.k8s.objects import Object
from kthena.sandbox.control_plane import CONTROLLER_USER
from kthena.sandbox.processes import Process

PROJECT = Path(__file__).parent.parent
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets")


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class Contender:
    """A workload is some names, each with that many groups."""

    makes_companions = True

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.kubeconfig = rig.plane.kubeconfig(CONTROLLER_USER)

    async def start(self) -> None:
        raise NotImplementedError

    async def stop(self) -> None:
        raise NotImplementedError

    async def prepare(self, names: Sequence[str], groups: int, image: str) -> None:
        """Whatever is not to be timed."""
        raise NotImplementedError

    async def create(self) -> None:
        raise NotImplementedError

    async def roll(self) -> None:
        raise NotImplementedError


class Floor(Contender):
    async def start(self) -> None:
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-m", "benchmark.floor", self.kubeconfig)
        self._process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, cwd=PROJECT)

    async def stop(self) -> None:
        self._process.kill()
        await self._process.wait()

    async def ask(self, *command: Any) -> None:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps(command).encode() + b"\n")
        if not await self._process.stdout.readline():
            raise RuntimeError(f"the floor's process ended during {command[0]}")

    async def prepare(self, names: Sequence[str], groups: int, image: str) -> None:
        await self.ask("prepare", [f"{name}-{index}" for name in names for index in range(groups)], image)

    async def create(self) -> None:
        await self.ask("create")

    async def roll(self) -> None:
        await self.ask("roll")


class Controller(Contender):
    """Ours, or any command that takes `--kubeconfig`."""

    kind = MODEL_SERVING

    def __init__(self, rig: Rig, command: Sequence[str | Path], plugins: Sequence[Object] = ()) -> None:
        super().__init__(rig)
        self._command, self._plugins = command, plugins

    async def start(self) -> None:
        command = [*self._command, f"--kubeconfig={self.kubeconfig}"]
        self.process = Process(f"contender-{id(self)}", command, self.rig.plane.folder, cwd=PROJECT)

    async def stop(self) -> None:
        if self.process.exit_code is not None:
            raise self.process.failure(f"exited with code {self.process.exit_code}")
        self.process.stop(kill=True)

    def manifest(self, name: str, groups: int, image: str) -> Object:
        return workload.model_serving(name, groups, image, self._plugins)

    async def prepare(self, names: Sequence[str], groups: int, image: str) -> None:
        self._manifests = [self.manifest(name, groups, image) for name in names]

    async def create(self) -> None:
        await asyncio.gather(*(self.rig.client.create(self.kind, NAMESPACE, each) for each in self._manifests))

    async def roll(self) -> None:
        for each in self._manifests:
            await self.rig.client.patch(self.kind, NAMESPACE, each["metadata"]["name"], {"spec": each["spec"]})

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process)

    def peak_mib(self) -> float:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


class StatefulSets(Controller):
    """Kubernetes' own controller, with its rate limit lifted. It makes the pods and nothing around them."""

    kind, makes_companions = STATEFUL_SET, False

    def __init__(self, rig: Rig) -> None:
        flags = ("--controllers=statefulset", "--secure-port=0", "--leader-elect=false", FEATURE_GATE)
        unlimited = ("--kube-api-qps=100000", "--kube-api-burst=100000", "--concurrent-statefulset-syncs=16")
        super().__init__(rig, [rig.plane.binaries["kube-controller-manager"], *flags, *unlimited])

    def manifest(self, name: str, groups: int, image: str) -> Object:
        return workload.stateful_set(name, groups * GROUP_PODS, image)
