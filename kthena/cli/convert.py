"""`kthena convert`."""

import sys
from copy import deepcopy
from typing import Annotated

import typer

from kthena.api.problems import Problem, UserError
from kthena.cli import options as opt
from kthena.cli.offline import Files, describe_paths, problems_in, read_files
from kthena.cli.output import ObjectFormat, plugin_output_aside, print_objects, printable
from kthena.k8s.objects import Object
from kthena.manifests.files import gather
from kthena.offline import convert as conversion
from kthena.offline.render import warnings
from kthena.plugins.cluster import StaticSource
from kthena.plugins.translator import translating, translators


def convert(
    files: Files,
    output: opt.ObjectOutput = ObjectFormat.YAML,
    models_only: Annotated[
        bool, typer.Option("--models-only", help="Print only the new ModelServings, to start them first.")
    ] = False,
    translate: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="The plugins to translate with. By default, all that can.")
    ] = None,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Print the files with each LeaderWorkerSet, or another plugin's kind, as a ModelServing."""
    read = read_files(files)
    # Gathering drops nulls, and other documents pass through as they are.
    found = gather(deepcopy(read))
    if found.errors:
        raise UserError("\n".join(found.errors))
    with plugin_output_aside():
        registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
        chosen = translators(registry, opt.translated(translate) or translating(registry))
        outside = StaticSource(found.others)

        def check(serving: Object) -> list[Problem]:
            return problems_in(serving, registry, outside) or list(warnings(serving, registry, outside))

        result = conversion.convert([each for documents in read.values() for each in documents], chosen, check)
    if result.errors:
        raise UserError("\n".join(result.errors))
    if not result.objects:
        raise UserError(f"{describe_paths(files)}: is empty")
    kinds = " or ".join(each.kind.kind for each in chosen) or "kind that a plugin translates"
    for note in result.notes if result.models else [f"{describe_paths(files)}: holds no {kinds}, so nothing changes"]:
        print(printable(note), file=sys.stderr)
    # People keep this file, so its keys stay in their order.
    print_objects(result.models if models_only else result.objects, output, sort_keys=False)
