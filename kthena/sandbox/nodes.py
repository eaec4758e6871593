"""Simulated nodes. They run nothing: they report the pods bound to them as started, and finish their termination."""

import asyncio
import logging
import time
from dataclasses import dataclass

from kthena.k8s.kinds import POD, Kind
from kthena.k8s.objects import Object, find_condition
from kthena.k8s.times import format_time
from kthena.kube.client import ApiError, Client
from kthena.kube.informer import Informer
from kthena.kube.store import Store
from kthena.plan.observed import ObjectView, view_object

log = logging.getLogger(__name__)

NODE = Kind("v1", "Node", "nodes", namespaced=False)
# On a pod: `manual` leaves its status to you, `stuck` never finishes its termination.
BEHAVIOUR = "sandbox.kthena.io/behaviour"
# An image with one of these in its name misbehaves.
MISSING_IMAGE = "missing"
UNREADY_IMAGE = "unready"


def node(name: str, gpus: int = 8, labels: dict[str, str] | None = None) -> Object:
    # Large enough for a 405B model's pods.
    room = {"cpu": "512", "memory": "4Ti", "ephemeral-storage": "16Ti", "pods": "5000", "nvidia.com/gpu": str(gpus)}
    return {
        "apiVersion": NODE.api_version,
        "kind": NODE.kind,
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", **(labels or {})},
        },
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
    }


def running_status(pod: Object, *, ready: bool = True) -> Object:
    now = format_time(time.time())
    started = {"running": {"startedAt": now}}
    done = {"terminated": {"exitCode": 0, "reason": "Completed"}}
    return {
        "phase": "Running",
        "podIP": "127.0.0.1",
        "conditions": _conditions(ready, now),
        "initContainerStatuses": [
            _container_status(each, started if each.get("restartPolicy") == "Always" else done, True)
            for each in pod["spec"].get("initContainers", ())
        ],
        "containerStatuses": [_container_status(each, started, ready) for each in pod["spec"]["containers"]],
    }


def crashed_status(pod: Object, exit_code: int, reason: str, message: str) -> Object:
    """The first container has exited, and the kubelet is waiting to start it again."""
    status = running_status(pod, ready=False)
    before = pod.get("status", {}).get("containerStatuses") or [{}]
    exited = {"exitCode": exit_code, "reason": reason, "message": message, "finishedAt": format_time(time.time())}
    status["containerStatuses"][0] |= {
        "restartCount": before[0].get("restartCount", 0) + 1,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": exited},
    }
    return status


def waiting_status(pod: Object, reason: str) -> Object:
    statuses = [_container_status(each, {"waiting": {"reason": reason}}, False) for each in pod["spec"]["containers"]]
    return {
        "phase": "Pending",
        "conditions": _conditions(False, format_time(time.time())),
        "containerStatuses": statuses,
    }


def _conditions(ready: bool, now: str) -> list[Object]:
    holds = {"PodScheduled": True, "Initialized": True, "ContainersReady": ready, "Ready": ready}
    return [{"type": name, "status": str(value), "lastTransitionTime": now} for name, value in holds.items()]


def _container_status(container: Object, state: Object, ready: bool) -> Object:
    return {
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "restartCount": 0,
        "state": state,
        "ready": ready,
    }


@dataclass
class Kubelets:
    """Acts for every node."""

    client: Client
    start_seconds: float = 0
    stop_seconds: float = 0

    async def run(self) -> None:
        store = Store(view_object)
        handled: set[tuple[str, bool]] = set()
        async with asyncio.TaskGroup() as tasks:

            def changed(old: ObjectView | None, new: ObjectView | None) -> None:
                if old is not None and (new is None or new.uid != old.uid):
                    handled.difference_update({(old.uid, False), (old.uid, True)})
                if new is not None and (new.uid, new.terminating) not in handled and self._has_work(pod := new.body):
                    handled.add((new.uid, new.terminating))
                    tasks.create_task(self._handle(pod, new.terminating))

            store.on_change = changed
            await Informer(self.client, store, POD, None, {"fieldSelector": "spec.nodeName!="}).run()

    def _has_work(self, pod: Object) -> bool:
        behaviour = pod["metadata"].get("annotations", {}).get(BEHAVIOUR, "")
        if "deletionTimestamp" in pod["metadata"]:
            return "stuck" not in behaviour
        return "manual" not in behaviour and find_condition(pod, "Ready") is None

    async def _handle(self, pod: Object, terminating: bool) -> None:
        await asyncio.sleep(self.stop_seconds if terminating else self.start_seconds)
        namespace, name, uid = (pod["metadata"][key] for key in ("namespace", "name", "uid"))
        images = " ".join(container["image"] for container in pod["spec"]["containers"])
        status = running_status(pod, ready=UNREADY_IMAGE not in images)
        status = waiting_status(pod, "ImagePullBackOff") if MISSING_IMAGE in images else status
        while True:
            try:
                if terminating:
                    await self.client.delete(POD, namespace, name, uid, gracePeriodSeconds=0)
                else:
                    await self.client.patch(
                        POD, namespace, name, {"metadata": {"uid": uid}, "status": status}, "status"
                    )
                return
            except ApiError as error:
                if not error.outcome_unknown and error.status not in (403, 429):
                    log.debug("pod %s/%s: %s", namespace, name, error)
                    return
                await asyncio.sleep(0.5)
