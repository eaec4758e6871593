"""Renders a manifest through its chain with the controller's own code, and checks what plugins promise."""

import os
import re
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kthena.api import names
from kthena.api.pod_schema import pod_spec_problems
from kthena.api.problems import Problem, UserError, suggest
from kthena.k8s.kinds import POD, Kind
from kthena.k8s.labels import is_label_key, is_label_value
from kthena.k8s.objects import Object, clone, differences, find_condition, format_path, merge_patch, pack
from kthena.k8s.quantity import parse_quantity, same_quantity
from kthena.manifests.documents import Document
from kthena.manifests.files import Manifests, read_manifests
from kthena.offline import render as preview
from kthena.offline.simulator import MemoryWorld, Simulator
from kthena.plan.assess import Assessment, assess
from kthena.plan.cache import Cache
from kthena.plan.listeners import Listeners
from kthena.plan.plugin_view import serving_context
from kthena.plugins import calls
from kthena.plugins.base import Plugin
from kthena.plugins.chain import Chain
from kthena.plugins.cluster import StaticSource
from kthena.plugins.contexts import PodContext
from kthena.plugins.operator_settings import OperatorChoices
from kthena.plugins.registry import Registry
from kthena.plugins.results import Event
from kthena.plugins.steering import Check
from kthena.render.blueprint import Blueprint
from kthena.state.pods import view_pod
from kthena.state.roster import Listed
from kthena.testing.rejection import Rejected, as_rejection

Manifest = Object | str | os.PathLike[str]
Plugins = Mapping[str, type[Plugin]]

_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_MAX_FAULTS = 20


@dataclass(frozen=True)
class Rendered:
    """What exists once the ModelServing has come up. Its methods also call the hooks that a bring-up does not."""

    objects: list[Object]
    status: Object
    _simulator: Simulator = field(repr=False, compare=False)
    _outside: StaticSource = field(repr=False, compare=False)

    @property
    def pods(self) -> list[Object]:
        return self.of_kind("Pod")

    @property
    def warnings(self) -> list[Problem]:
        """What `kthena validate` would warn of."""
        return list(self._assess()[0].ctx.live.warnings)

    def of_kind(self, kind: str) -> list[Object]:
        return [obj for obj in self.objects if obj["kind"] == kind]

    def get(self, kind: str, name: str) -> Object:
        found = {obj["metadata"]["name"]: obj for obj in self.of_kind(kind)}
        if name not in found:
            raise AssertionError(f"no {kind} {name!r} was rendered, only: {', '.join(found) or 'none'}")
        return found[name]

    def condition(self, condition_type: str) -> Object | None:
        return find_condition({"status": self.status}, condition_type)

    def run_ready_hooks(self, pod: str | Object, *, ip: str | None = None) -> None:
        """Really calls `on_pod_ready`, in chain order. Raises `Rejected`.

        Here and below, `pod` is a name or one of `pods`, with any changes that the test has made to it. A pod that has
        started is at 127.0.0.1, unless `ip` is given.
        """
        body = self._pod(pod, ip)
        chain, ctx = self._pod_context(body)
        for _, instance in chain.ready_hooks(ctx.role_name, entry=ctx.is_entry):
            _run(calls.on_pod_ready(instance, pack(body), ctx))

    def run_drain_hooks(self, pod: str | Object, *, ip: str | None = None) -> None:
        """Really calls `on_pod_drain`, in chain order, with the pod out of traffic. Raises `Rejected`.

        Nothing is retried. An `async def` hook that outlasts its `drain_limit()` is cancelled, and fails.
        """
        body = self._pod(pod, ip)
        chain, ctx = self._pod_context(body)
        labels = dict.fromkeys((names.Label.SERVING, names.Label.SERVING_REVISION))
        body = merge_patch(body, {"metadata": {"labels": labels, "annotations": {names.READY_HOOKS_DONE: None}}})
        hooks, errors = chain.drain_hooks(ctx.role_name, entry=ctx.is_entry)
        if errors:
            raise Rejected(str(errors[0]))
        for instance, limit in hooks:
            _run(calls.on_pod_drain(instance, pack(body), ctx), limit)

    def run_removed_hooks(self, pod: str | Object, *, ip: str | None = None, node: str = "") -> None:
        """Really calls `on_pod_removed`, with the few fields that the controller keeps of a pod. Raises `Rejected`."""
        body = self._pod(pod, ip)
        body["spec"]["nodeName"] = node or body["spec"].get("nodeName", "")
        if listeners := Listeners.of(self._assess()[0].ctx):
            for each in listeners.removal_calls(body["metadata"]["uid"], Listed.of(view_pod(body))):
                _run(each.call)

    def run_event_hooks(self, event: Event) -> None:
        """Really calls `on_event`. Raises `Rejected` for a failure, which the controller would only log."""
        if listeners := Listeners.of(self._assess()[0].ctx):
            for each in listeners.event_calls(event):
                _run(each.call)

    def deletion_costs(self, nodes: Mapping[str, str] | None = None) -> dict[str, int]:
        """The chain's score for each group, by name. `nodes` maps pod names to the nodes that they are on."""
        for pod in nodes or ():
            self.get("Pod", pod)
        assessed, blueprint = self._assess(nodes)
        cluster = assessed.ctx.cache.cluster()
        with as_rejection():
            return {
                assessed.ctx.group_name(group.ordinal): blueprint.chain.deletion_cost(
                    [pod.body for pod in group.pods],
                    blueprint.group_context(cluster, group.ordinal),
                )
                for group in assessed.groups.units
            }

    def run_rollout_checks(self) -> list[Check]:
        """Really calls each `check_rollout`, for the rendered revision. Raises `Rejected`."""
        assessed, blueprint = self._assess()
        ctx = serving_context(assessed.ctx, assessed.groups)
        return [
            _run(calls.check_rollout(instance, assessed.ctx.update, ctx))
            for instance in blueprint.chain.implementing("check_rollout")
        ]

    def _pod(self, pod: str | Object, ip: str | None) -> Object:
        name = pod if isinstance(pod, str) else pod["metadata"]["name"]
        self.get("Pod", name)
        body = {"status": {"phase": "Pending"}} | self._simulator.world.body(POD, name)
        if not isinstance(pod, str):
            # `pods` are as they were sent, without what the server and the controller have added since.
            body = merge_patch(body, clone(pod))
        return body if ip is None else merge_patch(body, {"status": {"podIP": ip}})

    def _pod_context(self, pod: Object) -> tuple[Chain, PodContext]:
        assessed, blueprint = self._assess()
        place = names.parse_pod_name(assessed.ctx.serving.name, pod["metadata"]["name"])
        assert place is not None
        return blueprint.chain, blueprint.pod_context(assessed.ctx.cache.cluster(), *place)

    def _assess(self, nodes: Mapping[str, str] | None = None) -> tuple[Assessment, Blueprint]:
        simulator, world = self._simulator, MemoryWorld(self._outside)
        for kind, children in simulator.world.holdings().objects.items():
            for child in children.values():
                world.put(kind, child.body)
        for view in simulator.world.pods():
            pod = view.body
            if nodes and view.name in nodes:
                pod["spec"]["nodeName"] = nodes[view.name]
            world.put(POD, pod)
        assessed = assess(replace(simulator.snapshot(), world=world), Cache(simulator.cache.builder.registry))
        blueprint = assessed.ctx.revisions.blueprint(assessed.ctx.update)
        assert blueprint is not None
        return assessed, blueprint


def _run(call: calls.BlockingCall, limit: float | None = None) -> Any:
    # pytest imports this module at every start, and asyncio is slow to import.
    import asyncio

    async def awaited(result: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(limit) as timer:
                return await result
        except TimeoutError:
            if timer.expired():
                raise TimeoutError(f"did not drain the pod within {limit:g} s") from None
            raise

    with as_rejection():
        return call.run(lambda result: asyncio.run(awaited(result)))


def render(
    manifest: Manifest,
    plugins: Plugins | None = None,
    *,
    objects: Iterable[Object] = (),
    absent: Iterable[Kind] = (),
    settings: Mapping[str, Any] | None = None,
    ready: bool | Iterable[str] = True,
) -> Rendered:
    """Brings a ModelServing up in memory. Raises `Rejected`. Hooks that do I/O are taken to succeed, and not called.

    `manifest` is a dict, YAML text or a path. `plugins` adds classes that are not installed. `objects` are there for
    hooks to read, `absent` kinds are not served, and `settings` is what a `--plugin-settings` file would hold.
    With `ready=False` no pod or companion comes up, and with some of their names only those do.
    """
    starts_only = _starts_only(ready)
    with as_rejection():
        choices = {name: OperatorChoices.model_validate(choice) for name, choice in (settings or {}).items()}
        registry, manifests, absent = Registry(plugins, choices=choices), _read(manifest), tuple(absent)
        if len(manifests.servings) > 1:
            raise UserError(f"the manifest holds {len(manifests.servings)} ModelServings; render one at a time")
        document, outside = manifests.servings[0], StaticSource([*manifests.others, *objects], absent)
        problems = preview.check(document.value, registry, outside)
        if errors := [*manifests.errors, *manifests.located(document, problems)]:
            raise UserError("\n".join(errors))
        simulator = preview.simulate(document.value, registry, outside, starts_only)
    made = preview.rendered_objects(simulator)
    known = [obj["metadata"]["name"] for obj in made]
    for name in sorted(set(starts_only or ()).difference(known)):
        raise AssertionError(f"{name!r} cannot be ready, since it was not created" + suggest(name, known))
    return Rendered(made, simulator.serving["status"], simulator, outside)


def _starts_only(ready: bool | Iterable[str]) -> list[str] | None:
    if isinstance(ready, bool):
        return None if ready else []
    return [ready] if isinstance(ready, str) else list(ready)


def _read(manifest: Manifest) -> Manifests:
    if isinstance(manifest, dict):
        return Manifests([Document("manifest", clone(manifest))], [], [])
    if isinstance(manifest, str) and "\n" in manifest:
        return read_manifests(manifest.encode(), "manifest")
    return read_manifests(Path(manifest).read_bytes(), str(manifest))


def check_contract(
    manifest: Manifest,
    plugins: Plugins | None = None,
    *,
    objects: Iterable[Object] = (),
    absent: Iterable[Kind] = (),
    settings: Mapping[str, Any] | None = None,
    ready: bool | Iterable[str] = True,
) -> Rendered:
    """Renders as `render` does, and asserts that the chain is deterministic, keeps identity and yields valid pods.

    It renders twice in one process, so it misses what changes only slowly or between processes: the date, the
    environment, a set's order. Its pod checks are the common ones; only an API server has them all.
    """
    objects, absent, ready = list(objects), list(absent), ready if isinstance(ready, bool | str) else list(ready)
    first, second = (
        render(manifest, plugins, objects=objects, absent=absent, settings=settings, ready=ready) for _ in range(2)
    )
    faults = list(_changes(first, second))
    if not first.pods:
        faults.append("the manifest makes no pod, so nothing was checked")
    faults += [f"invalid pod {pod['metadata']['name']}: {fault}" for pod in first.pods for fault in _pod_faults(pod)]
    if faults:
        raise AssertionError("\n".join(faults[:_MAX_FAULTS]))
    return first


def _changes(first: Rendered, second: Rendered) -> Iterator[str]:
    before, after = (
        {f"{obj['kind']} {obj['metadata']['name']}": obj for obj in each.objects}
        | {"the deletion cost of": each.deletion_costs()}
        for each in (first, second)
    )
    for what in before | after:
        if what not in before or what not in after:
            yield f"not deterministic: {what} was made in only one of two runs"
            continue
        for path, old, new in differences(before[what], after[what]):
            yield f"not deterministic: {what} {format_path(path)} was {old!r}, then {new!r}"


def _pod_faults(pod: Object) -> Iterator[str]:
    yield from _metadata_faults(pod["metadata"])
    spec = pod["spec"]
    if mistyped := pod_spec_problems(spec, ("spec",)):
        yield from map(str, mistyped)
        return
    containers = [*(spec.get("initContainers") or ()), *spec["containers"]]
    volumes = [volume.get("name") for volume in spec.get("volumes") or ()]
    yield from _name_faults("volume", volumes)
    yield from _name_faults("container", [container.get("name") for container in containers])
    for container in containers:
        yield from (f"container {container.get('name')!r} {fault}" for fault in _container_faults(container, volumes))


def _metadata_faults(metadata: Object) -> Iterator[str]:
    for kind in ("labels", "annotations"):
        for key, value in (metadata.get(kind) or {}).items():
            if not is_label_key(key.lower() if kind == "annotations" else key):
                yield f"metadata.{kind}: {key!r} is not a valid key"
            if kind == "labels" and not is_label_value(value):
                yield f"metadata.labels.{key}: {value!r} is not a label value"


def _name_faults(what: str, found: list[Any]) -> Iterator[str]:
    for name in dict.fromkeys(found):
        if not _DNS_LABEL.fullmatch(name or ""):
            yield f"the {what} name {name!r} is not 1 to 63 of a-z, 0-9 and inner '-'"
        elif found.count(name) > 1:
            yield f"the {what} name {name!r} is used twice"


def _container_faults(container: Object, volumes: list[Any]) -> Iterator[str]:
    if not container.get("image"):
        yield "has no image"
    mounts = container.get("volumeMounts") or ()
    paths = [mount.get("mountPath") for mount in mounts]
    yield from (f"has two mounts at {path!r}" for path in dict.fromkeys(paths) if paths.count(path) > 1)
    yield from (
        f"mounts the undefined volume {each.get('name')!r}" for each in mounts if each.get("name") not in volumes
    )
    for variable in container.get("env") or ():
        if variable.get("value") and variable.get("valueFrom"):
            yield f"gives {variable.get('name')} both a value and a valueFrom"
    resources = container.get("resources") or {}
    for resource, request in (resources.get("requests") or {}).items():
        limit = (resources.get("limits") or {}).get(resource)
        is_extended = "/" in resource and "kubernetes.io/" not in resource
        if is_extended and not same_quantity(request, limit):
            yield f"requests {resource} without an equal limit"
        elif None not in (request, limit) and parse_quantity(request) > parse_quantity(limit):
            yield f"requests more {resource} than its limit"
