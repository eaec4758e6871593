"""Commands that need no cluster: render, validate and crd."""

import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import orjson
import typer

from kthena.api import crd as definition
from kthena.api.lenient import best_guess, without_echoes
from kthena.api.parsing import spelling_problems
from kthena.api.problems import Problem, UserError
from kthena.cli import options as opt
from kthena.cli.output import (
    Format,
    ObjectFormat,
    plugin_output_aside,
    print_json,
    print_objects,
    print_table,
    printable,
    to_yaml,
)
from kthena.k8s.objects import Object
from kthena.manifests.documents import MAX_BYTES
from kthena.manifests.files import Manifests, read_manifests
from kthena.offline import render as preview
from kthena.plugins.cluster import StaticSource
from kthena.plugins.registry import Registry


def read_input(file: str) -> Manifests:
    source = "<stdin>" if file == "-" else file
    if file == "-" and sys.stdin is None:
        raise UserError(f"{source}: is closed")
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            return read_manifests(stream.read(MAX_BYTES + 1), source)
    except OSError as error:
        raise UserError(f"{source}: {error.strerror}") from None


def errors_in(manifests: Manifests, registry: Registry) -> list[str]:
    """In the order of their lines."""
    errors = list(manifests.errors)
    for document in manifests.servings:
        with plugin_output_aside():
            errors += manifests.located(document, _problems(document.value, registry, manifests.others))
    start = len(manifests.servings[0].source) + 1
    return sorted(dict.fromkeys(map(printable, errors)), key=lambda error: _line_in(error, start))


def _line_in(error: str, start: int) -> int:
    number = error[start:].partition(":")[0]
    return int(number) if number.isdecimal() else 0


def _problems(manifest: Object, registry: Registry, others: list[Object]) -> list[Problem]:
    misspelt = spelling_problems(manifest)
    if not misspelt:
        return preview.check_fully(manifest, registry, StaticSource(others))
    return without_echoes(misspelt, preview.check(best_guess(manifest), registry, StaticSource(others)))


def read_valid(file: str, registry: Registry) -> Manifests:
    manifests = read_input(file)
    if errors := errors_in(manifests, registry):
        raise UserError("\n".join(errors))
    return manifests


def validate(
    file: opt.File,
    output: opt.Output = Format.TEXT,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Check ModelServings and their plugin chains."""
    with plugin_output_aside():
        registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
    if output is Format.TEXT:
        for document in read_valid(file, registry).servings:
            print(f"{document.value['metadata']['name']}: valid")
        return
    try:
        errors = errors_in(read_input(file), registry)
    except UserError as error:
        errors = [printable(line) for line in str(error).split("\n")]
    print_json({"valid": not errors, "errors": errors})
    raise typer.Exit(1 if errors else 0)


def render(
    file: opt.File,
    output: opt.ObjectOutput = ObjectFormat.YAML,
    explain: Annotated[bool, typer.Option("--explain", help="Show which plugin changed which field of a pod.")] = False,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Print the objects that the controller would create."""
    with plugin_output_aside():
        registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
        manifests = read_valid(file, registry)
        simulators = [
            preview.simulate(document.value, registry, StaticSource(manifests.others))
            for document in manifests.servings
        ]
        changes = [change for each in simulators for change in preview.explain(each)] if explain else []
    if not explain:
        print_objects([obj for simulator in simulators for obj in preview.rendered_objects(simulator)], output)
        return
    if output is ObjectFormat.JSON:
        print_json(list(map(asdict, changes)))
        return
    for pod in dict.fromkeys(change.pod for change in changes):
        print(pod)
        print_table([(each.plugin, each.path, _describe(each)) for each in changes if each.pod == pod], indent="  ")
    if not changes:
        print("No plugin changes a pod.")


def _describe(change: preview.Change) -> str:
    old, new = (orjson.dumps(value).decode() for value in (change.old, change.new))
    return f"+ {new}" if change.old is None else f"- {old}" if change.new is None else f"{old} -> {new}"


def crd(output: opt.ObjectOutput = ObjectFormat.YAML) -> None:
    """Print the ModelServing CRD."""
    if output is ObjectFormat.JSON:
        print_json(definition.crd())
    else:
        print(to_yaml([definition.crd()]), end="")
