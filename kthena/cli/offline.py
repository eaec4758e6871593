"""Commands that need no cluster: render, validate and crd."""

import sys
from collections.abc import Iterable, Sequence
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
from kthena.manifests.documents import MAX_BYTES, Document, read_documents
from kthena.manifests.files import Manifests, gather
from kthena.manifests.folders import files_in
from kthena.offline import render as preview
from kthena.plugins.cluster import Source, StaticSource
from kthena.plugins.registry import Registry

Files = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="YAML or JSON files, or folders of them; - for standard input.")
]


def read_input(paths: Sequence[str], namespace: str | None = None, *, may_be_empty: bool = False) -> Manifests:
    files = read_files(paths)
    found = gather(files, namespace)
    # A pipe with nothing in it comes from a command that failed.
    if not may_be_empty or files.get("<stdin>") == []:
        found.require_serving(describe_paths(paths))
    return found


def read_files(paths: Sequence[str]) -> dict[str, list[Document]]:
    files, faults = {}, []
    for file in files_in(paths):
        source = "<stdin>" if file == "-" else file
        try:
            files[source] = read_documents(_read(file, source), source)
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError("\n".join(faults))
    return files


def describe_paths(paths: Sequence[str]) -> str:
    return ", ".join("<stdin>" if path == "-" else path for path in paths)


def _read(file: str, source: str) -> bytes:
    if file == "-" and sys.stdin is None:
        raise UserError(f"{source}: is closed")
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{source}: {error.strerror}") from None


def errors_in(manifests: Manifests, registry: Registry) -> list[str]:
    """In the order of their files and lines."""
    errors, outside = list(manifests.errors), StaticSource(manifests.others)
    for document in manifests.servings:
        with plugin_output_aside():
            errors += manifests.located(document, problems_in(document.value, registry, outside))
    return list(map(printable, manifests.in_order(errors)))


def problems_in(manifest: Object, registry: Registry, outside: Source) -> list[Problem]:
    misspelt = spelling_problems(manifest)
    if not misspelt:
        return preview.check_fully(manifest, registry, outside)
    return without_echoes(misspelt, preview.check(best_guess(manifest), registry, outside))


def warnings_in(manifests: Manifests, registry: Registry) -> list[str]:
    """For manifests that have no errors."""
    lines, outside = [], StaticSource(manifests.others)
    for document in manifests.servings:
        with plugin_output_aside():
            lines += manifests.located(document, preview.warnings(document.value, registry, outside))
    return list(map(printable, manifests.in_order(lines)))


def print_warnings(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(f"warning: {line}"), file=sys.stderr)


def read_valid(paths: str | Sequence[str], registry: Registry) -> Manifests:
    manifests = read_input([paths] if isinstance(paths, str) else paths)
    if errors := errors_in(manifests, registry):
        raise UserError("\n".join(errors))
    print_warnings(warnings_in(manifests, registry))
    return manifests


def validate(
    files: Files,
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
        for document in read_valid(files, registry).servings:
            print(f"{document.value['metadata']['name']}: valid")
        return
    warnings = []
    try:
        errors = errors_in(manifests := read_input(files), registry)
        warnings = [] if errors else warnings_in(manifests, registry)
    except UserError as error:
        errors = [printable(line) for line in str(error).split("\n")]
    print_json({"valid": not errors, "errors": errors, "warnings": warnings})
    raise typer.Exit(1 if errors else 0)


def render(
    files: Files,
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
        manifests = read_valid(files, registry)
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
