"""`kthena diff`: which pods an edit replaces, and why."""

import asyncio
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from kthena.api.names import MODEL_SERVING
from kthena.api.problems import UserError
from kthena.cli import options as opt
from kthena.cli.connection import connected
from kthena.cli.diff_view import as_json, as_text
from kthena.cli.offline import describe_paths, errors_in, print_warnings, read_input, warnings_in
from kthena.cli.output import Format, plugin_output_aside, print_json, printable
from kthena.install.manifests import DEFAULT_NAMESPACE
from kthena.manifests.documents import Document
from kthena.offline.diff import Impact, impact, removal
from kthena.offline.pairs import pairs
from kthena.plugins.cluster import StaticSource
from kthena.plugins.registry import Registry

if TYPE_CHECKING:
    from kthena.client.client import Client

# 1 is for bad input, and 2 for a wrong command line.
_GATE_EXIT_CODE = 3
_Results = dict[tuple[str, str], Impact]
"""By namespace and name."""


class Gate(StrEnum):
    REPLACE = "replace"
    OUTAGE = "outage"


def diff(
    first: Annotated[
        str, typer.Argument(metavar="OLD", help="The file or folder that is running; - for standard input.")
    ],
    second: Annotated[str | None, typer.Argument(metavar="NEW", help="The edited file or folder.")] = None,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="MORE", help="With --live, more files or folders.")
    ] = None,
    live: Annotated[
        bool, typer.Option("--live", help="Start from the cluster, and take every argument as NEW. Writes nothing.")
    ] = False,
    fail_on: Annotated[
        Gate | None, typer.Option(help="Exit with 3 on an outage; with replace, also if a running pod is restarted.")
    ] = None,
    output: opt.Output = Format.TEXT,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help="For the objects that name none.")
    ] = None,
    context: opt.KubeContext = None,
    kubeconfig: opt.Kubeconfig = None,
    controller_namespace: Annotated[
        str, typer.Option(metavar="NAME", help="Where --live finds shared objects, such as presets.")
    ] = DEFAULT_NAMESPACE,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Say which pods an edit replaces and why, how many groups keep serving, and how many devices it takes."""
    paths = [path for path in (first, second, *(more or ())) if path is not None]
    if not live and len(paths) != 2:
        raise typer.BadParameter("give OLD and NEW, each one file or folder, or --live and any number of them")
    if not live and (context or kubeconfig or controller_namespace != DEFAULT_NAMESPACE):
        raise typer.BadParameter("--context, --kubeconfig and --controller-namespace need --live")
    opt.namespaces("--namespace", [namespace or ""])
    with plugin_output_aside():
        registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
        if live:
            results = connected(
                partial(_from_cluster, paths, registry, controller_namespace), kubeconfig, context, namespace
            )
        else:
            results = _from_files(paths[0], paths[1], registry, namespace)
    # A name is enough where only one model has it.
    uses = Counter(name for _, name in results)
    titles = {key: key[1] if uses[key[1]] == 1 else "/".join(key) for key in results}
    if output is Format.JSON:
        print_json(
            {titles[key]: {"namespace": key[0], "name": key[1]} | as_json(each) for key, each in results.items()}
        )
    else:
        print("\n".join(as_text(titles[key], key[0], each) for key, each in results.items()))
    if faults := [(key, why) for key, each in results.items() if fail_on and (why := _fault(each, fail_on))]:
        sys.stdout.flush()
        for key, why in faults:
            print(printable(f"--fail-on {fail_on}: {'/'.join(key)} {why}"), file=sys.stderr)
        raise typer.Exit(_GATE_EXIT_CODE)


def _fault(result: Impact, gate: Gate) -> str | None:
    """`replace` is the stricter gate, or a renamed model would pass it while all its pods are made anew."""
    if result.under_way:
        return None
    if result.outage:
        return "is removed while it serves" if result.model == "removed" else "has an outage"
    return "has running pods restarted" if gate is Gate.REPLACE and result.restarts_pods else None


def _from_files(old: str, new: str, registry: Registry, namespace: str | None) -> _Results:
    if old == new == "-":
        raise UserError("only one of OLD and NEW can be standard input")
    before, after = (read_input([path], namespace, may_be_empty=True) for path in (old, new))
    if errors := dict.fromkeys(errors_in(before, registry) + errors_in(after, registry)):
        raise UserError("\n".join(errors))
    if not before.servings:
        after.require_serving(describe_paths([new]))
    print_warnings(warnings_in(after, registry))
    was, now = StaticSource(before.others), StaticSource(after.others)
    results = {}
    for pair in pairs(before, after):
        running = pair.old.value if pair.old else None
        if pair.new:
            result = _at(pair.new, partial(impact, running, pair.new.value, registry, was, now))
        else:
            assert pair.old is not None
            result = _at(pair.old, partial(removal, pair.old.value, registry, was))
        results[pair.namespace, pair.name] = result
    return results


async def _from_cluster(
    paths: Sequence[str], registry: Registry, controller_namespace: str, client: "Client", namespace: str
) -> _Results:
    from kthena.cli.diff_live import LiveModel, Reader

    reader = Reader(client)

    def work() -> _Results:
        manifests = read_input(paths, namespace)
        if not reader.serves(MODEL_SERVING):
            raise UserError(f"the cluster does not serve {MODEL_SERVING.resource}; is this the right context?")
        models = [LiveModel(reader, each, manifests, registry, controller_namespace) for each in manifests.servings]
        if errors := manifests.in_order([*manifests.errors, *(error for each in models for error in each.errors)]):
            raise UserError("\n".join(map(printable, errors)))
        print_warnings(manifests.in_order(line for each in models for line in each.warnings))
        return {
            (document.value["metadata"]["namespace"], document.value["metadata"]["name"]): _at(document, model.impact)
            for document, model in zip(manifests.servings, models, strict=True)
        }

    return await asyncio.to_thread(work)


def _at(document: Document, work: Callable[[], Impact]) -> Impact:
    """Among many files, an error must say which model it is about."""
    try:
        return work()
    except UserError as error:
        about = f"{document.place('metadata.name')}: {document.value['metadata']['name']}"
        raise UserError("\n".join(f"{about}: {line}" for line in str(error).split("\n"))) from None
