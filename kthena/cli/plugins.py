"""`kthena plugins`: what is installed."""

import inspect
from collections.abc import Collection, Iterator
from typing import Annotated, Any

import orjson
import typer
from pydantic import BaseModel

from kthena.api.problems import UserError
from kthena.cli import options as opt
from kthena.cli.output import Format, plugin_output_aside, print_json, print_table, printable
from kthena.k8s.objects import Object
from kthena.plugins.base import live_fields, settings_model
from kthena.plugins.class_checks import HOOKS, cautions
from kthena.plugins.registry import Installed, Registry

_TRAITS = {
    "routesTraffic": "routes traffic",
    "listedOnce": "listed once",
    "takesNoRoles": "takes no scope.roles",
    "takesNoTarget": "takes no scope.target",
}


def plugins(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this plugin's config and schema.")] = None,
    output: opt.Output = Format.TEXT,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """List the installed plugins, or describe one."""
    with plugin_output_aside():
        registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
        found = registry.all() if name is None else [registry.get(name)]
    if name is not None:
        _describe(found[0], registry, output)
        return
    summaries = [_summary(installed, registry) for installed in found]
    if output is Format.JSON:
        print_json(summaries)
        return
    rows = [
        (each["name"] + " (default)" * each["default"], each["distribution"], each["version"], _hooks_or_error(each))
        for each in summaries
    ]
    print_table([("NAME", "DISTRIBUTION", "VERSION", "HOOKS"), *rows])


def _hooks_or_error(summary: Object) -> str:
    return f"ERROR: {summary['error']}" if summary["error"] else ", ".join(summary["hooks"])


def _summary(installed: Installed, registry: Registry) -> Object:
    return {
        "name": installed.name,
        "distribution": ", ".join(claim.distribution for claim in installed.claims),
        "version": ", ".join(claim.version for claim in installed.claims),
        "default": installed.name in registry.defaults,
        "hooks": [hook for hook in HOOKS if hook in installed.hooks],
        "error": installed.error,
    }


def _describe(installed: Installed, registry: Registry, output: Format) -> None:
    plugin = installed.plugin
    if plugin is None:
        raise UserError(installed.error)
    live, declares = live_fields(plugin).values(), installed.declarations
    details: Object = _summary(installed, registry) | {
        "description": inspect.cleandoc(plugin.__doc__ or ""),
        "reads": [kind.resource for kind in plugin.reads],
        "writes": [kind.resource for kind in plugin.writes],
        "grants": [f"{'/'.join(each.verbs)} {each.resource}.{each.group}".removesuffix(".") for each in plugin.grants],
        "crds": [each["metadata"]["name"] for each in declares.crds],
        "derived": [kind.resource for kind in declares.derived],
        "replaceable": [kind.resource for kind in declares.replaceable],
        "translates": [declares.translates.resource] if declares.translates else [],
        "routesTraffic": bool(plugin.routes_traffic),
        "listedOnce": bool(declares.listed_once),
        "takesNoRoles": bool(declares.takes_no_scope or declares.takes_no_roles),
        "takesNoTarget": bool(declares.takes_no_scope or declares.takes_no_target),
        "maxDrainSeconds": installed.max_drain_seconds if "on_pod_drain" in installed.hooks else None,
        "warnings": cautions(plugin),
        "liveFields": list(live),
        "schema": _schema(plugin),
        "settingsSchema": _schema(settings_model(plugin)),
    }
    if output is Format.JSON:
        print_json(details)
        return
    origin = f"{details['distribution']} {details['version']}".strip()
    print(printable(f"{installed.name} ({origin})\n{details['description']}\n", keep_lines=True))
    print_table(list(_declaration_rows(details)))
    for title, schema in (("Config", details["schema"]), ("Operator settings", details["settingsSchema"])):
        rows = list(_field_rows(schema, schema.get("$defs", {}), live if title == "Config" else ()))
        if rows:
            print(f"\n{title}:")
            print_table([("FIELD", "TYPE", "DEFAULT", "MEANING"), *rows], indent="  ")
    print("\nSchema:")
    print_json(details["schema"])


def _declaration_rows(details: Object) -> Iterator[tuple[str, str]]:
    for key in ("hooks", "reads", "writes", "grants", "crds", "derived", "replaceable", "translates"):
        if details[key] or key in ("hooks", "reads", "writes"):
            yield f"{key.title()}:", ", ".join(details[key]) or "-"
    if traits := [words for key, words in _TRAITS.items() if details[key]]:
        yield "Declares:", ", ".join(traits)
    if details["maxDrainSeconds"] is not None:
        yield "Drains:", f"for at most {details['maxDrainSeconds']:g} s"


def _field_rows(
    schema: Object, definitions: Object, live: Collection[str], prefix: str = ""
) -> Iterator[tuple[str, str, str, str]]:
    """One row for each field, followed by those of the fields inside it."""
    for key, field in schema.get("properties", {}).items():
        meaning = " ".join(field.get("description", "").split())
        yield prefix + key + " (live)" * (key in live), _type(field, definitions), _default(key, schema), meaning
        for option in field.get("anyOf", [field]):
            name = _referred(option.get("items", option))
            if name in definitions:
                # A model may hold itself, so each is opened only once on the way down.
                rest = {other: definition for other, definition in definitions.items() if other != name}
                yield from _field_rows(definitions[name], rest, (), f"{prefix}{key}{'[]' * ('items' in option)}.")


def _referred(field: Any) -> str:
    return str(field.get("$ref", "")).rpartition("/")[2] if isinstance(field, dict) else ""


def _schema(model: type[BaseModel]) -> Object:
    try:
        return model.model_json_schema()
    except Exception as error:
        raise UserError(f"{model.__name__} has no JSON schema: {error}") from error


def _default(key: str, schema: Object) -> str:
    default = schema["properties"][key].get("default")
    return (
        "required" if key in schema.get("required", ()) else "-" if default is None else orjson.dumps(default).decode()
    )


def _type(field: Any, definitions: Object) -> str:
    if not isinstance(field, dict):
        return "any"
    if "$ref" in field:
        return _type(definitions.get(_referred(field), {"type": "object"}), {})
    if options := field.get("anyOf") or field.get("oneOf"):
        return " or ".join(dict.fromkeys(_type(each, definitions) for each in options if each.get("type") != "null"))
    if "enum" in field or "const" in field:
        return " or ".join(map(str, field.get("enum") or [field["const"]]))
    if field.get("items"):
        return f"list of {_type(field['items'], definitions)}"
    return str(field.get("format") or field.get("type") or "any")
