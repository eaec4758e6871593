"""`kthena status`."""

import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from kthena.api.problems import UserError
from kthena.cli import options as opt
from kthena.cli.connection import connected
from kthena.cli.output import Format, print_json, printable

if TYPE_CHECKING:
    from kthena.cli.screen import Line
    from kthena.client.client import Client

_T = TypeVar("_T")


def status(
    name: opt.OptionalName = None,
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="List every namespace's.")] = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep showing it as it changes.")] = False,
    output: opt.Output = Format.TEXT,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    """List the ModelServings, or say what is wrong with one."""
    from kthena.cli.status_table import table_lines
    from kthena.cli.status_text import status_lines
    from kthena.cli.status_view import Overview, follow, follow_all

    if everywhere and name is not None:
        raise UserError("-A lists ModelServings, and takes no name; for one of them, give its namespace with -n")

    async def show(client: "Client", namespace: str) -> None:
        def table(overviews: list[Overview]) -> list["Line"]:
            if not (overviews or watch):
                where = "any namespace" if everywhere else f"namespace {namespace}"
                print(printable(f"There is no ModelServing in {where}."), file=sys.stderr)
                return []
            return table_lines(overviews, with_namespace=everywhere)

        if name is None:
            rounds = follow_all(client, None if everywhere else namespace)
            await _show(rounds, table, lambda overviews: [each.as_json() for each in overviews], watch, output)
        else:
            await _show(follow(client, namespace, name, events=True), status_lines, Overview.as_json, watch, output)

    with suppress(KeyboardInterrupt):
        connected(show, kubeconfig, context, namespace)


async def _show(
    rounds: AsyncGenerator[_T],
    as_lines: Callable[[_T], list["Line"]],
    as_json: Callable[[_T], object],
    watch: bool,
    output: Format,
) -> None:
    from rich.console import Console
    from rich.live import Live

    from kthena.cli.screen import fitted, whole

    console = Console(width=None if sys.stdout.isatty() else 10_000)
    async with aclosing(rounds):
        if watch and console.is_terminal and output is Format.TEXT:
            with Live(console=console, auto_refresh=False) as live:
                async for each in rounds:
                    live.update(fitted(as_lines(each), console), refresh=True)
        shown = None
        async for each in rounds:
            if shown != (shown := as_json(each)):
                if output is Format.JSON:
                    print_json(shown)
                elif lines := as_lines(each):
                    console.print(whole(lines, console), end="\n\n" if watch else "\n")
                sys.stdout.flush()
            if not watch:
                return
