"""A call to a hook that does I/O, held as data until a thread is ready to make it."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from kthena.plugins import checks
from kthena.plugins.contexts import Context, PodContext, ServingContext
from kthena.plugins.instance import PluginInstance


@dataclass(frozen=True, slots=True)
class BlockingCall:
    instance: PluginInstance
    hook: str
    arguments: bytes
    """Those other than `ctx`, as JSON, so that each try gets a copy of its own."""
    ctx: Context = field(compare=False)
    check: Callable[[Any], Any] = field(compare=False)

    def run(self, wait: Callable[[Awaitable[Any]], Any]) -> Any:
        """`wait` runs an `async def` implementation to its end. Raises `HookError`."""
        with self.instance.guard(self.hook):
            result = self.instance.start(self.hook, ctx=self.ctx, **orjson.loads(self.arguments))
            return self.check(wait(result) if inspect.isawaitable(result) else result)


def on_pod_ready(instance: PluginInstance, packed_pod: bytes, ctx: PodContext) -> BlockingCall:
    return BlockingCall(instance, "on_pod_ready", b'{"pod":%b}' % packed_pod, ctx, lambda result: None)


def check_rollout(instance: PluginInstance, revision: str, ctx: ServingContext) -> BlockingCall:
    return BlockingCall(instance, "check_rollout", orjson.dumps({"revision": revision}), ctx, checks.check)
