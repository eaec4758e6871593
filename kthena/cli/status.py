"""`kthena status`."""

import sys
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from kthena.cli import options as opt
from kthena.cli.connection import connected
from kthena.cli.output import Format, print_json

if TYPE_CHECKING:
    from kthena.client.client import Client


def status(
    name: opt.Name,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing it as it changes.")] = False,
    output: opt.Output = Format.TEXT,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    """Show a ModelServing's conditions, groups, roles and pods."""
    from rich.console import Console
    from rich.live import Live

    from kthena.cli.status_view import follow

    console = Console(width=None if sys.stdout.isatty() else 10_000)

    async def show(client: "Client", namespace: str) -> None:
        async with aclosing(follow(client, namespace, name)) as overviews:
            if watch and console.is_terminal and output is Format.TEXT:
                with Live(console=console, auto_refresh=False) as live:
                    async for overview in overviews:
                        live.update(overview.tree(), refresh=True)
            shown = None
            async for overview in overviews:
                if shown != (shown := overview.as_json()):
                    print_json(shown) if output is Format.JSON else console.print(overview.tree())
                    sys.stdout.flush()
                if not watch:
                    return

    with suppress(KeyboardInterrupt):
        connected(show, kubeconfig, context, namespace)
