"""The sandbox with a real node."""

import os
import socket
import subprocess
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from kthena.k8s.kinds import Kind
from kthena.k8s.objects import find_condition
from kthena.plugins.registry import Registry
from kthena.sandbox.base import BaseSandbox
from kthena.sandbox.binaries import find_binaries
from kthena.sandbox.control_plane import ControlPlane
from kthena.sandbox.nodes import GPU, NODE
from kthena.sandbox.real import gateway
from kthena.sandbox.real.namespaces import Namespaces
from kthena.sandbox.real.node import NODE_NAME, Node
from kthena.sandbox.real.programs import fetched_programs, host_programs

_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
_API_FLAGS = (
    # There is no kube-proxy, so a webhook is called at its pod's address.
    "--enable-aggregator-routing",
    "--kubelet-preferred-address-types=InternalIP",
    "--kubelet-client-certificate=client.crt",
    "--kubelet-client-key=client.key",
    # A privileged container gets a writable /proc/sys, and with it the host's kernel settings.
    "--allow-privileged=false",
)


class RealSandbox(BaseSandbox):
    """A real control plane, one real node and a gateway, on a network that leads nowhere else.

    The controller runs on that network, so its plugins can reach pods. `images` are tar files for `load_image`.
    `gpus` are only counted: the scheduler hands them out, and no device is behind them.
    """

    gateway_url: str
    """Where requests reach port 80 of every Gateway of the class `traefik`."""

    def __init__(
        self,
        registry: Registry | None = None,
        *,
        images: Iterable[str | os.PathLike[str]] = (),
        gpus: int = 8,
        webhook: bool = True,
    ) -> None:
        super().__init__(registry, webhook)
        self._images, self._gpus = list(images), gpus

    def _control_plane(self, cleanup: ExitStack) -> ControlPlane:
        programs = host_programs() | fetched_programs()
        binaries, namespaces = find_binaries(), Namespaces(programs, self.folder)
        with socket.create_server(("127.0.0.1", 0)) as api, socket.create_server(("127.0.0.1", 0)) as web:
            # One port number for the API server inside and outside, so that one kubeconfig serves both.
            port = api.getsockname()[1]
            self.gateway_url = f"http://127.0.0.1:{web.getsockname()[1]}"
            holder = namespaces.open(port, {api: port, web: gateway.PORT})
        plane = ControlPlane(binaries, self.folder, _API_FLAGS, port=port, enter=namespaces.enter_network)
        plane.processes[holder.name] = holder
        cleanup.callback(plane.stop)
        # Runs before `plane.stop`, so that each of the node's programs is reaped by the `nsenter` that started it.
        cleanup.callback(namespaces.close)
        self._node = Node(programs, namespaces, plane)
        return plane

    def _start_nodes(self) -> None:
        plane, node = self.plane, self._node
        node.start_runtime()
        kubelet, dns = node.start_kubelet(), node.start_dns()
        self._stand_in_for(gateway.KINDS)
        plane.start_controllers(
            [f"--service-account-private-key-file={plane.signing_key}", f"--root-ca-file={plane.certificate}"]
        )
        traefik = gateway.start(node, self.api, self.kubeconfig)
        for image in self._images:
            self.load_image(image)
        kubelet.wait_until(self._takes_pods)
        gpus = {GPU: str(self._gpus)}
        self.api.patch(NODE, NODE_NAME, {"status": {"capacity": gpus, "allocatable": gpus}}, subresource="status")
        dns.wait_until(lambda: "CoreDNS-" in dns.output())
        traefik.wait_until(partial(gateway.is_up, self.api))
        plane.processes["kube-controller-manager"].wait_until(lambda: self.api.get(_ACCOUNT, "default"))

    def _takes_pods(self) -> bool:
        node = self.api.get(NODE, NODE_NAME) or {}
        return (find_condition(node, "Ready") or {}).get("status") == "True" and not node["spec"].get("taints")

    def load_image(self, path: str | os.PathLike[str]) -> None:
        """Gives the node the images in a tar file, as `docker save` writes it. The node can pull none."""
        self._node.load_image(Path(path))

    def logs(self, pod: str, namespace: str = "default", *, container: str | None = None) -> str:
        """What `kubectl logs` prints. Raises `LookupError` when there is no such log."""
        command = [str(self.kubectl), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder / 'kubectl'}"]
        command += ["logs", f"--namespace={namespace}", f"--container={container or ''}", pod]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise LookupError(done.stderr.strip())
        return done.stdout
