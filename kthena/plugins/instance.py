"""A plugin as one entry of a chain configures it, and the guard around each call to it."""

import copy
import logging
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from pydantic import ValidationError

from kthena.api.models import PluginEntry, PluginScope
from kthena.api.problems import Problem, UserError, model_problems, suggest
from kthena.k8s.objects import canonical
from kthena.plugins.base import InvalidSpecError, Plugin, live_fields
from kthena.plugins.class_checks import IO_HOOKS
from kthena.plugins.cluster import KindUnavailableError
from kthena.plugins.contexts import Context, ServingContext
from kthena.plugins.failures import note_failure
from kthena.plugins.registry import Installed

log = logging.getLogger(__name__)
# A slow hook matters in the controller, which sets up a log. A command would print it among its errors.
log.addHandler(logging.NullHandler())
_T = TypeVar("_T")

# A pure hook holds up its namespace's plans while it runs, and should take microseconds.
SLOW_HOOK_SECONDS = 0.1
TARGETS = ("All", "Entry", "Worker")


class HookError(UserError):
    """A hook raised, or broke its contract."""

    def __init__(self, plugin: str, hook: str, cause: BaseException) -> None:
        self.blames_spec = isinstance(cause, InvalidSpecError)
        explained = self.blames_spec or isinstance(cause, UserError)
        detail = str(cause) if explained else f"{type(cause).__name__}: {cause}".removesuffix(": ")
        super().__init__(f"plugin {plugin!r} failed in {hook}: {detail}")
        self.crash = None if explained else cause
        self.reason = "KindUnavailable" if isinstance(cause, KindUnavailableError) else "PluginFailed"
        self._summary = f"plugin {plugin!r} failed in {hook} with {type(cause).__name__}"

    def for_log(self) -> str:
        """Where it failed, without the exception's text, which may quote config or a token."""
        frames = traceback.extract_tb(self.crash.__traceback__) if self.crash else ()
        return self._summary + "".join(f", at {each.filename}:{each.lineno}" for each in list(frames)[:-4:-1])


@dataclass(frozen=True, eq=False)
class PluginInstance:
    """A parsed entry of `spec.plugins`. It has a plugin, or else problems whose paths start inside the entry."""

    entry: PluginEntry
    installed: Installed
    plugin: Plugin | None = None
    problems: tuple[Problem, ...] = ()

    @property
    def name(self) -> str:
        return self.entry.name

    @cached_property
    def scope(self) -> PluginScope:
        return self.entry.scope or PluginScope()

    @cached_property
    def meaning(self) -> tuple[str, bytes]:
        """The name and the config, with defaults filled in and live fields left out."""
        assert self.plugin is not None
        config = self.plugin.model_dump(exclude=set(live_fields(type(self.plugin))))
        return self.name, canonical(_plain(config))

    @property
    def has_state(self) -> bool:
        """Its class declares private attributes, which is how a frozen plugin remembers something."""
        return self.plugin is not None and self.plugin.__private_attributes__.keys() != {"_settings"}

    def implements(self, hook: str) -> bool:
        return self.plugin is not None and hook in self.installed.hooks

    def start(self, hook: str, **arguments: Any) -> Any:
        """Calls the implementation, unguarded, with the arguments that it takes."""
        assert self.plugin is not None
        implementation = self.installed.hooks[hook]
        self.installed.usage[hook].calls += 1
        if "ctx" in implementation.arguments:
            arguments["ctx"] = self._own_context(arguments["ctx"], may_read=hook != "on_pod_create")
        return getattr(self.plugin, implementation.attribute)(*map(arguments.get, implementation.arguments))

    def call(self, hook: str, check: Callable[[Any], _T], **arguments: Any) -> _T:
        with self.guard(hook):
            return check(self.start(hook, **arguments))

    def guard(self, hook: str) -> "Guard":
        return Guard(self, hook)

    def _own_context(self, ctx: Context, *, may_read: bool) -> Context:
        assert self.plugin is not None
        # A copy, without the cost of a frozen class's `__init__`.
        own = object.__new__(type(ctx))
        vars(own).update(vars(ctx), scope=self.scope)
        if may_read:
            vars(own)["cluster"] = ctx.cluster._for_plugin(self.plugin, ctx.plugins.values())
        if isinstance(ctx, ServingContext):
            vars(own)["revisions"] = {
                label: self._own_context(each, may_read=may_read) for label, each in ctx.revisions.items()
            }
        return own


class Guard:
    """Times what happens inside, and blames the plugin for whatever goes wrong there."""

    __slots__ = ("_hook", "_instance", "_started")

    def __init__(self, instance: PluginInstance, hook: str) -> None:
        self._instance, self._hook = instance, hook

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        installed, hook, seconds = self._instance.installed, self._hook, time.perf_counter() - self._started
        installed.usage[hook].seconds += seconds
        if seconds > SLOW_HOOK_SECONDS and hook not in IO_HOOKS and not installed.hooks[hook].is_wrapper:
            log.warning("plugin %r took %.2f s in %s, and held up its namespace", installed.name, seconds, hook)
        if error is not None and isinstance(error, Exception | SystemExit) and not isinstance(error, HookError):
            installed.usage[hook].errors += 1
            raise self._blame(error) from error

    def _blame(self, error: BaseException) -> HookError:
        installed = self._instance.installed
        assert installed.plugin is not None
        blamed = HookError(installed.name, self._hook, error)
        note_failure(installed.plugin, str(blamed), error)
        return blamed


def instantiate(entry: PluginEntry, installed: Installed) -> PluginInstance:
    if installed.plugin is None:
        return PluginInstance(entry, installed, problems=(Problem("name", installed.error or ""),))
    problems = []
    target = (entry.scope and entry.scope.target) or "All"
    if target not in TARGETS:
        problems.append(Problem("scope.target", f"{target!r} is not a target" + suggest(target, TARGETS)))
    try:
        config = {} if entry.config is None else copy.deepcopy(entry.config)
        plugin = installed.plugin.model_validate(config, by_name=False)
    except ValidationError as error:
        problems += model_problems(error, installed.plugin, ("config",))
    except Exception as error:
        problems.append(Problem("config", f"plugin {entry.name!r} failed to read it: {type(error).__name__}: {error}"))
        note_failure(installed.plugin, problems[-1].message, error)
    if problems:
        return PluginInstance(entry, installed, problems=tuple(problems))
    plugin._settings = installed.settings
    return PluginInstance(entry, installed, plugin)


def _plain(value: Any) -> Any:
    """JSON for comparing config. Sets are sorted, as their order differs from one process to the next."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=canonical)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "get_secret_value"):
        return _plain(value.get_secret_value())
    if isinstance(value, int) and abs(value) >= 2**63:
        return str(value)
    return value if isinstance(value, str | int | float | None) else str(value)
