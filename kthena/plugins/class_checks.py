"""Checks a plugin class against the hook specs when it is loaded, so that no mistake passes silently."""

import inspect
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from kthena import hookspecs
from kthena.api.problems import suggest
from kthena.k8s.kinds import Kind
from kthena.plugins.base import PROJECT, Grant, Plugin, settings_model

HOOKS: dict[str, tuple[str, ...]] = {
    name: tuple(inspect.signature(spec).parameters)
    for name, spec in vars(hookspecs).items()
    if inspect.isfunction(spec) and hasattr(spec, f"{PROJECT}_spec")
}
SHAPING_HOOKS = frozenset({"on_pod_create", "podgroup_strategy"})
IO_HOOKS = frozenset({"on_pod_ready", "check_rollout", "on_pod_drain", "on_pod_removed", "on_event"})
# The other hooks are called plugin by plugin, so that one's failure does not hide another's result.
WRAPPABLE_HOOKS = SHAPING_HOOKS | {"deletion_cost", "revision_hash"}


class Implementation:
    """One `@hookimpl` method."""

    def __init__(self, attribute: str, function: Any, takes_self: bool) -> None:
        self.attribute = attribute
        self.function = function
        self.options: dict[str, Any] = dict(getattr(function, f"{PROJECT}_impl"))
        self.hook: str = self.options.get("specname") or attribute
        self.is_wrapper = bool(self.options.get("wrapper"))
        parameters = list(inspect.signature(function).parameters.values())
        self.lacks_self = takes_self and (not parameters or parameters[0].name in HOOKS.get(self.hook, ()))
        self.parameters = parameters[takes_self:]
        self.arguments = tuple(parameter.name for parameter in self.parameters)


def _methods(plugin: type[Plugin]) -> Iterator[tuple[str, Any, bool]]:
    members = {name: member for base in reversed(plugin.__mro__) for name, member in vars(base).items()}
    for attribute, member in members.items():
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if inspect.isfunction(function):
            yield attribute, function, not isinstance(member, staticmethod)


def implementations(plugin: type[Plugin]) -> list[Implementation]:
    return [Implementation(*method) for method in _methods(plugin) if hasattr(method[1], f"{PROJECT}_impl")]


def faults(plugin: object) -> list[str]:
    """Why this cannot be loaded as a plugin."""
    if not (isinstance(plugin, type) and issubclass(plugin, Plugin)):
        return ["is not a subclass of kthena.Plugin"]
    found = [
        f"{attribute} is named like a hook but lacks @hookimpl"
        for attribute, function, _ in _methods(plugin)
        if attribute in HOOKS and not hasattr(function, f"{PROJECT}_impl")
    ]
    methods = {attribute for attribute, _, _ in _methods(plugin)}
    found += [
        f"{hook} must be a plain method"
        for hook in HOOKS
        if hook not in methods and inspect.getattr_static(plugin, hook, None) is not None
    ]
    implemented = implementations(plugin)
    found += [f"{each.hook} {fault}" for each in implemented for fault in _implementation_faults(each)]
    hooks = [each.hook for each in implemented]
    found += [f"{hook} is implemented twice" for hook in sorted(set(hooks)) if hooks.count(hook) > 1]
    found += _declaration_faults(plugin)
    settings: object = settings_model(plugin)
    if not (isinstance(settings, type) and issubclass(settings, BaseModel)):
        found.append("Settings must be a subclass of kthena.ConfigModel")
    return found


def _declaration_faults(plugin: type[Plugin]) -> list[str]:
    found = []
    for declaration, item_type in (
        ("reads", Kind),
        ("derived", Kind),
        ("writes", Kind),
        ("replaceable", Kind),
        ("grants", Grant),
    ):
        items = getattr(plugin, declaration, None)
        if not (isinstance(items, tuple) and all(isinstance(item, item_type) for item in items)):
            found.append(f"{declaration} must be a class-level tuple of kthena.{item_type.__name__}")
    if not found:
        unwritten = [kind for kind in plugin.replaceable if kind not in plugin.writes]
        found += [f"replaceable has {kind.resource}, which is not in writes" for kind in unwritten]
    for declaration in ("listed_once", "takes_no_scope", "takes_no_roles", "takes_no_target"):
        if not isinstance(getattr(plugin, declaration, None), bool | str):
            found.append(f"{declaration} must be a class-level bool, or a str that gives the reason")
    return found


def _implementation_faults(each: Implementation) -> Iterator[str]:
    if each.hook not in HOOKS:
        yield "is not a hook" + suggest(each.hook, HOOKS)
        return
    if each.lacks_self:
        yield "must take self as its first argument"
    for parameter in each.parameters:
        if parameter.name not in HOOKS[each.hook]:
            yield f"has no argument {parameter.name!r}" + suggest(parameter.name, HOOKS[each.hook])
        elif parameter.default is not parameter.empty or parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            yield f"must take {parameter.name!r} as a plain argument with no default"
    for option in ("tryfirst", "trylast"):
        if each.options.get(option):
            yield f"cannot be {option}: spec.plugins sets the order"
    if each.options.get("hookwrapper"):
        yield "must use wrapper=True, not hookwrapper=True"
    if each.is_wrapper and each.hook not in WRAPPABLE_HOOKS:
        yield "cannot be a wrapper"
    elif each.is_wrapper and not inspect.isgeneratorfunction(each.function):
        yield "is a wrapper, so it must yield"
    elif each.hook in IO_HOOKS and (
        inspect.isgeneratorfunction(each.function) or inspect.isasyncgenfunction(each.function)
    ):
        yield "must not yield"
    if inspect.iscoroutinefunction(each.function) and each.hook not in IO_HOOKS:
        yield "cannot be async: it is a pure hook"
