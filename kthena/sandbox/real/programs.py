"""What the real node needs from this machine, and what to install when it is missing."""

import os
import shutil
import sys
from pathlib import Path

from kthena.api.problems import UserError
from kthena.sandbox.binaries import fetch, fetch_kubernetes

# Each program, with the package that has it on Debian and Ubuntu.
_PACKAGES = {
    "containerd": "containerd",
    "containerd-shim-runc-v2": "containerd",
    "ctr": "containerd",
    "runc": "runc",
    "busybox": "busybox-static",
    "ip": "iproute2",
    "mount": "mount",
    "nsenter": "util-linux",
    "unshare": "util-linux",
}
_WITHOUT_ROOT = {"newuidmap": "uidmap", "newgidmap": "uidmap"}
_CNI_PLUGINS = ("bridge", "host-local", "loopback")
_CNI_FOLDERS = ("/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin")


def search_path() -> str:
    # An ordinary user's PATH often lacks these, and runc and ip live there.
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def host_programs() -> dict[str, Path]:
    """By name. The CNI plugins are all in one folder."""
    if sys.platform != "linux":
        raise UserError("A real node needs Linux. Run this in a VM, or use the sandbox's simulated nodes.")
    packages = _PACKAGES | (_WITHOUT_ROOT if os.geteuid() else {})
    found = {name: shutil.which(name, path=search_path()) for name in packages}
    packages |= dict.fromkeys(_CNI_PLUGINS, "containernetworking-plugins")
    cni = next((folder for folder in _CNI_FOLDERS if Path(folder, "bridge").exists()), _CNI_FOLDERS[0])
    found |= {name: shutil.which(name, path=cni) for name in _CNI_PLUGINS}
    if missing := [name for name, path in found.items() if path is None]:
        wanted = " ".join(dict.fromkeys(packages[name] for name in missing))
        raise UserError(
            f"A real node needs programs that are not installed: {', '.join(missing)}. On Debian or Ubuntu:\n"
            f"  sudo apt-get install {wanted}"
        )
    return {name: Path(path) for name, path in found.items() if path}


def fetched_programs() -> dict[str, Path]:
    edge = fetch("traefik-3.7-coredns", ("traefik 3.7.*", "coredns"))
    return {"kubelet": fetch_kubernetes() / "kubelet", "traefik": edge / "traefik", "coredns": edge / "coredns"}
