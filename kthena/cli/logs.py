"""`kthena logs`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from kthena.cli import options as opt
from kthena.cli.connection import connected

if TYPE_CHECKING:
    from kthena.client.client import Client


def logs(
    name: opt.Name,
    role: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this role's pods.")] = None,
    group: Annotated[list[str] | None, typer.Option(metavar="N", help="Only this group's, by number or name.")] = None,
    failing: Annotated[bool, typer.Option("--failing", help="Only the pods that are in trouble.")] = False,
    container: Annotated[
        str | None,
        typer.Option("--container", "-c", metavar="NAME", help="By default, the one that fails, or else the first."),
    ] = None,
    previous: Annotated[bool, typer.Option("--previous", "-p", help="The run before the last restart.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing, from new pods too.")] = False,
    tail: Annotated[int, typer.Option(min=-1, metavar="N", help="The last N lines of each; -1 for all.")] = -1,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    """Print the logs of a ModelServing's pods."""
    from kthena.cli.log_sources import Selection
    from kthena.cli.log_streams import follow_logs, print_logs

    selection = Selection(role or (), group or (), failing, container, previous)
    # A previous run has ended, so there is nothing to follow.
    read = follow_logs if follow and not previous else print_logs

    async def show(client: "Client", namespace: str) -> None:
        await read(client, namespace, name, selection, tail)

    with suppress(KeyboardInterrupt):
        connected(show, kubeconfig, context, namespace)
