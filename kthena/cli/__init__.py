"""The `kthena` command. Modules that need the network import it inside their commands, to keep the rest quick."""

import io
import os
import sys
from typing import Annotated

import importlib_metadata
import typer

from kthena.api.problems import UserError
from kthena.cli import convert, diff, local, logs, manifests, offline, plugins, rollout, run, scaffold, status
from kthena.cli import options as opt
from kthena.cli.go_flags import GoStyleCommand
from kthena.cli.kubectl_habits import ForwardingGroup
from kthena.cli.output import printable


def _print_version(ctx: typer.Context, asked: bool) -> None:
    if asked and not ctx.resilient_parsing:
        print(f"kthena {importlib_metadata.version('kthena')}")
        raise typer.Exit


def _root_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
    namespace: opt.Namespace = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
) -> None:
    pass


def _group_flags(
    namespace: opt.Namespace = None, context: opt.KubeContext = None, kubeconfig: opt.Kubeconfig = None
) -> None:
    pass


app = typer.Typer(
    cls=ForwardingGroup,
    callback=_root_flags,
    help="Runs large language models on Kubernetes. Every policy is a plugin.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=GoStyleCommand)(run.run)
for command in (
    local.demo,
    local.sandbox,
    offline.render,
    offline.validate,
    diff.diff,
    convert.convert,
    status.status,
    logs.logs,
    plugins.plugins,
    scaffold.new_plugin,
    offline.crd,
    manifests.manifests,
):
    app.command()(command)
app.add_typer(rollout.app, name="rollout", cls=ForwardingGroup, callback=_group_flags)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kthena")
    except UserError as error:
        print(printable(str(error), keep_lines=True), file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would complain again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
