"""The plugins that this process may use. One that cannot load affects only the chains that list it."""

import importlib
import logging
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from importlib_metadata import entry_points
from pydantic import BaseModel, ValidationError

from kthena.api.problems import UserError, model_problems, suggest
from kthena.plugins.base import Plugin, settings_model
from kthena.plugins.class_checks import SHAPING_HOOKS, Implementation, cautions, faults, implementations
from kthena.plugins.declarations import Declarations, declarations
from kthena.plugins.operator_settings import OperatorChoices

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "kthena.plugins"
DEFAULT_PLUGINS = ("volcano-gang", "headless-service", "pod-deletion-cost", "content-hash")
PLUGIN_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


@dataclass(frozen=True)
class Claim:
    """Someone's offer of a plugin under a name."""

    target: str | type[Plugin]
    distribution: str
    version: str = ""


@dataclass(slots=True)
class Usage:
    """The calls to one hook of one plugin, since the process started."""

    calls: int = 0
    errors: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Installed:
    """A name, and either its class or why it has none."""

    name: str
    claims: Sequence[Claim]
    plugin: type[Plugin] | None = None
    error: str | None = None
    hooks: Mapping[str, Implementation] = field(default_factory=dict)
    settings: BaseModel | None = None
    allow_cluster_scoped: bool = False
    max_drain_seconds: float = 0

    @cached_property
    def usage(self) -> dict[str, Usage]:
        return {hook: Usage() for hook in self.hooks}

    @property
    def declarations(self) -> Declarations:
        return declarations(self.plugin) if self.plugin else Declarations()

    @property
    def shapes_pods(self) -> bool:
        return not SHAPING_HOOKS.isdisjoint(self.hooks)


class Registry:
    """Finds plugins by name, and imports each one when it is first asked for."""

    def __init__(
        self,
        extra: Mapping[str, str | type[Plugin]] | None = None,
        *,
        defaults: Sequence[str] = DEFAULT_PLUGINS,
        allow: Iterable[str] | None = None,
        choices: Mapping[str, OperatorChoices] | None = None,
    ) -> None:
        self._choices = dict(choices or {})
        self._claims = _claims(extra or {})
        self._loaded: dict[str, Installed] = {}
        self.mandatory = tuple(name for name, choice in self._choices.items() if choice.mandatory)
        self.defaults = tuple(dict.fromkeys((*defaults, *self.mandatory)))
        self._allowed = None if allow is None else {*allow, *self.defaults, *(extra or ())}
        named = {"--default-plugins": defaults, "--allow-plugins": allow or (), "--plugin-settings": self._choices}
        for flag, listed in named.items():
            for name in listed:
                if name not in self._claims:
                    raise UserError(f"{flag}: no plugin {name!r} is installed" + suggest(name, self._claims))

    @property
    def names(self) -> list[str]:
        return sorted(self._claims)

    def all(self) -> list[Installed]:
        return [self.get(name) for name in self.names]

    def is_allowed(self, name: str) -> bool:
        return self._allowed is None or name in self._allowed

    def get(self, name: str) -> Installed:
        if name not in self._claims:
            hint = suggest(name, filter(self.is_allowed, self._claims))
            return Installed(name, (), error=f"no plugin {name!r} is installed{hint}")
        if name not in self._loaded:
            try:
                self._loaded[name] = self._load(name)
            except UserError as error:
                self._loaded[name] = Installed(name, self._claims[name], error=f"plugin {name!r} {error}")
        return self._loaded[name]

    def _load(self, name: str) -> Installed:
        claims = self._claims[name]
        if not self.is_allowed(name):
            raise UserError("is not in the controller's --allow-plugins")
        if len(claims) > 1:
            raise UserError(f"is claimed by {' and '.join(sorted(c.distribution for c in claims))}; remove all but one")
        if not PLUGIN_NAME.fullmatch(name):
            raise UserError("needs a name of letters, digits, '-', '_' and '.'")
        plugin = _import(claims[0].target)
        if found := faults(plugin):
            raise UserError("cannot be loaded: " + "; ".join(found))
        for caution in cautions(plugin):
            log.warning("plugin %r: %s", name, caution)
        choice = self._choices.get(name, OperatorChoices())
        try:
            settings = settings_model(plugin).model_validate(choice.settings, by_name=False, by_alias=True)
        except ValidationError as error:
            problems = model_problems(error, settings_model(plugin), (name, "settings"))
            raise UserError("has bad --plugin-settings: " + "; ".join(map(str, problems))) from None
        except Exception as error:
            raise UserError(f"failed to read its settings: {type(error).__name__}: {error}") from error
        hooks = {each.hook: each for each in implementations(plugin)}
        if "expand_chain" in hooks and name in self.defaults:
            raise UserError("rewrites the chain, so it must be listed in spec.plugins and cannot be a default")
        return Installed(
            name, claims, plugin, None, hooks, settings, choice.allow_cluster_scoped, choice.max_drain_seconds
        )


def _claims(extra: Mapping[str, str | type[Plugin]]) -> dict[str, list[Claim]]:
    claims: dict[str, list[Claim]] = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        origin = (point.dist.name, point.dist.version) if point.dist else ("unknown", "")
        claims.setdefault(point.name, []).append(Claim(point.value, *origin))
    for name, target in extra.items():
        spelled = target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"
        if all(claim.target != spelled for claim in claims.setdefault(name, [])):
            claims[name].append(Claim(target, "--plugin"))
    # A plugin with no package yet is usually a file in the working directory. Last, so that it shadows nothing.
    if any(isinstance(target, str) for target in extra.values()) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return claims


def _import(target: str | type[Plugin]) -> Any:
    if not isinstance(target, str):
        return target
    # An entry point may end with "[extra]".
    module, _, attribute = target.partition("[")[0].partition(":")
    try:
        found: Any = importlib.import_module(module.strip())
        for part in attribute.strip().split(".") if attribute else ():
            found = getattr(found, part)
    except (Exception, SystemExit) as error:
        raise UserError(f"failed to import {target}: {type(error).__name__}: {error}") from error
    return found
