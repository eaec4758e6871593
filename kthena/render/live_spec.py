"""The live spec, read and checked: the one verdict that the controller and the offline commands share."""

from dataclasses import dataclass, field

from kthena.api.models import ModelServing, PluginScope
from kthena.api.parsing import parse, without_roles
from kthena.api.problems import Problem
from kthena.api.validation import validate
from kthena.k8s.objects import Object
from kthena.plugins.chain import Chain
from kthena.plugins.chain_builder import ChainBuilder, ListedChain
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import Context
from kthena.plugins.instance import HookError, PluginInstance
from kthena.render.blueprint import Blueprint
from kthena.revisions.stored import Revision, RevisionData


@dataclass(eq=False)
class LiveSpec:
    serving: ModelServing
    """With its chain expanded."""
    instances: tuple[PluginInstance, ...]
    chain: Chain
    """The plugins that parsed, with the defaults."""
    data: RevisionData | None = None
    """What a revision of it holds. `None` when it has problems."""
    problems: list[Problem] = field(default_factory=list)
    reason: str = "InvalidSpec"
    hook_errors: list[HookError] = field(default_factory=list)

    def context(self, cluster: Cluster) -> Context:
        return Context(model_serving=self.serving, cluster=cluster, plugins=self.chain.plugins, scope=PluginScope())

    def flag(self, annotation: str) -> bool:
        return self.serving.metadata.annotations.get(annotation, "").strip().lower() == "true"


def read_live(raw: Object, builder: ChainBuilder, cluster: Cluster, *, admitting: bool = False) -> LiveSpec:
    serving, problems = parse(raw)
    if serving is None:
        return LiveSpec(without_roles(raw), (), builder.chain(()), problems=problems)
    problems = validate(serving, admitting=admitting)
    listed = builder.listed(serving, cluster)
    spec = serving.spec.model_copy(update={"plugins": [instance.entry for instance in listed.instances]})
    chain = builder.chain([*listed.expanders, *listed.instances])
    live = LiveSpec(
        serving.model_copy(update={"spec": spec}), listed.instances, chain, problems=problems + listed.problems
    )
    if listed.problems and not problems:
        live.reason = "InvalidPlugin"
    # `validate_spec` is called only on a spec that has passed the core's own rules.
    if not problems:
        _ask_plugins(live, listed, cluster)
    if not live.problems:
        shaped_by = frozenset(instance.name for instance in listed.instances if instance.installed.shapes_pods)
        roles = {role.name: role.model_copy(deep=True) for role in spec.template.roles}
        data = RevisionData(spec.scheduler_name, tuple(spec.plugins), roles, shaped_by)
        _try_pods(live, data, cluster)
        live.data = None if live.problems else data
    return live


def _ask_plugins(live: LiveSpec, listed: ListedChain, cluster: Cluster) -> None:
    for instance, problem in live.chain.listing_problems():
        live.problems.append(Problem(f"{listed.paths[instance]}.{problem.path}".rstrip("."), problem.message))
    for instance, found in live.chain.validate_spec(live.context(cluster)):
        path = listed.paths[instance]
        if isinstance(found, HookError):
            _blame(live, path, found)
            continue
        for problem in found:
            is_own = problem.path.partition(".")[0] in ("", "config", "scope")
            live.problems.append(Problem(f"{path}.{problem.path}".rstrip("."), problem.message) if is_own else problem)


def _try_pods(live: LiveSpec, data: RevisionData, cluster: Cluster) -> None:
    """Shapes one pod from each template, so that a plugin's objection comes before any rollout."""
    counts = {role.name: role.replicas for role in data.roles.values()}
    blueprint = Blueprint(Revision("trial", 0, data), live.chain, live.serving, counts)
    for index, role in enumerate(data.roles.values()):
        for worker, key in enumerate(("entryTemplate", "workerTemplate")[: role.worker_replicas + 1]):
            try:
                blueprint.pod(blueprint.pod_context(cluster, 0, role.name, 0, worker))
            except HookError as error:
                _blame(live, f"spec.template.roles[{index}].{key}", error)


def _blame(live: LiveSpec, path: str, error: HookError) -> None:
    live.problems.append(Problem(path, str(error)))
    if not error.blames_spec:
        live.reason = "PluginFailed"
        live.hook_errors.append(error)
