"""The sandbox with simulated nodes."""

from contextlib import ExitStack

from kthena.k8s.kinds import POD
from kthena.plugins.registry import Registry
from kthena.sandbox.base import BaseSandbox
from kthena.sandbox.binaries import find_binaries
from kthena.sandbox.control_plane import WITHOUT_KUBELETS, ControlPlane
from kthena.sandbox.nodes import Kubelets, node
from kthena.sandbox.pod_status import crashed_status


class Sandbox(BaseSandbox):
    """A real control plane whose nodes run nothing. With `webhook`, an invalid ModelServing is refused."""

    def __init__(
        self,
        registry: Registry | None = None,
        *,
        nodes: int = 8,
        gpus: int = 8,
        start_seconds: float = 0,
        stop_seconds: float = 0,
        webhook: bool = False,
    ) -> None:
        super().__init__(registry, webhook)
        self._nodes, self._gpus, self._delays = nodes, gpus, (start_seconds, stop_seconds)

    def _control_plane(self, cleanup: ExitStack) -> ControlPlane:
        plane = ControlPlane(find_binaries(), self.folder, [WITHOUT_KUBELETS])
        cleanup.callback(plane.stop)
        return plane

    def _start_nodes(self) -> None:
        for index in range(self._nodes):
            self.api.create(node(f"gpu-node-{index}", self._gpus))
        self.kubelets = Kubelets(self.api.client, *self._delays)
        self.api.spawn(self.kubelets.run())
        self.plane.start_controllers()

    def crash(
        self, pod: str, namespace: str = "default", *, exit_code: int = 1, reason: str = "Error", message: str = ""
    ) -> None:
        """Reports the pod's first container as crashed."""
        found = self.api.get(POD, pod, namespace)
        if found is None:
            raise LookupError(f"there is no pod {namespace}/{pod}")
        self.api.patch(POD, pod, {"status": crashed_status(found, exit_code, reason, message)}, namespace, "status")
