"""The simulator as `diff` needs it: it can start from a cluster's objects, and its pods take time to stop."""

from collections import Counter
from collections.abc import Iterable
from itertools import count

from kthena.k8s.kinds import POD, Kind
from kthena.k8s.objects import Object, clone
from kthena.k8s.times import format_time
from kthena.offline.simulator import MemoryWorld, Simulator
from kthena.plan.actions import Write
from kthena.plugins.cluster import Source
from kthena.plugins.registry import Registry
from kthena.state.devices import requested_devices

# Kubernetes' default.
_GRACE_SECONDS = 30


class Forecast(Simulator):
    """When there is nothing else to do, deleted pods go, then new pods come up, and last the failing ones recover.

    So a pod holds its devices until the controller has done all that it does not wait for, and a pod that is failing
    now is not counted on to serve before it has to be.
    """

    def __init__(self, registry: Registry, now: float) -> None:
        super().__init__(registry, now)
        self.devices = Counter[str]()
        """What the pods that exist ask for, with a node or not."""
        self.peak = Counter[str]()
        self._devices: dict[str, Counter[str]] = {}
        self._failing: set[tuple[str, str | None]] = set()
        """By name and revision, since a rebuild mends nothing."""

    def load(self, serving: Object, outside: Source, owned: Iterable[tuple[Kind, Object]]) -> None:
        """Starts from a ModelServing that runs, as a controller does after a restart."""
        self.serving, self.world = clone(serving), MemoryWorld(outside)
        # The planner's cache tells versions apart only by their text.
        self._versions = count(2**63)
        for kind, obj in owned:
            self.world.put(kind, obj)
            if kind == POD:
                self._count(obj["metadata"]["name"], obj)
        self._failing = {(pod.name, pod.revision) for pod in self.world.pods() if pod.cause}

    def edit(self, manifest: Object, outside: Source) -> None:
        """Unlike `apply`, it keeps the object's identity, to which its children refer."""
        before = self.serving
        self.apply(manifest, outside)
        if before:
            generation = before["metadata"]["generation"] + (before.get("spec") != manifest.get("spec"))
            self.serving["metadata"] |= {"uid": before["metadata"]["uid"], "generation": generation}
        self.peak = self.devices.copy()

    def _write(self, write: Write) -> None:
        if write.kind != POD:
            super()._write(write)
        elif write.verb == "delete":
            pod = self.world.body(POD, write.name)
            pod["metadata"]["deletionTimestamp"] = format_time(self.now + _GRACE_SECONDS)
            self._put(POD, pod)
        else:
            if write.verb == "create":
                self._count(write.name, write.body)
            elif write.stops_pod and write.key not in self.created:
                # Updated in place, and it was loaded. The simulator follows the images of every such pod.
                self.created[write.key] = self.world.body(POD, write.name)
            super()._write(write)

    def _count(self, name: str, pod: Object | None) -> None:
        self.devices -= self._devices.pop(name, Counter())
        if pod is not None and (pod.get("status") or {}).get("phase") not in ("Failed", "Succeeded"):
            self._devices[name] = requested_devices(pod)
            self.devices += self._devices[name]
            self.peak |= self.devices

    def _may_start(self, name: str) -> bool:
        pod = self.world.holdings().pods.get(name)
        return pod is None or (name, pod.revision) not in self._failing

    def _start_pods(self) -> bool:
        if self._remove_terminating() or super()._start_pods():
            return True
        failing, self._failing = self._failing, set()
        return bool(failing) and super()._start_pods()

    def _remove_terminating(self) -> bool:
        going = [(POD, pod.name) for pod in self.world.pods() if pod.terminating]
        for kind, views in self.world.holdings().objects.items():
            going += [(kind, name) for name, view in views.items() if view.terminating]
        for kind, name in going:
            super()._write(Write("delete", kind, name))
            if kind == POD:
                self._count(name, None)
        return bool(going)
