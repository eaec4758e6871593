"""Plugins that the shared controller loads with --plugin."""

import asyncio
import json
import time
from pathlib import Path
from typing import Any, Literal

from kthena import Condition, Drain, Kind, Live, Plugin, container, hookimpl, set_env

CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
SERVICE = Kind("v1", "Service", "services")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
SECRET = Kind("v1", "Secret", "secrets")
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets")
JOB = Kind("batch/v1", "Job", "jobs")
PRIORITY_CLASS = Kind("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", namespaced=False)


class Stamp(Plugin):
    """Shapes pods, and has a live field."""

    value: str = "default"
    note: Live[str] = ""
    numbers: list[float] = []

    @hookimpl
    def on_pod_create(self, pod):
        set_env(container(pod), "STAMP", self.value)


class Gate(Plugin):
    """A ready hook that logs its calls to `folder/calls`, and succeeds once `folder/open` exists."""

    folder: str
    closed: Literal["fail", "hang"] = "fail"

    @hookimpl
    def on_pod_ready(self, pod):
        with Path(self.folder, "calls").open("a") as calls:
            print(pod["metadata"]["name"], file=calls)
        while not Path(self.folder, "open").exists():
            if self.closed == "fail":
                raise ConnectionError("the gate is closed")
            time.sleep(0.1)


class AsyncGate(Plugin):
    folder: str

    @hookimpl
    async def on_pod_ready(self, ctx):
        await asyncio.to_thread(Path(self.folder, f"{ctx.group_name}-{ctx.role_id}-{ctx.worker_index}").touch)


class Flaky(Plugin):
    """Each hook raises while a file named after it is in `folder`."""

    folder: str

    def _maybe_fail(self, hook):
        if Path(self.folder, hook).exists():
            raise RuntimeError(f"{hook} is out of order")

    @hookimpl
    def on_pod_create(self, ctx):
        if ctx.group_index == 1 and not ctx.is_entry:
            self._maybe_fail("on_pod_create")

    @hookimpl
    def deletion_cost(self, ctx):
        self._maybe_fail("deletion_cost")
        return ctx.group_index


class Declare(Plugin):
    """Declares the objects in its config as companions."""

    writes = (CONFIG_MAP, SERVICE, DEPLOYMENT, SECRET, PRIORITY_CLASS)
    objects: list[dict[str, Any]] = []

    @hookimpl
    def serving_companions(self):
        return self.objects


class Redeclare(Declare):
    writes = replaceable = (SERVICE, STATEFUL_SET)


class RunJob(Plugin):
    """Declares a Job, whose image cannot be changed in place."""

    writes = (JOB,)
    image: Live[str]

    @hookimpl
    def serving_companions(self):
        pod = {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": self.image}]}}
        return [
            {"apiVersion": JOB.api_version, "kind": JOB.kind, "metadata": {"name": "job"}, "spec": {"template": pod}}
        ]


class RerunJob(RunJob):
    replaceable = (JOB,)


class Upgradable(Plugin):
    """Once `folder/upgraded` exists it acts as its next release would, and tells each pod the names of all roles."""

    folder: str

    @hookimpl
    def on_pod_create(self, pod, ctx):
        if Path(self.folder, "upgraded").exists():
            set_env(container(pod), "ROLES", ",".join(role.name for role in ctx.model_serving.spec.template.roles))


class Mirror(Plugin):
    """Reports a ConfigMap that it reads as a condition."""

    reads = (CONFIG_MAP,)

    @hookimpl
    def status_conditions(self, ctx):
        source = ctx.cluster.get(CONFIG_MAP, "source")
        yield Condition(
            "Mirrored", source and True, source["data"]["reason"] if source else "Missing", parent="RouterReady"
        )


class Routed(Plugin):
    routes_traffic = True
    drain_seconds: float = 0

    @hookimpl
    def drain_traffic(self):
        return Drain(seconds=self.drain_seconds)


class Witness(Plugin):
    """Logs each call of the hooks that do I/O to `folder/log`. A hook fails while `folder/HOOK.fail` exists, and
    hangs while `folder/HOOK.hang` does."""

    folder: str
    limit: float = 60

    def drain_limit(self):
        return self.limit

    def _note(self, hook, about):
        with Path(self.folder, "log").open("a") as log:
            print(json.dumps([hook, time.time(), about]), file=log, flush=True)
        if Path(self.folder, f"{hook}.fail").exists():
            raise ConnectionError("the registry is down")
        while Path(self.folder, f"{hook}.hang").exists():
            time.sleep(0.05)

    @hookimpl
    def on_pod_ready(self, pod):
        self._note("ready", pod)

    @hookimpl
    def on_pod_drain(self, pod):
        self._note("drain", pod)

    @hookimpl
    def on_pod_removed(self, pod):
        self._note("removed", pod)

    @hookimpl
    def on_event(self, event):
        self._note("event", event._asdict())


class AsyncDrain(Plugin):
    """A drain hook that never returns by itself."""

    folder: str

    def drain_limit(self):
        return 600

    @hookimpl
    async def on_pod_drain(self):
        await asyncio.to_thread(Path(self.folder, "started").touch)
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(Path(self.folder, "ended").touch)


class Slow(Plugin):
    """A pure hook that breaks its contract: it blocks while `folder/hang` exists."""

    folder: str

    @hookimpl
    def on_pod_create(self):
        while Path(self.folder, "hang").exists():
            Path(self.folder, "entered").touch()
            time.sleep(0.05)


class Copy(Plugin):
    """Copies the ConfigMap `source` for each group. Before that of group 1 it blocks as `Slow` does."""

    reads = writes = (CONFIG_MAP,)
    folder: str

    @hookimpl
    def group_companions(self, ctx):
        if ctx.group_index == 1:
            Slow(folder=self.folder).on_pod_create()
        metadata, data = {"name": f"{ctx.group_name}-copy"}, ctx.cluster.get(CONFIG_MAP, "source")["data"]
        return [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}]


class Restless(Plugin):
    """Puts the time in a companion."""

    writes = (CONFIG_MAP,)
    where: Literal["data", "name"]

    @hookimpl
    def serving_companions(self):
        stamp = str(time.time_ns())
        name = f"restless-{stamp}" if self.where == "name" else "restless"
        return [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"at": stamp}}]


class Peek(Plugin):
    """A ready hook that needs the ConfigMap `source` of some namespace."""

    reads = (CONFIG_MAP,)
    namespace: str

    @hookimpl
    def on_pod_ready(self, ctx):
        assert ctx.cluster.get(CONFIG_MAP, "source", self.namespace)


class SameHash(Plugin):
    @hookimpl
    def revision_hash(self):
        return "same"


CLASSES = {
    "stamp": Stamp,
    "witness": Witness,
    "async-drain": AsyncDrain,
    "gate": Gate,
    "async-gate": AsyncGate,
    "flaky": Flaky,
    "declare": Declare,
    "redeclare": Redeclare,
    "run-job": RunJob,
    "rerun-job": RerunJob,
    "upgradable": Upgradable,
    "mirror": Mirror,
    "routed": Routed,
    "slow": Slow,
    "copy": Copy,
    "restless": Restless,
    "peek": Peek,
    "same-hash": SameHash,
}
FLAGS = tuple(f"--plugin={name}={__name__}:{cls.__name__}" for name, cls in CLASSES.items())
