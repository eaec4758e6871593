"""A call to a hook that does I/O, held as data until a thread is ready to make it."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from kthena.plugins import checks
from kthena.plugins.contexts import Context, PodContext, ServingContext
from kthena.plugins.instance import PluginInstance
from kthena.plugins.results import Event


@dataclass(frozen=True, slots=True)
class BlockingCall:
    instance: PluginInstance
    hook: str
    arguments: Mapping[str, Any]
    """Those other than `ctx`. A pod is held as its packed JSON, so that each try gets a copy of its own."""
    ctx: Context = field(compare=False)
    check: Callable[[Any], Any] = field(default=lambda result: None, compare=False)

    def run(self, wait: Callable[[Awaitable[Any]], Any]) -> Any:
        """`wait` runs an `async def` implementation to its end. Raises `HookError`."""
        arguments = {name: orjson.loads(value) if name == "pod" else value for name, value in self.arguments.items()}
        with self.instance.guard(self.hook):
            result = self.instance.start(self.hook, ctx=self.ctx, **arguments)
            return self.check(wait(result) if inspect.isawaitable(result) else result)


def on_pod_ready(instance: PluginInstance, packed_pod: bytes, ctx: PodContext) -> BlockingCall:
    return BlockingCall(instance, "on_pod_ready", {"pod": packed_pod}, ctx)


def on_pod_drain(instance: PluginInstance, packed_pod: bytes, ctx: PodContext) -> BlockingCall:
    return BlockingCall(instance, "on_pod_drain", {"pod": packed_pod}, ctx)


def on_pod_removed(instance: PluginInstance, packed_pod: bytes, ctx: Context) -> BlockingCall:
    return BlockingCall(instance, "on_pod_removed", {"pod": packed_pod}, ctx)


def on_event(instance: PluginInstance, event: Event, ctx: Context) -> BlockingCall:
    return BlockingCall(instance, "on_event", {"event": event}, ctx)


def check_rollout(instance: PluginInstance, revision: str, ctx: ServingContext) -> BlockingCall:
    return BlockingCall(instance, "check_rollout", {"revision": revision}, ctx, checks.check)
