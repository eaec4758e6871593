"""What one plugin of a chain may ask about the others."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

from kthena.api.models import PluginScope
from kthena.plugins import checks
from kthena.plugins.base import Plugin
from kthena.plugins.contexts import Context, Peers
from kthena.plugins.instance import PluginInstance
from kthena.plugins.registry import Installed
from kthena.plugins.routing import Picker, Route

_T = TypeVar("_T")
# The describe hooks that are running now, each with its type of context. Hooks that do I/O ask from other threads.
_describing: ContextVar[tuple[tuple[str, type[Context]], ...]] = ContextVar("describing", default=())


class ChainPeers(Peers):
    """Each plugin that is asked gets its own scope and view of the cluster, and the blame if it fails."""

    def __init__(self, instances: Sequence[PluginInstance]) -> None:
        self._instances = tuple(dict.fromkeys(instances))
        self._plugins = {each.name: each.plugin for each in reversed(instances) if each.plugin is not None}

    def __getitem__(self, name: str) -> Plugin:
        return self._plugins[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._plugins)

    def __len__(self) -> int:
        return len(self._plugins)

    def entries(self) -> tuple[tuple[Plugin, PluginScope], ...]:
        return tuple((each.plugin, each.scope) for each in self._instances if each.plugin is not None)

    def routes(self, ctx: Context) -> tuple[Route, ...]:
        answers = self._answers("describe_route", lambda result, *_: checks.route(result), ctx)
        return tuple(replace(route, plugin=name) for name, route in answers)

    def picker(self, ctx: Context) -> Picker | None:
        if any(hook == "describe_route" for hook, _ in _describing.get()):
            raise checks.ContractError("must not call ctx.picker(), since pickers ask for routes")
        return next((picker for _, picker in self._answers("describe_picker", checks.picker, ctx)), None)

    def _answers(
        self, hook: str, check: Callable[[Any, Installed, Context], _T | None], ctx: Context
    ) -> Iterator[tuple[str, _T]]:
        # Only `on_pod_create` gets a cluster that is bound to no plugin. A pod must follow from its revision alone.
        if ctx.cluster._plugin is None:
            raise checks.ContractError("cannot ask for routes or pickers, whose answers are no part of a revision")
        if (hook, type(ctx)) in _describing.get():
            raise checks.ContractError(f"must not ask for the answers to {hook}, which include its own")
        for instance in (each for each in self._instances if each.implements(hook)):
            token = _describing.set((*_describing.get(), (hook, type(ctx))))
            try:
                with instance.guard(hook):
                    answer = check(instance.start(hook, ctx=ctx), instance.installed, ctx)
            finally:
                _describing.reset(token)
            if answer is not None:
                yield instance.name, answer
