from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from kthena import Gang, GroupContext, Kind, Label, Plugin, Pod, effective_requests, format_quantity, hookimpl

POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
GROUP_ANNOTATION = "scheduling.k8s.io/group-name"
TASK_ANNOTATION = "volcano.sh/task-spec"
QUEUE_ANNOTATION = "scheduling.volcano.sh/queue-name"


class VolcanoGang(Plugin):
    """Gives each group a Volcano PodGroup, when the scheduler is `volcano` and the cluster has the CRD."""

    writes = (POD_GROUP,)

    @hookimpl
    def podgroup_strategy(self, pods: Sequence[Pod], ctx: GroupContext) -> Gang | None:
        if ctx.model_serving.spec.scheduler_name != "volcano" or not ctx.cluster.serves(POD_GROUP):
            return None
        pod_group = {
            "apiVersion": POD_GROUP.api_version,
            "kind": POD_GROUP.kind,
            "metadata": {"name": ctx.group_name, "annotations": {GROUP_ANNOTATION: ctx.group_name}},
            "spec": _spec(pods, ctx),
        }
        return Gang(
            objects=[pod_group],
            pod_annotations=lambda pod: {
                GROUP_ANNOTATION: ctx.group_name,
                TASK_ANNOTATION: pod["metadata"]["labels"][Label.ROLE_ID],
            },
        )


def _spec(pods: Sequence[Pod], ctx: GroupContext) -> dict[str, Any]:
    serving = ctx.model_serving
    template = serving.spec.template
    minimums = (template.gang_policy and template.gang_policy.min_role_replicas) or {}
    topology = template.network_topology
    required: list[Pod] = []
    sub_groups = []
    for role in template.roles:
        if not ctx.scope.covers(role.name):
            continue
        # In a role rollout the replicas may differ in size. Counting the smallest lets either shape start.
        replicas = sorted(_replicas(pods, role.name), key=len)
        minimum = min(minimums.get(role.name, role.replicas), role.replicas, len(replicas))
        required += [pod for replica in replicas[:minimum] for pod in replica]
        sub_group = {
            "name": role.name,
            "labelSelector": {"matchLabels": {Label.NAME: serving.name, Label.ROLE: role.name}},
            "matchLabelKeys": [Label.ROLE_ID],
            "subGroupSize": len(replicas[0]) if replicas else 1 + role.worker_replicas,
            "minSubGroups": minimum,
        }
        if topology and topology.role_policy:
            sub_group["networkTopology"] = topology.role_policy.to_json()
        sub_groups.append(sub_group)
    spec = {
        "minMember": len(required),
        "minResources": _total(required),
        "queue": serving.metadata.annotations.get(QUEUE_ANNOTATION) or "default",
    }
    if topology and topology.group_policy:
        spec["networkTopology"] = topology.group_policy.to_json()
    if ctx.cluster.serves(POD_GROUP, "spec.subGroupPolicy"):
        spec["subGroupPolicy"] = sub_groups
    return spec


def _replicas(pods: Sequence[Pod], role: str) -> list[list[Pod]]:
    by_id = defaultdict(list)
    for pod in pods:
        labels = pod["metadata"]["labels"]
        if labels[Label.ROLE] == role:
            by_id[labels[Label.ROLE_ID]].append(pod)
    return list(by_id.values())


def _total(pods: Sequence[Pod]) -> dict[str, str]:
    total: defaultdict[str, Fraction] = defaultdict(Fraction)
    for pod in pods:
        for resource, amount in effective_requests(pod).items():
            total[resource] += amount
    return {resource: format_quantity(amount) for resource, amount in sorted(total.items())}
