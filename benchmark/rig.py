"""A fresh control plane for one run, with a node that starts pods at once and a view of what exists."""

import asyncio
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmark.workload import NAMESPACE, POD_GROUP, SERVICE
from kthena.api.crd import crd
from kthena.api.names import MODEL_SERVING
from kthena.client.client import ApiError, Client
from kthena.client.credentials import Credentials
from kthena.client.informer import Informer
from kthena.client.store import State, Store
from kthena.install.manifests import DEFAULT_NAMESPACE
from kthena.k8s.kinds import CRD, POD, Kind
from kthena.k8s.objects import Object, find_condition
from kthena.sandbox.binaries import find_binaries
from kthena.sandbox.control_plane import CONTROLLER_USER, WITHOUT_KUBELETS, ControlPlane
from kthena.sandbox.pod_status import has_new_image, running_status
from kthena.sandbox.stub_crds import stand_in_crds

# Without it a StatefulSet rolls one pod at a time.
FEATURE_GATE = "--feature-gates=MaxUnavailableStatefulSet=true"
NAMESPACES = Kind("v1", "Namespace", "namespaces", namespaced=False)
_BINDING = Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings", namespaced=False)


class Seen(NamedTuple):
    name: str
    namespace: str
    uid: str
    resource_version: str
    counts_as: tuple[tuple[str, str], ...]


def _image(pod: Object) -> str:
    image: str = pod["spec"]["containers"][0]["image"]
    return image


class Rig:
    def __init__(self, plane: ControlPlane, client: Client, node_client: Client) -> None:
        self.plane, self.client, self._node_client = plane, client, node_client
        self.stores: dict[Kind, Store[Seen]] = {}
        self.counts = Counter[tuple[str, str]]()
        """By the first word of the name, and then by kind, by a ready pod's image, or by a ModelServing's status."""
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._handled: set[tuple[str, str, bool]] = set()

    async def until(self, condition: Callable[[], object], timeout: float = 1800) -> None:
        async with asyncio.timeout(timeout):
            while not condition():
                self._changed.clear()
                await self._changed.wait()

    async def quiet(self, seconds: float = 1.0) -> None:
        """Waits until the contender has asked nothing for that long, or gives up on one that never rests."""
        size, deadline = -1, time.monotonic() + 120
        while size != (size := self.plane.audit_log.stat().st_size) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(seconds)

    async def watch(self) -> None:
        for kind in (POD, SERVICE, POD_GROUP, MODEL_SERVING):
            store = self.stores[kind] = Store(self._view)
            store.on_change, store.on_state = self._count, self._changed.set
            informer = Informer(self.client, store, kind, NAMESPACE, {})
            informer.expected = lambda: True
            self._tasks.add(asyncio.create_task(informer.run()))
        await self.until(lambda: all(store.state is State.SYNCED for store in self.stores.values()))

    async def close(self) -> None:
        for task in list(self._tasks):
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _view(self, obj: Object) -> Seen:
        metadata, terminating = obj["metadata"], "deletionTimestamp" in obj["metadata"]
        counts_as = [] if terminating else [obj["kind"]]
        if obj["kind"] == POD.kind and not terminating and find_condition(obj, "Ready") and not has_new_image(obj):
            counts_as.append(_image(obj))
        elif obj["kind"] == POD.kind and (due := (metadata["uid"], _image(obj), terminating)) not in self._handled:
            self._handled.add(due)
            self._tasks.add(task := asyncio.create_task(self._act_as_node(obj, terminating)))
            task.add_done_callback(self._tasks.discard)
        elif obj["kind"] == MODEL_SERVING.kind and (status := obj.get("status")):
            counts_as.append(f"observed {status.get('observedGeneration')}")
            counts_as += ["reported"] * (status.get("availableReplicas") == obj["spec"]["replicas"])
        family = metadata["name"].partition("-")[0]
        keys = tuple((family, each) for each in counts_as)
        return Seen(metadata["name"], NAMESPACE, metadata["uid"], metadata["resourceVersion"], keys)

    def _count(self, old: Seen | None, new: Seen | None) -> None:
        self.counts.subtract(old.counts_as if old else ())
        self.counts.update(new.counts_as if new else ())
        self._changed.set()

    async def _act_as_node(self, pod: Object, terminating: bool) -> None:
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        with suppress(ApiError):
            if terminating:
                await self._node_client.delete(POD, NAMESPACE, name, uid, gracePeriodSeconds=0)
            else:
                patch = {"metadata": {"uid": uid}, "status": running_status(pod)}
                await self._node_client.patch(POD, NAMESPACE, name, patch, "status")


@asynccontextmanager
async def fresh_rig() -> AsyncIterator[Rig]:
    async with AsyncExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="kthena-bench-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        plane = ControlPlane(await asyncio.to_thread(find_binaries), folder, api_flags=[FEATURE_GATE, WITHOUT_KUBELETS])
        stack.callback(plane.stop)
        plane.start_storage_and_api()
        credentials = Credentials(str(plane.kubeconfig()))
        client, node_client = [await stack.enter_async_context(Client(credentials)) for _ in range(2)]
        for definition in (crd(), *stand_in_crds([POD_GROUP])):
            await client.create(CRD, None, definition)
        for name in (NAMESPACE, DEFAULT_NAMESPACE):
            await client.create(NAMESPACES, None, {"metadata": {"name": name}})
        # Another controller may need other rights than ours.
        role = {"apiGroup": _BINDING.group, "kind": "ClusterRole", "name": "cluster-admin"}
        subjects = [{"kind": "User", "name": CONTROLLER_USER}]
        await client.create(_BINDING, None, {"metadata": {"name": "contender"}, "roleRef": role, "subjects": subjects})
        rig = Rig(plane, client, node_client)
        stack.push_async_callback(rig.close)
        await rig.watch()
        yield rig
