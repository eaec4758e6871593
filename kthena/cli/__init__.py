"""The `kthena` command. Modules that need the network import it inside their commands, to keep the rest quick."""

import io
import os
import sys

import typer

from kthena.api.problems import UserError
from kthena.cli import diff, local, manifests, offline, plugins, rollout, run, scaffold, status
from kthena.cli.go_flags import GoStyleCommand
from kthena.cli.output import printable

app = typer.Typer(
    help="Runs large language models on Kubernetes. Every policy is a plugin.",
    no_args_is_help=True,
    add_completion=False,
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
    status.status,
    plugins.plugins,
    scaffold.new_plugin,
    offline.crd,
    manifests.manifests,
):
    app.command()(command)
app.add_typer(rollout.app, name="rollout")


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
