"""Commands that start a control plane on this machine: sandbox and demo."""

import shlex
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kthena.api.problems import UserError
from kthena.cli import options as opt
from kthena.cli.offline import read_valid

if TYPE_CHECKING:
    from kthena.sandbox.base import BaseSandbox

_NODES = 8


@contextmanager
def _interruptible() -> Iterator[None]:
    """Turns the first signal into KeyboardInterrupt, and ignores the rest so that the clean-up can finish."""
    signals = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def interrupt(*_: object) -> None:
        for each in signals:
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for each in signals:
        signal.signal(each, interrupt)
    yield


def sandbox(
    real: Annotated[
        bool, typer.Option("--real", help="One node that runs pods, and a gateway. It needs containerd.")
    ] = False,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="For --real: a tar file from `docker save`.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(min=0, max=1000, help=f"Simulated nodes; {_NODES} by default.")] = None,
    gpus: Annotated[int, typer.Option(min=0, help="GPUs on each node. No device is behind them.")] = 8,
    kubeconfig: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Also write the kubeconfig to this new file.")
    ] = None,
    controller: Annotated[bool, typer.Option(help="Run the controller too.")] = True,
    webhook: Annotated[bool, typer.Option(help="Have the controller's webhook refuse invalid manifests.")] = True,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Start a real control plane, with simulated GPU nodes or a real one, until Ctrl-C."""
    from kthena.sandbox.cluster import Sandbox
    from kthena.sandbox.real.cluster import RealSandbox

    flags = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings)
    registry = flags.registry()
    if kubeconfig is not None and (kubeconfig.exists() or not kubeconfig.absolute().parent.is_dir()):
        raise UserError(f"--kubeconfig {kubeconfig}: must be a new file in a folder that exists")
    if real and nodes is not None:
        raise UserError("--nodes: counts simulated nodes, and --real has one real node in their place")
    for path in image or ():
        if not real:
            raise UserError("--image: needs --real, since simulated nodes run nothing")
        if not path.exists():
            raise UserError(f"--image {path}: no such file")
    nodes = _NODES if nodes is None else nodes
    box = (
        RealSandbox(registry, images=image or (), gpus=gpus, webhook=webhook)
        if real
        else Sandbox(registry, nodes=nodes, gpus=gpus, start_seconds=1, stop_seconds=0.5, webhook=webhook)
    )
    with suppress(KeyboardInterrupt), _interruptible(), box:
        if controller:
            box.start_controller(*flags.arguments())
        try:
            if kubeconfig is not None:
                shutil.copy(box.kubeconfig, kubeconfig)
            what = "a real node and a gateway" if real else f"{nodes} nodes of {gpus} GPUs"
            print(f"The sandbox is ready, with {what}. Ctrl-C removes it. In another shell:", file=sys.stderr)
            print(f"export KUBECONFIG={shlex.quote(str((kubeconfig or box.kubeconfig).absolute()))}")
            if isinstance(box, RealSandbox):
                print(f"export GATEWAY={box.gateway_url}")
            print(f'export PATH="$PATH":{shlex.quote(str(box.kubectl.parent))}', flush=True)
            _relay_until_something_stops(box)
        finally:
            if kubeconfig is not None:
                kubeconfig.unlink(missing_ok=True)


def _relay_until_something_stops(box: "BaseSandbox") -> None:
    shown = 0
    while True:
        if box.controller is not None:
            with box.controller.log.open("rb") as log:
                log.seek(shown)
                shown += sys.stderr.buffer.write(log.read())
                sys.stderr.flush()
        for process in filter(None, (*box.plane.processes.values(), box.controller)):
            if process.exit_code is not None:
                raise process.failure(f"exited with code {process.exit_code}")
        time.sleep(0.25)


def demo(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="A manifest, in place of the example.")] = None,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Watch a model come up, heal and roll out on a local control plane."""
    from kthena.cli.tour import run_tour

    flags = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings)
    registry = flags.registry()
    with resources.as_file(resources.files("kthena.cli") / "demo.yaml") as example:
        manifests = read_valid(file or str(example), registry)
    try:
        with _interruptible():
            run_tour(manifests, registry, flags.arguments())
    except KeyboardInterrupt:
        raise UserError("The demo was interrupted.") from None
