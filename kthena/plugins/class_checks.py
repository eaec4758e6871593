"""Checks a plugin class against the hook specs when it is loaded, so that no mistake passes silently."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from kthena import hookspecs
from kthena.api.problems import suggest
from kthena.k8s.kinds import Kind
from kthena.plugins.base import PROJECT, Grant, Plugin, settings_model
from kthena.plugins.declarations import ignored_declarations

HOOKS: dict[str, tuple[str, ...]] = {
    name: tuple(inspect.signature(spec).parameters)
    for name, spec in vars(hookspecs).items()
    if inspect.isfunction(spec) and hasattr(spec, f"{PROJECT}_spec")
}
# The first release reserved only these names. Never add to them: that would stop a released plugin from loading.
_FIRST_HOOKS = frozenset(
    {
        *("expand_chain", "validate_spec", "revision_hash", "on_pod_create", "podgroup_strategy", "on_pod_ready"),
        *("deletion_cost", "serving_companions", "group_companions", "role_companions"),
        *("steer_rollout", "check_rollout", "status_conditions"),
    }
)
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
    found = list(_unmarked(plugin, _FIRST_HOOKS))
    implemented = implementations(plugin)
    found += [f"{each.hook} {fault}" for each in implemented for fault in _implementation_faults(each)]
    hooks = [each.hook for each in implemented]
    found += [f"{hook} is implemented twice" for hook in sorted(set(hooks)) if hooks.count(hook) > 1]
    found += _declaration_faults(plugin)
    settings: object = settings_model(plugin)
    if not (isinstance(settings, type) and issubclass(settings, BaseModel)):
        found.append("Settings must be a subclass of kthena.ConfigModel")
    return found


def cautions(plugin: type[Plugin]) -> list[str]:
    """What is a mistake in a new plugin, but may be innocent in one that is older than the name."""
    return [*_unmarked(plugin, HOOKS.keys() - _FIRST_HOOKS), *ignored_declarations(plugin)]


def _unmarked(plugin: type[Plugin], hooks: Iterable[str]) -> Iterator[str]:
    """The members that are named like one of these hooks, but will not be called."""
    methods = {attribute: function for attribute, function, _ in _methods(plugin)}
    for hook in sorted(hooks):
        if hook in methods:
            if not hasattr(methods[hook], f"{PROJECT}_impl"):
                yield f"{hook} is named like a hook but lacks @hookimpl"
        elif inspect.getattr_static(plugin, hook, None) is not None:
            yield (
                f"{hook} must be a plain method"
                if hook in _FIRST_HOOKS
                else f"{hook} is named like a hook but is not a plain method"
            )


def _declaration_faults(plugin: type[Plugin]) -> Iterator[str]:
    for declaration, item_type in (("reads", Kind), ("writes", Kind), ("grants", Grant)):
        items = getattr(plugin, declaration, None)
        if not (isinstance(items, tuple) and all(isinstance(item, item_type) for item in items)):
            yield f"{declaration} must be a class-level tuple of kthena.{item_type.__name__}"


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
