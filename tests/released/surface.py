"""The public surface as lines of text, one fact each, so that two releases compare as sets."""

import dataclasses
import inspect
import json
from enum import EnumType
from importlib.metadata import distribution
from typing import get_type_hints

import typer
from pydantic import BaseModel

import kthena
import kthena.testing
from kthena import hookspecs
from kthena.cli import app, go_flags
from kthena.testing import fixtures

REQUIRED = " is required"


def surface(sandbox):
    """A running sandbox is needed, since its attributes appear when it starts."""
    return {
        *_exports(kthena),
        *_exports(kthena.testing),
        *(f"kthena.testing.Sandbox.{name}" for name in vars(sandbox) if not name.startswith("_")),
        *_class("kthena.testing.Sandbox.api", type(sandbox.api), constructed=False),
        *(f"fixture {name}" for name, each in vars(fixtures).items() if "fixture" in type(each).__name__.lower()),
        *_hooks(),
        *_plugins(),
        *_command("kthena", typer.main.get_command(app)),
        *(f"command kthena run: --{flag}" for flag in go_flags._IGNORED_VALUES | go_flags._IGNORED_SWITCHES),
    }


def breaks(released, today):
    """What a program written against the release would trip over: a fact that is gone, or a new demand."""
    gone = [f"gone: {fact}" for fact in released - today if not fact.endswith(REQUIRED)]
    demands = [fact for fact in today - released if fact.endswith(REQUIRED)]
    return sorted(gone + [f"new: {fact}" for fact in demands if fact.rpartition(": ")[0] in released])


def _exports(module):
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield path
        if inspect.isclass(value):
            yield from _class(path, value)
        elif inspect.isfunction(value):
            yield from _parameters(path, value)


def _class(path, cls, constructed=True):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kthena")]
    if issubclass(cls, BaseModel):
        yield from (f"{path}: {name}{REQUIRED}" for name, field in cls.model_fields.items() if field.is_required())
    elif constructed and any("__init__" in vars(base) for base in ours):
        yield from _parameters(path, cls)
    for name in {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}:
        if name.startswith(("_", "model_")) and name not in _fields(cls):
            continue
        yield f"{path}.{name}"
        member = inspect.getattr_static(cls, name, None)
        if inspect.isfunction(member):
            yield from _parameters(f"{path}.{name}", member)
        elif isinstance(member, str) and name.isupper():
            yield f"{path}.{name} = {member}"


def _fields(cls):
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [field.name for field in fields if not field.name.startswith("_")]


def _parameters(path, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.name.startswith("_"):
            continue
        yield f"{path}: {each.name}"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{path}: {each.name} is argument {position + 1}"
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}: {each.name}{REQUIRED}"


def _hooks():
    # An implementation takes any of the arguments, by name, so neither their order nor a new one matters.
    for name, spec in vars(hookspecs).items():
        if inspect.isfunction(spec) and hasattr(spec, "kthena_spec"):
            yield f"hook {name}"
            yield from (f"hook {name}: {argument}" for argument in inspect.signature(spec).parameters)


def _plugins():
    for entry in distribution("kthena").entry_points.select(group="kthena.plugins"):
        plugin = entry.load()
        yield f"plugin {entry.name}"
        for part, model in (("config", plugin), ("settings", getattr(plugin, "Settings", kthena.ConfigModel))):
            schema = model.model_json_schema()
            yield from _schema(f"plugin {entry.name} {part}", schema, schema.get("$defs", {}))


def _schema(path, schema, definitions):
    yield path
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from _schema(path, choice, definitions)
    for value in schema.get("enum", [schema["const"]] if "const" in schema else ()):
        yield f"{path} = {json.dumps(value)}"
    yield from (f"{path}: {name}{REQUIRED}" for name in schema.get("required", ()))
    inner = {f".{name}": each for name, each in schema.get("properties", {}).items()}
    for step, each in (inner | {"[]": schema.get("items"), ".*": schema.get("additionalProperties")}).items():
        if isinstance(each, dict):
            yield from _schema(path + step, each, definitions)


def _command(name, command):
    path = f"command {name}"
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        is_argument = each in arguments
        spellings = [f"argument {arguments.index(each) + 1}"] if is_argument else [*each.opts, *each.secondary_opts]
        annotation = get_type_hints(command.callback).get(each.name)
        for spelling in spellings:
            yield f"{path}: {spelling}"
            if isinstance(annotation, EnumType):
                yield from (f"{path}: {spelling} = {choice.value}" for choice in annotation)
        if each.required:
            yield f"{path}: {spellings[0]}{REQUIRED}"
    for inner, each in getattr(command, "commands", {}).items():
        yield from _command(f"{name} {inner}", each)
