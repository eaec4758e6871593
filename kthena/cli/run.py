"""`kthena run`: the controller."""

import asyncio
import logging
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from kthena.cli import options as opt
from kthena.cli.connection import connected
from kthena.cli.logs import configure_logs
from kthena.cli.output import Format, printable

if TYPE_CHECKING:
    from kthena.controller.manager import Manager
    from kthena.kube.client import Client


def run(
    kubeconfig: opt.Kubeconfig = None,
    context: opt.KubeContext = None,
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", metavar="A,B", help="Serve only these namespaces.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the next writes, make none, and exit.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="ModelServings reconciled at once.")] = 16,
    hook_timeout: Annotated[
        float, typer.Option(min=0.01, metavar="SECONDS", help="The limit for a hook that does I/O.")
    ] = 60,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
    log_format: Annotated[Format, typer.Option()] = Format.TEXT,
    verbosity: Annotated[int, typer.Option("--v", "-v", help="From 4 up, every write is logged.")] = 0,
) -> None:
    """Run the controller."""
    from kthena.controller.manager import Manager, Options

    configure_logs(log_format, logging.DEBUG if verbosity >= 4 else logging.INFO)
    registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
    options = Options(opt.split(",".join(namespace or ())), workers, hook_timeout)

    async def serve(client: "Client", own_namespace: str) -> None:
        manager = Manager(client, registry, options, own_namespace)
        if dry_run:
            await client.request("GET", "/version")
        async with manager.watching():
            await (_list_writes(manager) if dry_run else manager.run())

    async def until_signalled(client: "Client", own_namespace: str) -> None:
        task = asyncio.create_task(serve(client, own_namespace))
        for each in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError):
                asyncio.get_running_loop().add_signal_handler(each, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    connected(until_signalled, kubeconfig, context)


async def _list_writes(manager: "Manager") -> None:
    from kthena.controller.manager import describe_next_plan

    keys = manager.serving_keys()
    for key in keys:
        for line in await manager.observe(key, describe_next_plan) or ["nothing to do"]:
            print(printable(f"{key[0]}/{key[1]}: {line}"))
    if not keys:
        print("There is no ModelServing.")
