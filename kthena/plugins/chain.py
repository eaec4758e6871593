"""A chain of plugins, with one typed method for each hook. Nothing outside this module touches pluggy's calls."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType, SimpleNamespace
from typing import Any

import orjson
import pluggy

from kthena import hookspecs
from kthena.api.names import Label
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import clone
from kthena.plugins import checks
from kthena.plugins.base import PROJECT, Plugin, hookimpl
from kthena.plugins.checks import Declared
from kthena.plugins.contexts import Context, GroupContext, PodContext, RoleContext
from kthena.plugins.inspection import WRAPPABLE_HOOKS
from kthena.plugins.links import Link
from kthena.plugins.results import Gang, Pod

Check = Callable[[Any], Any]
# The arguments for one plugin and the check on its result, or None when the call is outside its scope.
Prepared = tuple[dict[str, Any], Check] | None


@dataclass(frozen=True, kw_only=True)
class _AuthoredGang(Gang):
    author: Link


@dataclass(frozen=True)
class ResolvedGang:
    """A strategy's answer: its objects, and the labels and annotations for each pod by name."""

    plugin: str
    objects: list[Declared]
    metadata: Mapping[str, tuple[Mapping[str, str], Mapping[str, str]]]


class Chain:
    """The links that parsed, in the order that they run. Methods raise `HookError`."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = tuple(link for link in links if link.plugin is not None)
        self.plugins: Mapping[str, Plugin] = MappingProxyType(
            {link.name: link.plugin for link in reversed(self.links) if link.plugin is not None}
        )
        self._implementing: dict[str, tuple[Link, ...]] = {}
        self._trail: list[tuple[Link, bytes]] = []

    def implementing(self, hook: str) -> tuple[Link, ...]:
        if hook not in self._implementing:
            self._implementing[hook] = tuple(link for link in self.links if link.implements(hook))
        return self._implementing[hook]

    @cached_property
    def reads(self) -> frozenset[Kind]:
        return frozenset(kind for plugin in self.plugins.values() for kind in plugin.reads)

    @cached_property
    def writes(self) -> frozenset[Kind]:
        return frozenset(
            kind
            for link in self.links
            for kind in (link.plugin.writes if link.plugin else ())
            if kind.namespaced or link.installed.allow_cluster_scoped
        )

    def ready_hooks(self, role: str, *, entry: bool) -> list[tuple[str, Link]]:
        """The ready hooks of one kind of pod, each with the key that records its success on the pod."""
        hooks: list[tuple[str, Link]] = []
        for link in self.implementing("on_pod_ready"):
            if link.scope.covers(role, entry=entry):
                earlier = sum(other.name == link.name for _, other in hooks)
                hooks.append((f"{link.name}#{earlier + 1}" if earlier else link.name, link))
        return hooks

    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        if not self.implementing("on_pod_create"):
            return
        # The pod is checked once, at the end. If anything is wrong, the trail shows which plugin began it.
        check, self._trail = checks.identity_guard(pod), []
        try:
            self._hooks.on_pod_create(pod=pod, ctx=ctx)
            check(pod)
        except Exception:
            for link, left in self._trail:
                with link.guard("on_pod_create"):
                    check(orjson.loads(left))
            raise

    def podgroup_strategy(self, pods: Sequence[Pod], ctx: GroupContext) -> ResolvedGang | None:
        gang: _AuthoredGang | None = self._hooks.podgroup_strategy(pods=pods, ctx=ctx)
        if gang is None:
            return None
        link = gang.author
        with link.guard("podgroup_strategy"):
            metadata = {
                pod["metadata"]["name"]: (
                    checks.pod_metadata(gang.pod_labels, pod, "pod labels"),
                    checks.pod_metadata(gang.pod_annotations, pod, "pod annotations"),
                )
                for pod in _in_scope(link, pods)
            }
            return ResolvedGang(
                link.name, checks.companions(gang.objects, link.installed, ctx.model_serving.namespace), metadata
            )

    def deletion_cost(self, pods: Sequence[Pod], ctx: GroupContext) -> int:
        return sum(self._hooks.deletion_cost(pods=pods, ctx=ctx))

    def revision_hash(self, data: bytes) -> str | None:
        label: str | None = self._hooks.revision_hash(data=data)
        return label

    def companions(self, link: Link, hook: str, ctx: Context) -> list[Declared]:
        if isinstance(ctx, RoleContext) and not link.scope.covers(ctx.role_name):
            return []
        namespace = ctx.model_serving.namespace
        return link.call(hook, lambda result: checks.companions(result, link.installed, namespace), ctx=ctx)

    @cached_property
    def _hooks(self) -> Any:
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(hookspecs)
        # pluggy calls the last registered first.
        for position, link in reversed(list(enumerate(self.links))):
            guarded = {hook: self._guarded(link, hook) for hook in WRAPPABLE_HOOKS if link.implements(hook)}
            if guarded:
                manager.register(SimpleNamespace(**guarded), name=f"{position}:{link.name}")
        return manager.hook

    def _guarded(self, link: Link, hook: str) -> Callable[..., Any]:
        """The link's implementation with its scope, its blame and its result check, in a form that pluggy can call."""
        prepare: Callable[..., Prepared] = getattr(self, f"_prepare_{hook}")
        is_wrapper = link.installed.hooks[hook].is_wrapper

        def plain(*arguments: Any) -> Any:
            prepared = prepare(link, *arguments)
            return None if prepared is None else link.call(hook, prepared[1], **prepared[0])

        def wrapper(*arguments: Any) -> Generator[None, Any, Any]:
            prepared = prepare(link, *arguments)
            if prepared is None:
                return (yield)
            with link.guard(hook):
                result = yield from link.start(hook, **prepared[0])
                # A wrapper stands for all the results inside it.
                if hook == "deletion_cost":
                    return [checks.cost(cost) or 0 for cost in result]
                return prepared[1](None if hook == "on_pod_create" else result)

        guarded: Any = wrapper if is_wrapper else plain
        # pluggy reads the argument names from the signature.
        guarded.__wrapped__ = getattr(hookspecs, hook)
        marked: Callable[..., Any] = hookimpl(wrapper=is_wrapper)(guarded)
        return marked

    def _prepare_on_pod_create(self, link: Link, pod: Pod, ctx: PodContext) -> Prepared:
        if not link.scope.covers(ctx.role_name, entry=ctx.is_entry):
            return None

        def check(result: object) -> None:
            checks.nothing(result)
            if isinstance(pod.get("metadata"), dict):
                pod["metadata"].setdefault("annotations", {})
            self._trail.append((link, left := orjson.dumps(pod)))
            # The copy keeps later plugins from changing this one's config. A wrapper may hold on to parts of the pod,
            # so then they must stay in place.
            if not self._wraps_pods:
                pod.update(orjson.loads(left))

        return {"pod": pod, "ctx": ctx}, check

    @cached_property
    def _wraps_pods(self) -> bool:
        return any(link.installed.hooks["on_pod_create"].is_wrapper for link in self.implementing("on_pod_create"))

    def _prepare_podgroup_strategy(self, link: Link, pods: Sequence[Pod], ctx: GroupContext) -> Prepared:
        def check(result: object) -> Gang | None:
            gang = checks.gang(result)
            # A wrapper that passes an answer on is not its author.
            return gang if gang is None or isinstance(gang, _AuthoredGang) else _AuthoredGang(**vars(gang), author=link)

        scoped = _in_scope(link, pods)
        return ({"pods": clone(scoped), "ctx": ctx}, check) if scoped or not link.scope.roles else None

    def _prepare_deletion_cost(self, link: Link, pods: Sequence[Pod], ctx: GroupContext) -> Prepared:
        scoped = _in_scope(link, pods)
        return ({"pods": clone(scoped), "ctx": ctx}, checks.cost) if scoped else None

    def _prepare_revision_hash(self, link: Link, data: bytes) -> Prepared:
        return {"data": data}, checks.revision_label


def _in_scope(link: Link, pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if link.scope.covers(pod["metadata"]["labels"].get(Label.ROLE, ""))]
