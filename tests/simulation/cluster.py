"""The real reconciler over an API server in memory, with every fault and every watch event under a test's control."""

import asyncio
import contextvars
import threading
from collections import defaultdict, deque
from itertools import count
from unittest import mock

from kthena import MODEL_SERVING, Plugin, hookimpl
from kthena.client.client import ApiError
from kthena.client.events import Recorder
from kthena.client.store import State
from kthena.controller.caches import Caches
from kthena.controller.hook_runner import HookRunner
from kthena.controller.planning import Planning
from kthena.controller.reconciler import Reconciler
from kthena.k8s.kinds import CRD, EVENT, POD
from kthena.k8s.objects import clone, merge_patch
from kthena.k8s.times import format_time
from kthena.plugins.registry import Registry
from kthena.sandbox import pod_status
from tests.support.plugins import CLASSES

KEY = ("default", "llm")
LOOP = asyncio.new_event_loop()
NO_ROOM = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no node has room"}


class Warm(Plugin):
    """A ready hook. `Simulation.run_hooks` answers for it."""

    @staticmethod
    def answer(pod):
        raise NotImplementedError

    @hookimpl
    def on_pod_ready(self, pod):
        self.answer(pod)


class Cool(Plugin):
    """A drain hook, which ends as the ready hook does."""

    def drain_limit(self):
        return 100

    @hookimpl
    def on_pod_drain(self, pod):
        Warm.answer(pod)


REGISTRY = Registry(CLASSES | {"warm": Warm, "cool": Cool})


class Server:
    """Stores objects, and logs each change for the watches. Pods end only when their node says so."""

    def __init__(self):
        self.now = 1_800_000_000.0
        self.objects = defaultdict(dict)
        self.log = defaultdict(list)
        self.version = 0
        self.unlistable = {}
        """The kinds whose lists fail, each with the state that this leaves a cache in."""
        self._uids = count()

    @property
    def pods(self):
        return self.objects[POD]

    def put(self, kind, obj):
        self.version += 1
        metadata = {"uid": f"uid-{next(self._uids)}", "creationTimestamp": format_time(self.now), "namespace": KEY[0]}
        obj = clone(obj | {"metadata": metadata | obj["metadata"] | {"resourceVersion": str(self.version)}})
        self.objects[kind][obj["metadata"]["name"]] = obj
        self.log[kind].append({"type": "MODIFIED", "object": obj})
        return clone(obj)

    def remove(self, kind, name):
        self.put(kind, self.objects[kind][name])
        self.log[kind][-1]["type"] = "DELETED"
        del self.objects[kind][name]

    def delete(self, kind, name):
        obj = self.objects[kind][name]
        if kind != POD:
            self.remove(kind, name)
        elif "deletionTimestamp" not in obj["metadata"]:
            self.put(kind, merge_patch(obj, {"metadata": {"deletionTimestamp": format_time(self.now + 30)}}))

    def apply(self, manifest):
        before = self.objects[MODEL_SERVING].get(KEY[1], {"metadata": {"generation": 0}})
        metadata = before["metadata"] | {"annotations": {}} | manifest["metadata"]
        metadata["generation"] += before.get("spec") != manifest["spec"]
        self.put(MODEL_SERVING, before | manifest | {"metadata": metadata})

    def report(self, name, state):
        """Sets a pod's status to "pending", "ready", "unready", "exited", "crashed", "stopped" or "evicted"."""
        statuses = {
            "pending": lambda pod: {"phase": "Pending", "conditions": [NO_ROOM]},
            "ready": pod_status.running_status,
            "unready": lambda pod: pod_status.running_status(pod, ready=False),
            "crashed": lambda pod: pod_status.crashed_status(pod, 1, "Error", ""),
            "exited": lambda pod: pod_status.exited_status(pod, 1, "Error", ""),
            "stopped": pod_status.stopped_status,
            "evicted": lambda pod: {"phase": "Failed", "reason": "Evicted"},
        }
        with mock.patch.object(pod_status, "_now", return_value=format_time(self.now)):
            self.put(POD, self.pods[name] | {"status": statuses[state](self.pods[name])})


class FaultyClient:
    """Each write takes the next of `faults`: "ok", "refused", "dropped", "unanswered", or "crash" once it is done."""

    def __init__(self, server, before_write):
        self._server, self._before_write = server, before_write
        self.faults = deque()
        self.writes = []
        self.crashed = False
        self.reconciling = None

    def clock(self):
        return self._server.now

    async def get(self, kind, namespace, name):
        return clone(self._server.objects[kind].get(name))

    async def create(self, kind, namespace, body, *, dry_run=False, metadata_only=False):
        if dry_run or kind == EVENT:
            return body
        if body["metadata"]["name"] in self._server.objects[kind]:
            raise ApiError(409, "already exists")
        return await self._write("create", kind, body, lambda: self._server.put(kind, body))

    async def update(self, kind, namespace, body, *, metadata_only=False):
        found = self._find(kind, body["metadata"]["name"], body["metadata"]["uid"])
        if found["metadata"]["resourceVersion"] != body["metadata"]["resourceVersion"]:
            raise ApiError(409, "the object has been modified")
        return await self._write("update", kind, body if kind == POD else found, lambda: self._server.put(kind, body))

    async def patch(self, kind, namespace, name, patch, subresource="", *, metadata_only=False):
        if kind == EVENT:
            return patch
        found = self._find(kind, name, patch[0]["value"] if subresource else patch["metadata"]["uid"])
        patched = found | {"status": patch[1]["value"]} if subresource else merge_patch(found, patch)
        return await self._write("patch", kind, patched, lambda: self._server.put(kind, patched))

    async def delete(self, kind, namespace, name, uid, *, metadata_only=False):
        return await self._write("delete", kind, self._find(kind, name, uid), lambda: self._server.delete(kind, name))

    def _find(self, kind, name, uid):
        found = self._server.objects[kind].get(name)
        if found is None or found["metadata"]["uid"] != uid:
            raise ApiError(409 if found else 404, "no such object")
        return found

    async def _write(self, verb, kind, subject, perform):
        fault = self.faults.popleft() if self.faults else "ok"
        if fault in ("refused", "dropped") and not self.crashed:
            raise ApiError(403 if fault == "refused" else 0, fault)
        if not self.crashed:
            self._before_write(verb, kind, subject)
            self.writes.append(f"{verb} {kind.kind} {subject['metadata']['name']}")
            result = perform()
            self.crashed = fault == "crash"
        if self.crashed:
            self.reconciling.cancel()
            raise asyncio.CancelledError
        if fault == "unanswered":
            raise ApiError(0, fault)
        return result


class LaggingCaches(Caches):
    def __init__(self, server):
        super().__init__(None, lambda key: None)
        self._server, self._delivered = server, {}

    def fill(self, watch, store):
        if watch.kind in self._server.unlistable:
            store.set_state(self._server.unlistable[watch.kind], f"cannot list {watch.kind.resource}")
            return
        objects = {} if watch.kind == CRD or watch.feed else self._server.objects[watch.kind]
        selected = [each for name, each in objects.items() if watch.name in (None, name)]
        store.replace([store.view(clone(each)) for each in selected], self._server.version)
        self._delivered[watch] = len(self._server.log[watch.kind])

    def deliver(self, kinds=None, limit=None):
        for watch, store in self.stores.items():
            if kinds is not None and watch.kind not in kinds:
                continue
            if watch.kind in self._server.unlistable or store.state is not State.SYNCED:
                self.fill(watch, store)
            else:
                for event in self._server.log[watch.kind][self._delivered[watch] :][:limit]:
                    if watch.name in (None, event["object"]["metadata"]["name"]):
                        store.apply(clone(event))
                    self._delivered[watch] += 1

    def cached(self, kind):
        return {view.name: view for watch, store in self.stores.items() if watch.kind == kind for view in store.all()}


class Simulation:
    def __init__(self, before_write=lambda verb, kind, subject: None):
        self.server, self.before_write = Server(), before_write
        self.room = None
        """How many pods the nodes can run, if that is limited. With 0, all that have not started stay Pending."""
        self.stuck = set()
        """The uids of the pods whose node is dead: it reports nothing, and they never finish terminating."""
        self.hooks = "pass"
        """What calls of the hook `warm` do: "pass", "fail" or "hang"."""
        self.warmed = set()
        """The uids of the pods that it has passed on."""
        self.restart()

    def restart(self):
        """A new process, which remembers nothing."""
        self.client = FaultyClient(self.server, lambda *write: self.before_write(*write))
        self.caches = LaggingCaches(self.server)
        recorder, hooks = Recorder(self.client, "test"), HookRunner(self.client.clock, lambda key: None, timeout=1e9)
        self._hook_threads = []
        self.reconciler = Reconciler(
            self.client,
            self.caches,
            REGISTRY,
            recorder,
            hooks,
            "kthena-system",
            lambda key: None,
            lambda key: False,
            Planning(threaded=False),
        )

    def reconcile(self, faults=()):
        """One pass. Gives its writes."""
        client = self.client
        client.faults, client.writes = deque(faults), []
        client.reconciling = LOOP.create_task(self.reconciler.reconcile(KEY))
        try:
            # Hooks' threads are held back for `run_hooks`, so that no result depends on their timing.
            with mock.patch.object(threading.Thread, "start", lambda thread: self._hook_threads.append(thread)):
                self.result = LOOP.run_until_complete(client.reconciling)
        except asyncio.CancelledError:
            self.restart()
        reasons = [each["reason"] for each in self.status.get("conditions", ())]
        assert "InternalError" not in reasons, self.status
        assert len(self.activity()) < 2, self.status
        return client.writes

    def run_hooks(self):
        """Runs the calls that the controller has started, on this thread. Says whether there were any."""
        if self.hooks == "hang" or not self._hook_threads:
            return False
        with mock.patch.object(Warm, "answer", self._warm):
            while self._hook_threads:
                contextvars.copy_context().run(self._hook_threads.pop(0).run)
            LOOP.run_until_complete(asyncio.sleep(0))
        return True

    def _warm(self, pod):
        if self.hooks == "fail":
            raise ConnectionError("the model is cold")
        self.warmed.add(pod["metadata"]["uid"])

    @property
    def status(self):
        return self.server.objects[MODEL_SERVING][KEY[1]].get("status", {})

    def activity(self):
        """The reasons of those of `Reconciling` and `Stalled` that are True."""
        shown = (each for each in self.status.get("conditions", ()) if each["status"] == "True")
        return {each["type"]: each["reason"] for each in shown if each["type"] in ("Reconciling", "Stalled")}

    def run_nodes(self):
        """Ends the pods that are terminating and starts the others, unless their image is bad or there is no room."""
        before = self.server.version
        for name, pod in list(self.server.pods.items()):
            if pod["metadata"]["uid"] in self.stuck:
                continue
            state = "unready" if "bad" in pod["spec"]["containers"][0]["image"] else "ready"
            if "deletionTimestamp" in pod["metadata"]:
                self.server.report(name, "stopped")
                self.server.remove(POD, name)
            elif is_pending(pod) and not self._has_room():
                if "status" not in pod:
                    self.server.report(name, "pending")
            elif pod.get("status", {}).get("phase") != "Failed" and (
                is_pending(pod) or is_ready(pod) != (state == "ready") or pod_status.has_new_image(pod)
            ):
                self.server.report(name, state)
        return self.server.version != before

    def _has_room(self):
        return self.room is None or sum(not is_pending(x) for x in self.server.pods.values()) < self.room

    def quiesce(self):
        """Reconciles until nothing more is written, with no time passing and the nodes doing nothing."""
        writes, idle = [], 0
        while idle < 2:
            self.caches.deliver()
            writes += (new := self.reconcile())
            idle = 0 if self.run_hooks() or new else idle + 1
            assert len(writes) < 5000, f"it keeps writing: {writes[-10:]}"
        return writes

    def run(self):
        """Lets the controller and the nodes run until neither has anything left to do, with no time passing."""
        for _ in range(500):
            self.quiesce()
            if not self.run_nodes():
                return
        raise AssertionError(f"it does not come to rest: {self.status}")

    def run_for(self, seconds):
        """Lets the clock run too, and wakes the controller only when it has asked for that."""
        end = self.server.now + seconds
        self.run()
        while self.result.again_in is not None and self.server.now + self.result.again_in <= end:
            self.server.now += self.result.again_in
            self.run()
        self.server.now = end

    def settle(self):
        """Lets the controller, the nodes and the clock run until none of them has anything left to do."""
        for _ in range(500):
            self.run()
            if self.result.again_in is None:
                return
            self.server.now += self.result.again_in
        raise AssertionError(f"it does not settle: {self.status}")


def is_pending(pod):
    return pod.get("status", {}).get("phase", "Pending") == "Pending"


def is_ready(pod):
    conditions = pod.get("status", {}).get("conditions", ())
    return (
        "deletionTimestamp" not in pod["metadata"]
        and not pod_status.has_new_image(pod)
        and any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    )
