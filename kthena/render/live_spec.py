"""The live spec, read and checked: the one verdict that the controller and the offline commands share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import ceil

from kthena.api.models import ModelServing, ModelServingSpec, PluginScope, copy_role
from kthena.api.parsing import parse, without_roles
from kthena.api.problems import Problem, located
from kthena.api.validation import validate
from kthena.k8s.objects import Object
from kthena.plugins.chain import Chain
from kthena.plugins.chain_builder import ChainBuilder, ListedChain
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import Context
from kthena.plugins.instance import HookError, PluginInstance
from kthena.render.blueprint import Blueprint
from kthena.render.spec_warnings import Raised, spec_warnings
from kthena.revisions.stored import Revision, RevisionData

# A group is rendered in one go, and every pod is cached. As JSON, after the plugins; a real pod has 2 to 20 KiB.
MAX_GROUP_MIB, MAX_TOTAL_MIB = 32, 512
_ORDINARY_POD_BYTES = 16 * 1024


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
    warnings: list[Problem] = field(default_factory=list)
    """Looked for only when it has no problems."""
    reason: str = "InvalidSpec"
    hook_errors: list[HookError] = field(default_factory=list)
    pod_weight: int = 1
    """How many ordinary pods its largest one counts as, where work is bounded by a number of pods."""
    replica_bytes: dict[str, int] = field(default_factory=dict)
    """For each role, the size of one replica's pods."""

    def allows(self, counts: Mapping[str, int]) -> bool:
        """Whether it would still meet the core's rules and limits if these roles had so many replicas."""
        spec = self.serving.spec
        roles = [
            each.model_copy(update={"replicas": counts.get(each.name, each.replicas)}) for each in spec.template.roles
        ]
        spec = spec.model_copy(update={"template": spec.template.model_copy(update={"roles": roles})})
        serving = self.serving.model_copy(update={"spec": spec})
        return not (validate(serving, admitting=False) or any(_size_problems(spec, self.replica_bytes)))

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
    raised = {} if problems else _ask_plugins(live, listed, cluster)
    if not live.problems:
        shaped_by = frozenset(instance.name for instance in listed.instances if instance.installed.shapes_pods)
        roles = {role.name: copy_role(role) for role in spec.template.roles}
        data = RevisionData(spec.scheduler_name, tuple(spec.plugins), roles, shaped_by)
        counts = {role.name: role.replicas for role in data.roles.values()}
        trial = Blueprint(Revision("trial", 0, data), live.chain, live.serving, counts)
        _try_pods(live, trial, cluster)
        if not live.problems:
            live.data, live.warnings = data, spec_warnings(raised, listed, trial, live.context(cluster))
    return live


def _ask_plugins(live: LiveSpec, listed: ListedChain, cluster: Cluster) -> Raised:
    """Notes their errors, and gives their warnings."""
    raised: Raised = {}
    for instance, problem in live.chain.listing_problems():
        live.problems.append(located(problem, listed.paths[instance]))
    for instance, found in live.chain.validate_spec(live.context(cluster)):
        path = listed.paths[instance]
        if isinstance(found, HookError):
            _blame(live, path, found)
            continue
        for problem in found:
            if problem.warning:
                raised.setdefault(instance, []).append(problem)
            else:
                live.problems.append(located(problem, path))
    return raised


def _try_pods(live: LiveSpec, blueprint: Blueprint, cluster: Cluster) -> None:
    """Shapes one pod from each template, so that a plugin's objection comes before any rollout."""
    for index, role in enumerate(blueprint.data.roles.values()):
        for worker, key in enumerate(("entryTemplate", "workerTemplate")[: role.worker_replicas + 1]):
            try:
                size = blueprint.pod_bytes(cluster, role.name, entry=not worker)
            except HookError as error:
                _blame(live, f"spec.template.roles[{index}].{key}", error)
            else:
                pods = role.worker_replicas if worker else 1
                live.replica_bytes[role.name] = live.replica_bytes.get(role.name, 0) + size * pods
                live.pod_weight = max(live.pod_weight, 1 + size // _ORDINARY_POD_BYTES)
    live.problems += _size_problems(live.serving.spec, live.replica_bytes)


def _size_problems(spec: ModelServingSpec, replica_bytes: Mapping[str, int]) -> Iterator[Problem]:
    group_bytes = sum(replica_bytes.get(role.name, 0) * max(1, role.replicas) for role in spec.template.roles)
    group_mib, groups = group_bytes / 2**20, spec.replicas
    advice = "move large text from the templates to a ConfigMap"
    if group_mib > MAX_GROUP_MIB:
        message = f"one group's pods come to {ceil(group_mib):,} MiB of JSON; the limit is {MAX_GROUP_MIB}"
        yield Problem("spec.template.roles", f"{message}, so {advice}")
    elif group_mib * groups > MAX_TOTAL_MIB:
        message = f"the pods come to {ceil(group_mib * groups):,} MiB of JSON; the limit is {MAX_TOTAL_MIB}"
        yield Problem("spec.replicas", f"{message}, so {advice}")


def _blame(live: LiveSpec, path: str, error: HookError) -> None:
    live.problems.append(Problem(path, str(error)))
    if not error.blames_spec:
        live.reason = error.reason
        live.hook_errors.append(error)
