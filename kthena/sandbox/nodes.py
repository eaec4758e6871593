"""Simulated nodes. They run nothing: they report the pods bound to them as started, and finish their termination."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from kthena.client.client import Client
from kthena.client.informer import Informer
from kthena.client.store import Store
from kthena.k8s.kinds import POD, Kind
from kthena.k8s.objects import Object, find_condition
from kthena.sandbox.api import insist
from kthena.sandbox.pod_status import creating_status, exited_status, has_new_image, started_status, stopped_status
from kthena.state.objects import ObjectView, view_object

log = logging.getLogger(__name__)

NODE = Kind("v1", "Node", "nodes", namespaced=False)
GPU = "nvidia.com/gpu"
# On a pod: `manual` leaves its status to you, `stuck` never finishes its termination, `crash` keeps it crashed.
BEHAVIOUR = "sandbox.kthena.io/behaviour"

_Action = Literal["start", "crash", "restart", "update", "stop"]


def node(name: str, gpus: int = 8, labels: dict[str, str] | None = None) -> Object:
    # Large enough for a 405B model's pods.
    room = {"cpu": "512", "memory": "4Ti", "ephemeral-storage": "16Ti", "pods": "5000", GPU: str(gpus)}
    return {
        "apiVersion": NODE.api_version,
        "kind": NODE.kind,
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **(labels or {})},
        },
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
    }


@dataclass
class Kubelets:
    """Acts for every node."""

    client: Client
    start_seconds: float = 0
    stop_seconds: float = 0

    async def run(self) -> None:
        self._store = Store(view_object)
        last: dict[str, _Action] = {}
        async with asyncio.TaskGroup() as tasks:

            def changed(old: ObjectView | None, new: ObjectView | None) -> None:
                if old is not None and (new is None or new.uid != old.uid):
                    last.pop(old.uid, None)
                if new is None:
                    return
                action = _due(new.body, last.get(new.uid))
                # Images may change again before the first change is reported, and acting twice does no harm.
                if action is not None and (action != last.get(new.uid) or action == "update"):
                    last[new.uid] = action
                    tasks.create_task(self._act(new, action))

            self._store.on_change = changed
            await Informer(self.client, self._store, POD, None, {"fieldSelector": "spec.nodeName!="}).run()

    async def _act(self, pod: ObjectView, action: _Action) -> None:
        if action == "crash":
            await self._report(pod, lambda body: exited_status(body, 1, "Error", f"crashed by {BEHAVIOUR}"))
        elif action == "stop":
            await asyncio.sleep(self.stop_seconds)
            await self._report(pod, stopped_status)
            await insist(partial(self.client.delete, POD, pod.namespace, pod.name, pod.uid, gracePeriodSeconds=0))
        else:
            if action == "start" and self.start_seconds:
                await self._report(pod, creating_status)
            await asyncio.sleep(self.start_seconds)
            await self._report(pod, started_status)

    async def _report(self, pod: ObjectView, status: Callable[[Object], Object]) -> None:
        now = self._store.get(pod.namespace, pod.name)
        if now is not None and now.uid == pod.uid and not _has_finished(body := now.body):
            try:
                patch = {"metadata": {"uid": pod.uid}, "status": status(body)}
            except Exception:
                # A test may have written any status, and one pod must not stop every node.
                log.exception("pod %s/%s: cannot go on from its status", pod.namespace, pod.name)
                return
            await insist(partial(self.client.patch, POD, pod.namespace, pod.name, patch, "status"))


def _due(pod: Object, last: _Action | None) -> _Action | None:
    behaviour = pod["metadata"].get("annotations", {}).get(BEHAVIOUR, "")
    if "deletionTimestamp" in pod["metadata"]:
        return None if "stuck" in behaviour else "stop"
    if "manual" in behaviour:
        return None
    if find_condition(pod, "Ready") is None:
        return "start"
    if "crash" in behaviour:
        return "crash" if pod["status"]["phase"] == "Running" else None
    if has_new_image(pod):
        return "update"
    # Only after our own crash. One from `Sandbox.crash` lasts until its test says otherwise.
    return "restart" if last == "crash" else None


def _has_finished(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")
