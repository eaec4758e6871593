"""Commands that need no cluster: render, validate and crd."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import orjson
import typer

from kthena.api import crd as definition
from kthena.api.documents import MAX_BYTES
from kthena.api.manifests import Manifests, read_manifests
from kthena.api.problems import UserError
from kthena.cli import options as opt
from kthena.cli.output import Format, ObjectFormat, print_json, print_objects, print_table, printable, to_yaml
from kthena.plan import preview
from kthena.plugins.registry import Registry


def read_input(file: str) -> Manifests:
    if file == "-":
        return read_manifests(sys.stdin.buffer.read(MAX_BYTES + 1), "<stdin>")
    try:
        with Path(file).open("rb") as stream:
            return read_manifests(stream.read(MAX_BYTES + 1), file)
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from None


def errors_in(manifests: Manifests, registry: Registry) -> list[str]:
    errors = list(manifests.errors)
    for document in manifests.servings:
        errors += manifests.located(document, preview.check_fully(document.value, registry, manifests.others))
    return errors


def read_valid(file: str, registry: Registry) -> Manifests:
    manifests = read_input(file)
    if errors := errors_in(manifests, registry):
        raise UserError("\n".join(map(printable, errors)))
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
    registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
    if output is Format.TEXT:
        for document in read_valid(file, registry).servings:
            print(f"{document.value['metadata']['name']}: valid")
        return
    try:
        errors = errors_in(read_input(file), registry)
    except UserError as error:
        errors = str(error).splitlines()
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
    registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
    manifests = read_valid(file, registry)
    rehearsals = [preview.rehearse(document.value, registry, manifests.others) for document in manifests.servings]
    if not explain:
        print_objects([obj for rehearsal in rehearsals for obj in preview.rendered_objects(rehearsal)], output)
        return
    changes = [change for rehearsal in rehearsals for change in preview.explain(rehearsal, registry)]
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
