"""A chain of plugins, with one typed method for each pure hook. `calls` has the hooks that do I/O.

Nothing outside this package calls a hook in any other way, or touches pluggy.
"""

import weakref
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import orjson
import pluggy

from kthena import hookspecs
from kthena.api.models import PluginEntry
from kthena.api.names import Label
from kthena.api.problems import Problem
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, clone
from kthena.plugins import checks
from kthena.plugins.base import PROJECT, Plugin, hookimpl
from kthena.plugins.checks import Declared
from kthena.plugins.class_checks import WRAPPABLE_HOOKS
from kthena.plugins.contexts import Context, GroupContext, PodContext, RoleContext, ServingContext
from kthena.plugins.instance import HookError, PluginInstance
from kthena.plugins.nodes import NodeFailure
from kthena.plugins.peers import ChainPeers
from kthena.plugins.results import Condition, Gang, Pod
from kthena.plugins.roles import Pace, Start
from kthena.plugins.routing import Drain
from kthena.plugins.steering import Rollout, Step

# The arguments for one plugin and the check on its result, or None when the call is outside its scope.
Prepared = tuple[dict[str, Any], Callable[[Any], Any]] | None

_T = TypeVar("_T")

_DEFAULT_DRAIN_LIMIT = 60
# The pod that is being shaped, as each plugin left it. Plans on several threads may share a chain.
_trail: ContextVar[list[tuple[PluginInstance, bytes]]] = ContextVar("trail")


class Answers(NamedTuple, Generic[_T]):
    """Of a hook for which one plugin's failure does not hide another's result."""

    values: list[_T]
    errors: list[HookError]


def expand_chain(instance: PluginInstance, rest: Sequence[PluginEntry], ctx: Context) -> list[PluginEntry] | None:
    """This hook runs before there is a chain."""
    return instance.call("expand_chain", checks.entries, rest=tuple(rest), ctx=ctx)


@dataclass(frozen=True, kw_only=True)
class _AuthoredGang(Gang):
    author: PluginInstance


@dataclass(frozen=True)
class ResolvedGang:
    """A strategy's answer: its objects, and the labels and annotations for each pod by name."""

    plugin: str
    objects: list[Declared]
    metadata: Mapping[str, tuple[Mapping[str, str], Mapping[str, str]]]


class Chain:
    """The instances that parsed, in the order that they run. Methods raise `HookError`, or return it."""

    def __init__(self, instances: Sequence[PluginInstance]) -> None:
        self.instances = tuple(instance for instance in instances if instance.plugin is not None)
        self.plugins: Mapping[str, Plugin] = ChainPeers(self.instances)
        self._implementing: dict[str, tuple[PluginInstance, ...]] = {}

    def implementing(self, hook: str) -> tuple[PluginInstance, ...]:
        if hook not in self._implementing:
            self._implementing[hook] = tuple(instance for instance in self._running if instance.implements(hook))
        return self._implementing[hook]

    @cached_property
    def _running(self) -> tuple[PluginInstance, ...]:
        """The instances whose hooks are called. If a `listed_once` entry is repeated exactly, only the first is."""
        running: list[PluginInstance] = []
        for instance in self.instances:
            if not (instance.installed.declarations.listed_once and instance in running):
                running.append(instance)
        return tuple(running)

    def listing_problems(self) -> Iterator[tuple[PluginInstance, Problem]]:
        """The entries that go against what their plugin declares. Paths start inside the entry."""
        for instance in self._running:
            declares, scope = instance.installed.declarations, instance.scope
            has_target = (scope.target or "All") != "All"
            for declared, is_broken, path, rule in (
                (declares.takes_no_scope, scope.roles or has_target, "scope", "cannot be set"),
                (declares.takes_no_roles, scope.roles, "scope.roles", "must be unset"),
                (declares.takes_no_target, has_target, "scope.target", "cannot be set"),
            ):
                if declared and is_broken:
                    why = f"{instance.name} takes no {path}" if declared is True else declared
                    yield instance, Problem(path, f"{rule}: {why}")
            if (declared := declares.listed_once) and instance.plugin is not self.plugins[instance.name]:
                yield instance, Problem("", "can be listed only once" if declared is True else declared)

    @cached_property
    def reads(self) -> frozenset[Kind]:
        return frozenset(kind for plugin in self.plugins.values() for kind in plugin.reads)

    @cached_property
    def writes(self) -> frozenset[Kind]:
        return frozenset(
            kind
            for instance in self.instances
            for kind in (instance.plugin.writes if instance.plugin else ())
            if kind.namespaced or instance.installed.allow_cluster_scoped
        )

    def ready_hooks(self, role: str, *, entry: bool) -> list[tuple[str, PluginInstance]]:
        """The ready hooks of one kind of pod, each with the key that records its success on the pod."""
        hooks: list[tuple[str, PluginInstance]] = []
        for instance in self.implementing("on_pod_ready"):
            if instance.scope.covers(role, entry=entry):
                earlier = sum(other.name == instance.name for _, other in hooks)
                hooks.append((f"{instance.name}#{earlier + 1}" if earlier else instance.name, instance))
        return hooks

    def drain_hooks(self, role: str, *, entry: bool) -> Answers[tuple[PluginInstance, float]]:
        """The drain hooks of one kind of pod, each with its limit in seconds."""
        answers: Answers[tuple[PluginInstance, float]] = Answers([], [])
        for instance in self.implementing("on_pod_drain"):
            if instance.plugin and instance.scope.covers(role, entry=entry):
                limit: float = _DEFAULT_DRAIN_LIMIT
                try:
                    with instance.guard("on_pod_drain"):
                        if hasattr(instance.plugin, "drain_limit"):
                            limit = checks.seconds(instance.plugin.drain_limit())
                except HookError as error:
                    answers.errors.append(error)
                answers.values.append((instance, min(limit, instance.installed.max_drain_seconds)))
        return answers

    def drain_traffic(self, ctx: ServingContext) -> Answers[Drain]:
        """A plugin that routes traffic gets the default `Drain` unless it answers."""
        answers = self._collect("drain_traffic", ctx, lambda _, result: checks.drain(result))
        routes = (each for each in self._running if each.plugin and each.plugin.routes_traffic)
        if answers.errors or not all(each.implements("drain_traffic") for each in routes):
            answers.values.append(Drain())
        return answers

    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        if not self.implementing("on_pod_create"):
            return
        # Checking the pod after every plugin is slow, so only the finished pod is checked. `_trail` keeps the pod as
        # each plugin left it. After a failure those are checked in order, to blame the first plugin that broke it.
        check, token = checks.identity_guard(pod), _trail.set([])
        try:
            self._hooks.on_pod_create(pod=pod, ctx=ctx)
            check(pod)
        except Exception:
            for instance, left in _trail.get():
                with instance.guard("on_pod_create"):
                    check(orjson.loads(left))
            raise
        finally:
            _trail.reset(token)

    def podgroup_strategy(
        self,
        pods: Sequence[Pod],
        ctx: GroupContext,
        added: Collection[str] = (),
        held: Sequence[Pod] = (),
        from_scratch: bool = False,
    ) -> ResolvedGang | None:
        gang: _AuthoredGang | None = self._hooks.podgroup_strategy(
            pods=pods, ctx=ctx, added=added, held=held, from_scratch=from_scratch
        )
        if gang is None:
            return None
        instance = gang.author
        with instance.guard("podgroup_strategy"):
            metadata = {
                pod["metadata"]["name"]: (
                    checks.pod_metadata(gang.pod_labels, pod, "pod labels"),
                    checks.pod_metadata(gang.pod_annotations, pod, "pod annotations"),
                )
                for pod in _in_scope(instance, pods)
            }
            return ResolvedGang(
                instance.name,
                checks.companions(gang.objects, instance.installed, ctx.model_serving.namespace),
                metadata,
            )

    def overridden_strategies(self, pods: Sequence[Pod], ctx: GroupContext) -> dict[PluginInstance, str]:
        """The gang strategies that are not asked about these pods, each with the name of the one that answers first."""
        gang: _AuthoredGang | None = self._hooks.podgroup_strategy(
            pods=pods, ctx=ctx, added=(), held=(), from_scratch=False
        )
        if gang is None or gang.author not in self.strategies:
            return {}
        return dict.fromkeys(self.strategies[self.strategies.index(gang.author) + 1 :], gang.author.name)

    @cached_property
    def strategies(self) -> tuple[PluginInstance, ...]:
        """The gang strategies, without those that only wrap another's answer."""
        instances = dict.fromkeys(self.implementing("podgroup_strategy"))
        return tuple(each for each in instances if not each.installed.hooks["podgroup_strategy"].is_wrapper)

    def deletion_cost(self, pods: Sequence[Pod], ctx: GroupContext) -> int:
        return sum(self._hooks.deletion_cost(pods=pods, ctx=ctx))

    def hold_pod(self, start: Start, ctx: PodContext) -> str | None:
        return self._first("hold_pod", checks.reason, ctx, start=start)

    def pin_replica(self, ctx: RoleContext) -> str | None:
        return self._first("pin_replica", checks.reason, ctx)

    def update_in_place(self, ctx: RoleContext) -> float | None:
        return self._first("update_in_place", checks.time_limit, ctx)

    def abandon_after(self, pod: Pod, ctx: PodContext) -> float | None:
        return self._first("abandon_after", checks.wait, ctx, pod=pod)

    def avoid_nodes(self, failures: Sequence[NodeFailure], ctx: PodContext) -> Answers[str]:
        return self._collect("avoid_nodes", ctx, lambda _, result: checks.node_names(result), failures=failures)

    def role_replicas(
        self, totals: Mapping[str, int], ctx: Context, bounded: Callable[[Mapping[str, int]], dict[str, int]]
    ) -> tuple[dict[str, int], dict[PluginInstance, HookError]]:
        """The answers by role. Each plugin sees the others', as `bounded` leaves them."""
        instances, check = self.implementing("role_replicas"), partial(checks.role_counts, roles=totals)
        answers, errors = dict[PluginInstance, dict[str, int]](), dict[PluginInstance, HookError]()

        def merged(without: PluginInstance | None = None) -> dict[str, int]:
            return bounded({role: n for each, own in answers.items() if each is not without for role, n in own.items()})

        # All but the last are asked again, so that the order of the entries changes no answer.
        for instance in (*instances, *instances[:-1]):
            try:
                others = {**totals, **merged(without=instance)}
                answers[instance] = instance.call("role_replicas", check, totals=others, ctx=ctx)
            except HookError as error:
                errors[instance] = error
        return merged(), errors

    def pace_roles(self, ctx: ServingContext) -> Answers[Pace]:
        return self._collect("pace_roles", ctx, lambda _, result: checks.pace(result, ctx.roles))

    def revision_hash(self, data: bytes) -> str | None:
        label: str | None = self._hooks.revision_hash(data=data)
        return label

    def validate_spec(
        self, ctx: Context, only: Collection[PluginInstance] | None = None
    ) -> Iterator[tuple[PluginInstance, list[Problem] | HookError]]:
        for instance in self.implementing("validate_spec") if only is None else only:
            try:
                yield instance, instance.call("validate_spec", checks.problems, ctx=ctx)
            except HookError as error:
                yield instance, error

    def serving_companions(self, ctx: ServingContext) -> Answers[Declared]:
        return self._companions("serving_companions", ctx)

    def group_companions(self, ctx: GroupContext) -> Answers[Declared]:
        return self._companions("group_companions", ctx)

    def role_companions(self, ctx: RoleContext) -> Answers[Declared]:
        return self._companions("role_companions", ctx)

    def status_conditions(self, ctx: ServingContext) -> Answers[Condition]:
        return self._collect("status_conditions", ctx, lambda _, result: checks.conditions(result))

    def steer_rollout(
        self, rollout: Rollout, states: Mapping[str, Mapping[str, Any]], ctx: ServingContext
    ) -> tuple[str, Step] | None:
        """The first answer, and whose it is. `states` has each plugin's stored state, by name."""
        for instance in self.implementing("steer_rollout"):
            # A copy, or a plugin that changes its state in place would seem to have changed nothing.
            own = replace(rollout, state=clone(states.get(instance.name, {})))
            check = partial(checks.step, rollout=rollout, groups=ctx.groups)
            if (step := instance.call("steer_rollout", check, rollout=own, ctx=ctx)) is not None:
                return instance.name, step
        return None

    @cached_property
    def simulated_kinds(self) -> frozenset[Kind]:
        """The kinds for which `simulate_status` may have an answer."""
        plugins = (instance.plugin for instance in self.implementing("simulate_status"))
        return frozenset(kind for plugin in plugins if plugin for kind in plugin.writes)

    def simulate_status(self, kind: Kind, obj: Object) -> Object | None:
        """The first answer of a plugin that writes this kind."""
        for instance in self.implementing("simulate_status"):
            if instance.plugin and kind in instance.plugin.writes:
                status = instance.call("simulate_status", checks.status, obj=clone(obj))
                if status is not None:
                    return status
        return None

    def _companions(self, hook: str, ctx: Context) -> Answers[Declared]:
        namespace = ctx.model_serving.namespace
        return self._collect(
            hook, ctx, lambda instance, result: checks.companions(result, instance.installed, namespace)
        )

    def _first(self, hook: str, check: Callable[[Any], _T | None], ctx: RoleContext, **arguments: Any) -> _T | None:
        answers = (instance.call(hook, check, ctx=ctx, **arguments) for instance in self._covering(hook, ctx))
        return next((answer for answer in answers if answer is not None), None)

    def _collect(
        self, hook: str, ctx: Context, check: Callable[[PluginInstance, Any], list[_T]], **arguments: Any
    ) -> Answers[_T]:
        answers: Answers[_T] = Answers([], [])
        for instance in self._covering(hook, ctx):
            try:
                answers.values.extend(instance.call(hook, partial(check, instance), ctx=ctx, **arguments))
            except HookError as error:
                answers.errors.append(error)
        return answers

    def _covering(self, hook: str, ctx: Context) -> Sequence[PluginInstance]:
        if not isinstance(ctx, RoleContext):
            return self.implementing(hook)
        entry = ctx.is_entry if isinstance(ctx, PodContext) else None
        return [each for each in self.implementing(hook) if each.scope.covers(ctx.role_name, entry=entry)]

    @cached_property
    def _hooks(self) -> Any:
        manager = pluggy.PluginManager(PROJECT)
        manager.add_hookspecs(hookspecs)
        # pluggy calls the last registered first.
        for position, instance in reversed(list(enumerate(self._running))):
            guarded = {hook: self._guarded(position, hook) for hook in WRAPPABLE_HOOKS if instance.implements(hook)}
            if guarded:
                manager.register(SimpleNamespace(**guarded), name=f"{position}:{instance.name}")
        return manager.hook

    def _guarded(self, position: int, hook: str) -> Callable[..., Any]:
        """The implementation with its scope, its blame and its result check, in a form that pluggy can call."""
        prepare: Callable[..., Prepared] = getattr(Chain, f"_prepare_{hook}")
        is_wrapper = self._running[position].installed.hooks[hook].is_wrapper
        # pluggy's objects form cycles, which would keep every config that was ever used until a full collection.
        chain = weakref.proxy(self)

        def plain(*arguments: Any) -> Any:
            prepared = prepare(chain, instance := chain._running[position], *arguments)
            return None if prepared is None else instance.call(hook, prepared[1], **prepared[0])

        def wrapper(*arguments: Any) -> Generator[None, Any, Any]:
            prepared = prepare(chain, instance := chain._running[position], *arguments)
            if prepared is None:
                return (yield)
            with instance.guard(hook):
                result = yield from instance.start(hook, **prepared[0])
                # pluggy gives a wrapper of deletion_cost the list of the inner costs, and takes a list back.
                if hook == "deletion_cost":
                    return [checks.cost(cost) or 0 for cost in result]
                return prepared[1](None if hook == "on_pod_create" else result)

        guarded: Any = wrapper if is_wrapper else plain
        # pluggy reads the argument names from the signature.
        guarded.__wrapped__ = getattr(hookspecs, hook)
        marked: Callable[..., Any] = hookimpl(wrapper=is_wrapper)(guarded)
        return marked

    def _prepare_on_pod_create(self, instance: PluginInstance, pod: Pod, ctx: PodContext) -> Prepared:
        if not instance.scope.covers(ctx.role_name, entry=ctx.is_entry):
            return None

        def check(result: object) -> None:
            checks.nothing(result)
            if isinstance(pod.get("metadata"), dict):
                pod["metadata"].setdefault("annotations", {})
            _trail.get().append((instance, left := orjson.dumps(pod)))
            # The plugin may have put a list or dict of its own config in the pod, where a later plugin could edit it.
            # So the pod's contents are replaced by copies. That is skipped if the chain has a wrapper: it may keep a
            # container across its `yield`, and its edits to that would be lost.
            if not self._wraps_pods:
                pod.update(orjson.loads(left))

        return {"pod": pod, "ctx": ctx}, check

    @cached_property
    def _wraps_pods(self) -> bool:
        return any(
            instance.installed.hooks["on_pod_create"].is_wrapper for instance in self.implementing("on_pod_create")
        )

    def _prepare_podgroup_strategy(
        self,
        instance: PluginInstance,
        pods: Sequence[Pod],
        ctx: GroupContext,
        added: Collection[str],
        held: Sequence[Pod],
        from_scratch: bool,
    ) -> Prepared:
        def check(result: object) -> Gang | None:
            gang = checks.gang(result)
            # A wrapper that passes an answer on is not its author.
            return (
                gang
                if gang is None or isinstance(gang, _AuthoredGang)
                else _AuthoredGang(**vars(gang), author=instance)
            )

        scoped = _in_scope(instance, pods)
        later = _in_scope(instance, held)
        arguments = {
            "pods": clone(scoped),
            "ctx": ctx,
            "added": added,
            "held": clone(later),
            "from_scratch": from_scratch,
        }
        return (arguments, check) if scoped or later or not instance.scope.roles else None

    def _prepare_deletion_cost(self, instance: PluginInstance, pods: Sequence[Pod], ctx: GroupContext) -> Prepared:
        scoped = _in_scope(instance, pods)
        return ({"pods": clone(scoped), "ctx": ctx}, checks.cost) if scoped else None

    def _prepare_revision_hash(self, instance: PluginInstance, data: bytes) -> Prepared:
        return {"data": data}, checks.revision_label


def _in_scope(instance: PluginInstance, pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if instance.scope.covers(pod["metadata"]["labels"].get(Label.ROLE, ""))]
