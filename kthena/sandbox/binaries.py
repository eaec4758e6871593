"""Finds etcd and the Kubernetes binaries, and fetches them from conda-forge on first use."""

import asyncio
import os
import platform
import sys
from pathlib import Path

from kthena.api.problems import UserError

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
KUBERNETES_VERSION = "1.34"
_PACKAGES = (f"kubernetes-server {KUBERNETES_VERSION}.*", f"kubernetes-client {KUBERNETES_VERSION}.*", "etcd")
_BRING_YOUR_OWN = f"; or put {', '.join(PROGRAMS)} in a folder and set KUBEBUILDER_ASSETS to it"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kthena"


def find_binaries() -> dict[str, Path]:
    """Those in `KUBEBUILDER_ASSETS` first. envtest's folder lacks the scheduler and the controller manager."""
    assets = os.environ.get("KUBEBUILDER_ASSETS")
    given = {name: Path(assets, name).absolute() for name in PROGRAMS if assets and Path(assets, name).is_file()}
    if len(given) == len(PROGRAMS):
        return given
    folder = fetch_kubernetes()
    return {name: folder / name for name in PROGRAMS} | given


def fetch_kubernetes() -> Path:
    return fetch(f"kubernetes-{KUBERNETES_VERSION}", _PACKAGES, _BRING_YOUR_OWN)


def fetch(name: str, packages: tuple[str, ...], otherwise: str = "") -> Path:
    """The `bin` folder of these conda-forge packages, which are installed once. `otherwise` ends each error."""
    prefix = cache_folder() / name
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    if sys.platform == "win32":
        raise UserError("The Kubernetes API server does not run on Windows. Run this under WSL 2.")
    import fcntl

    try:
        prefix.mkdir(parents=True, exist_ok=True)
        lock = (prefix / ".lock").open("w")
    except OSError as error:
        raise UserError(f"Cannot write to {prefix}: {error.strerror}. Set XDG_CACHE_HOME to another folder.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            asyncio.run(_install(prefix, packages, otherwise))
            complete.touch()
    return prefix / "bin"


async def _install(prefix: Path, packages: tuple[str, ...], otherwise: str) -> None:
    try:
        import rattler
        from rattler.exceptions import SolverError
    except ImportError:
        raise UserError(
            "The sandbox needs py-rattler to fetch its binaries. Install Kthena with its `sandbox` extra, "
            f"or run `pip install py-rattler`{otherwise}."
        ) from None
    print(f"Fetching {', '.join(packages)} into {prefix} (first use only)", file=sys.stderr)
    try:
        records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, prefix, show_progress=True)
    except SolverError:
        raise UserError(
            f"conda-forge has no {', '.join(packages)} for {platform.system()} on {platform.machine()}. "
            f"Run this on Linux, in a VM or a container if need be{otherwise}. "
            "`kthena run` works with any cluster, such as one from kind."
        ) from None
    except Exception as error:
        raise UserError(f"Could not fetch the binaries: {error}. Check the network{otherwise}.") from error
