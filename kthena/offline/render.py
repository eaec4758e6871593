"""What the controller would make of a manifest, worked out with no cluster."""

import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from kthena.api import names
from kthena.api.models import ModelServingSpec
from kthena.api.parsing import depth_problems, spelling_problems
from kthena.api.pod_schema import pod_spec_problems
from kthena.api.problems import Problem, UserError
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.k8s.objects import Object, clone, differences, find_condition, format_path
from kthena.offline.simulator import Simulator
from kthena.plugins.chain import Chain
from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.cluster import Cluster, Source
from kthena.plugins.registry import Registry
from kthena.render.live_spec import read_live

# The API server waits for the webhook's simulation.
_SIMULATED_PODS = 512


def check(manifest: Object, registry: Registry, source: Source) -> list[Problem]:
    """Everything that is wrong with a manifest that is about to be applied."""
    return _check(manifest, registry, source)[0]


def _check(manifest: Object, registry: Registry, source: Source) -> tuple[list[Problem], int]:
    """The problems, and the weight of its pods."""
    if deep := depth_problems(manifest):
        return deep, 1
    misspelt = spelling_problems(manifest)
    metadata = manifest.get("metadata")
    if not isinstance(metadata, dict) or any(problem.path.startswith("metadata") for problem in misspelt):
        if not misspelt:
            return [Problem("metadata", "is required")], 1
        manifest = {**manifest, "metadata": (metadata := {"name": "unnamed"})}
    cluster = Cluster(source, metadata.get("namespace") or "default", {})
    live = read_live(manifest, ChainBuilder(registry), cluster, admitting=True)
    # A plugin that trips over a mistyped pod has nothing to add.
    crashes = {str(error) for error in live.hook_errors} if misspelt else set()
    problems = [*misspelt, *(problem for problem in live.problems if problem.message not in crashes)]
    return list(dict.fromkeys(problems)), live.pod_weight


def warnings(manifest: Object, registry: Registry, source: Source) -> list[Problem]:
    """What is surely a mistake in a manifest that has passed `check`."""
    cluster = Cluster(source, manifest["metadata"].get("namespace") or "default", {})
    return read_live(manifest, ChainBuilder(registry), cluster, admitting=True).warnings


def simulate(
    manifest: Object, registry: Registry, outside: Source, starts_only: Collection[str] | None = None
) -> Simulator:
    """Brings the ModelServing up in memory. Raises `UserError` for whatever would stop the controller."""
    simulator = Simulator(registry, time.time())
    simulator.starts_only = starts_only
    simulator.apply(manifest, outside)
    simulator.settle()
    require_reconciled(simulator)
    return simulator


def require_reconciled(simulator: Simulator) -> None:
    reconciled = find_condition(simulator.serving, "Reconciled") or {}
    if reconciled.get("status") == "False":
        raise UserError(reconciled["message"])


def check_fully(manifest: Object, registry: Registry, outside: Source) -> list[Problem]:
    """`check`, and then the hooks that run only once there is a group."""
    problems, pod_weight = _check(manifest, registry, outside)
    if problems:
        return problems
    small, spec = clone(manifest), ModelServingSpec.model_validate(manifest["spec"])
    group_size = max(1, sum(role.replicas * (1 + role.worker_replicas) for role in spec.template.roles))
    small["spec"]["replicas"] = min(spec.replicas, 8, _SIMULATED_PODS // (group_size * pod_weight))
    try:
        simulator = simulate(small, registry, outside)
    except UserError as error:
        return [Problem("spec.plugins", line) for line in str(error).splitlines()]
    faults = {
        problem: name
        for (kind, name), pod in reversed(simulator.created.items())
        if kind == POD
        for problem in pod_spec_problems(pod["spec"], ("spec",))
    }
    return [Problem("spec.plugins", f"make an invalid pod {name}: {problem}") for problem, name in faults.items()]


def rendered_objects(simulator: Simulator) -> list[Object]:
    """The revision, then the companions, then the pods. The controller's own ConfigMaps are left out."""
    serving = simulator.serving["metadata"]["name"]
    keys = sorted(
        (key for key in simulator.created if not (key[0] == CONFIG_MAP and names.is_own_config_map(serving, key[1]))),
        key=lambda key: (key[0] != CONTROLLER_REVISION, key[0] == POD),
    )
    return [simulator.created[key] for key in keys]


@dataclass(frozen=True)
class Change:
    """One field of a pod that one plugin changed."""

    pod: str
    plugin: str
    hook: str
    path: str
    old: Any
    new: Any


def explain(simulator: Simulator) -> Iterator[Change]:
    """Who changed what in each role's first pods, found by running ever longer prefixes of the chain."""
    assessed = simulator.assess().ctx
    blueprint = assessed.revisions.blueprint(assessed.update)
    assert blueprint is not None
    cluster, instances = assessed.cache.cluster(), blueprint.chain.implementing("on_pod_create")
    contexts = [
        blueprint.pod_context(cluster, 0, role.name, 0, worker)
        for role in blueprint.roles.values()
        for worker in range(min(2, role.worker_replicas + 1))
    ]
    shaped = [blueprint.pod(ctx) for ctx in contexts]
    gang = blueprint.chain.podgroup_strategy(shaped, blueprint.group_context(cluster, 0))
    for ctx in contexts:
        before = blueprint.unshaped_pod(ctx)
        name = before["metadata"]["name"]
        for length, instance in enumerate(instances, start=1):
            after = blueprint.unshaped_pod(ctx)
            Chain(instances[:length]).on_pod_create(after, ctx)
            for path, old, new in differences(before, after):
                yield Change(name, instance.name, "on_pod_create", format_path(path), old, new)
            before = after
        for field, pairs in zip(("labels", "annotations"), gang.metadata.get(name, ()) if gang else (), strict=False):
            for key, value in pairs.items():
                assert gang is not None
                old = before["metadata"].get(field, {}).get(key)
                yield Change(name, gang.plugin, "podgroup_strategy", f"metadata.{field}.{key}", old, value)
