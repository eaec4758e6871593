from collections.abc import Collection, Iterator, Sequence
from typing import Any

from kthena import (
    Condition,
    ConfigModel,
    Context,
    Gang,
    GroupContext,
    Kind,
    KindUnavailableError,
    Label,
    Live,
    Plugin,
    Pod,
    Problem,
    ServingContext,
    find_condition,
    hookimpl,
)
from plugins_builtin._gangs import RoleGang, priority_problems, required_pods, role_gangs, total_requests
from plugins_builtin._templates import pod_specs

POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
QUEUE = Kind("scheduling.volcano.sh/v1beta1", "Queue", "queues", namespaced=False)
DEFAULT_QUEUE = "default"
GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
TASK_ANNOTATION = "volcano.sh/task-spec"
QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"
CLAIMS_IGNORED = (
    "before 1.15, Volcano allocates no claim unless predicate.DynamicResourceAllocationEnable is on; "
    "if yours does, set volcano-gang's allocatesClaims in --plugin-settings"
)


class VolcanoGang(Plugin):
    """Gives each group a Volcano PodGroup, when the scheduler is `volcano` and the cluster has the CRD."""

    reads = (QUEUE,)
    writes = (POD_GROUP,)

    pass_priority_class: Live[bool] = False
    """Give the PodGroup its pods' `priorityClassName`, by which Volcano orders and preempts whole gangs."""

    class Settings(ConfigModel):
        allocates_claims: bool = False
        """This cluster's Volcano allocates DRA claims, so there is no need to warn of them."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if self.pass_priority_class:
            yield from priority_problems(ctx, "passPriorityClass can pass only one on", unset_is_a_class=False)
        spec = ctx.model_serving.spec
        if spec.scheduler_name != "volcano":
            if any(ctx.plugins.get(entry.name) is self for entry in spec.plugins):
                yield Problem("", "has no effect, as spec.schedulerName is not volcano", warning=True)
        elif not self.settings.allocates_claims:
            for each in (each for each in pod_specs(ctx) if each.spec.get("resourceClaims")):
                yield Problem(f"{each.path}.resourceClaims", CLAIMS_IGNORED, warning=True)

    @hookimpl
    def podgroup_strategy(self, pods: Sequence[Pod], ctx: GroupContext, added: Collection[str]) -> Gang | None:
        if not _applies(ctx):
            return None
        spec = _spec(role_gangs(pods, ctx, added), ctx)
        if self.pass_priority_class and (priority_class := _priority_class(pods, ctx)):
            spec["priorityClassName"] = priority_class
        pod_group = {
            "apiVersion": POD_GROUP.api_version,
            "kind": POD_GROUP.kind,
            "metadata": {"name": ctx.group_name, "annotations": {GROUP_ANNOTATION: ctx.group_name}},
            "spec": spec,
        }
        return Gang(
            objects=[pod_group],
            pod_annotations=lambda pod: {
                GROUP_ANNOTATION: ctx.group_name,
                TASK_ANNOTATION: pod["metadata"]["labels"][Label.ROLE_ID],
            },
        )

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        """Neither rolls up into `Ready`: the groups that already run are not affected."""
        if not _applies(ctx):
            return
        waiting = [
            (group.name, cause)
            for group in ctx.groups
            if not (group.available or group.terminating)
            and (pod_group := ctx.cluster.get(POD_GROUP, group.name))
            and (cause := _queue_trouble(pod_group, ctx) or _unschedulable(pod_group))
        ]
        if waiting:
            name, cause = waiting[0]
            others = f" (and {len(waiting) - 1} more)" if waiting[1:] else ""
            message = f"PodGroup {name}{others}: {cause.get('message') or 'cannot be scheduled'}"
            yield Condition("GangScheduled", False, cause.get("reason") or "Unschedulable", message)
        if ignored := " or ".join(_ignored_topology(ctx)):
            message = f"The installed PodGroup CRD cannot express this {ignored}; Volcano 1.14 can"
            yield Condition("TopologyApplied", False, "UnsupportedByVolcano", message)


def _applies(ctx: Context) -> bool:
    return ctx.model_serving.spec.scheduler_name == "volcano" and ctx.cluster.serves(POD_GROUP)


def _spec(gangs: Sequence[RoleGang], ctx: GroupContext) -> dict[str, Any]:
    serving, required = ctx.model_serving, required_pods(gangs)
    topology = serving.spec.template.network_topology
    spec = {
        "minMember": len(required),
        "minResources": total_requests(required),
        "queue": serving.metadata.annotations.get(QUEUE_ANNOTATION) or DEFAULT_QUEUE,
    }
    if topology and topology.group_policy and _can_express(topology.group_policy.to_json(), ctx):
        spec["networkTopology"] = topology.group_policy.to_json()
    if ctx.cluster.serves(POD_GROUP, "spec.subGroupPolicy"):
        spec["subGroupPolicy"] = [_sub_group(gang, ctx) for gang in gangs]
    return spec


def _sub_group(gang: RoleGang, ctx: GroupContext) -> dict[str, Any]:
    topology = ctx.model_serving.spec.template.network_topology
    return {
        "name": gang.role.name,
        "labelSelector": {"matchLabels": {Label.NAME: ctx.model_serving.name, Label.ROLE: gang.role.name}},
        "matchLabelKeys": [Label.ROLE_ID],
        "subGroupSize": len(gang.replicas[0]) if gang.replicas else 1 + gang.role.worker_replicas,
        "minSubGroups": gang.minimum,
    } | ({"networkTopology": topology.role_policy.to_json()} if topology and topology.role_policy else {})


def _priority_class(pods: Sequence[Pod], ctx: GroupContext) -> str | None:
    """In a role rollout the pods may disagree, and those of the revision that is asking decide."""
    ranked = sorted(pods, key=lambda pod: pod["metadata"]["labels"][Label.REVISION] != ctx.revision)
    return next(filter(None, (pod["spec"].get("priorityClassName") for pod in ranked)), None)


def _unschedulable(pod_group: dict[str, Any]) -> dict[str, Any] | None:
    verdict = find_condition(pod_group, "Unschedulable")
    if verdict is None or verdict.get("status") != "True" or pod_group["status"].get("phase") == "Running":
        return None
    # Volcano never withdraws the verdict: it adds `Scheduled` beside it. Both times are in UTC, so they sort as text.
    scheduled = find_condition(pod_group, "Scheduled") or {}
    return None if scheduled.get("lastTransitionTime", "") > verdict.get("lastTransitionTime", "") else verdict


def _queue_trouble(pod_group: dict[str, Any], ctx: Context) -> dict[str, str] | None:
    """Outranks Volcano's verdict, which is stale when the queue is missing and blames resources when it is closed."""
    name = pod_group.get("spec", {}).get("queue") or DEFAULT_QUEUE
    # Volcano makes the default queue itself and refuses to delete it, so that one can only be closed.
    if name == DEFAULT_QUEUE and not _unschedulable(pod_group):
        return None
    try:
        if not ctx.cluster.serves(QUEUE):
            return None
        queue = ctx.cluster.get(QUEUE, name)
    except KindUnavailableError:
        # An older install may not list Queues, and this hint is not worth making `Ready` Unknown.
        return None
    if queue is None and name != DEFAULT_QUEUE:
        return {"reason": "QueueNotFound", "message": f"its queue {name!r} does not exist, so Volcano ignores it"}
    state = (queue or {}).get("status", {}).get("state")
    if state in ("Closed", "Closing") and pod_group.get("status", {}).get("phase") != "Running":
        return {"reason": "QueueClosed", "message": f"its queue {name!r} is {state}, so Volcano places no pod of it"}
    return None


def _can_express(group_policy: dict[str, Any], ctx: Context) -> bool:
    """All of it or none: without its tier name, an older CRD would default the policy to the tightest tier."""
    return all(ctx.cluster.serves(POD_GROUP, f"spec.networkTopology.{key}") for key in group_policy)


def _ignored_topology(ctx: Context) -> Iterator[str]:
    topology = ctx.model_serving.spec.template.network_topology
    if topology and topology.group_policy and not _can_express(topology.group_policy.to_json(), ctx):
        yield "networkTopology.groupPolicy"
    if topology and topology.role_policy and not ctx.cluster.serves(POD_GROUP, "spec.subGroupPolicy"):
        yield "networkTopology.rolePolicy"
