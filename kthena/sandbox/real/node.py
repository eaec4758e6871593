"""The programs of a real node: containerd, the kubelet and CoreDNS."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path

from kthena.api.problems import UserError
from kthena.sandbox.control_plane import ControlPlane
from kthena.sandbox.processes import Process
from kthena.sandbox.real.images import BUSYBOX, busybox_image
from kthena.sandbox.real.init import BRIDGE, NODE_IP, POD_RANGE
from kthena.sandbox.real.namespaces import Namespaces

NODE_NAME = "real-node"
_SOCKET = "/run/containerd/containerd.sock"
# Without cgroups, AppArmor and OOM scores, which a user namespace may not set.
_CONTAINERD = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{ bin_dir = {plugins}, conf_dir = {network} }}
"""


class Node:
    """Its programs are among the control plane's processes, and stop with them."""

    def __init__(self, programs: Mapping[str, Path], namespaces: Namespaces, plane: ControlPlane) -> None:
        self._programs, self._namespaces, self._plane = programs, namespaces, plane

    def start(self, program: str, *arguments: str, env: Mapping[str, str] | None = None) -> Process:
        command = [*self._namespaces.enter, self._programs[program], *arguments]
        process = Process(program, command, self._plane.folder, self._namespaces.env | dict(env or {}))
        self._plane.processes[program] = process
        return process

    def start_runtime(self) -> None:
        folder = self._plane.folder
        addresses = {"type": "host-local", "subnet": POD_RANGE, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": BRIDGE, "isGateway": True, "ipam": addresses}
        (folder / "cni").mkdir()
        self._plane.write("cni/pods.conflist", json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))
        plugins, network = (json.dumps(str(path)) for path in (self._programs["bridge"].parent, folder / "cni"))
        config = _CONTAINERD.format(pause=BUSYBOX, plugins=plugins, network=network)
        containerd = self.start("containerd", f"--config={self._plane.write('containerd.toml', config)}")
        containerd.wait_until(lambda: "successfully booted" in containerd.output())
        self.load_image(busybox_image(folder / "busybox.tar", self._programs["busybox"]))

    def load_image(self, path: Path) -> None:
        command = [*self._namespaces.enter, self._programs["ctr"], "--namespace=k8s.io", "images", "import", "-"]
        try:
            # By standard input, since the path may be relative, or hidden in there.
            with path.open("rb") as image:
                done = subprocess.run(command, stdin=image, env=self._namespaces.env, capture_output=True, text=True)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        if done.returncode or not done.stdout:
            cause = done.stderr.strip() or "it names no image"
            raise UserError(f"{path}: is not an uncompressed tar file as `docker save NAME:TAG` writes it: {cause}")

    def start_kubelet(self) -> Process:
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{_SOCKET}",
            # Only the API server has this certificate's key.
            "authentication": {
                "x509": {"clientCAFile": str(self._plane.client_certificate)},
                "webhook": {"enabled": False},
            },
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDomain": "cluster.local",
            "clusterDNS": [NODE_IP],
            "resolvConf": "",
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            # It may change neither the kernel's parameters nor cgroups. With no cgroups, its code for resizing a pod
            # panics, and a force-deleted pod that has resource requests can set that off.
            "featureGates": {"KubeletInUserNamespace": True, "InPlacePodVerticalScaling": False},
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            # An image that was collected could not be pulled again, and the host's disk is not the node's.
            "imageGCHighThresholdPercent": 100,
            "localStorageCapacityIsolation": False,
            "evictionHard": {"memory.available": "1Mi"},
        }
        return self.start(
            "kubelet",
            f"--config={self._plane.write('kubelet.json', json.dumps(config))}",
            f"--kubeconfig={self._plane.kubeconfig()}",
            f"--hostname-override={NODE_NAME}",
            f"--node-ip={NODE_IP}",
        )

    def start_dns(self) -> Process:
        kubernetes = f"kubernetes cluster.local {{\nkubeconfig {json.dumps(str(self._plane.kubeconfig()))} sandbox\n}}"
        corefile = self._plane.write("Corefile", f".:53 {{\nbind {NODE_IP}\nerrors\n{kubernetes}\n}}\n")
        return self.start("coredns", "-conf", str(corefile))
