"""What the LeaderWorkerSet operator would add to a pod, but for the label that would make the pod its own."""

from kthena import Pod, PodContext, containers, set_env
from plugins_builtin.leaderworkerset.api import PREFIX
from plugins_builtin.lws_standard_labels import group_labels

_GROUP_KEY = PREFIX + "group-key"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# The keys that `shape` sets.
CARRIED = ("group-index", "worker-index", "group-key", "size", "leader-name")


def shape(pod: Pod, ctx: PodContext, exclusive_topology: str | None) -> None:
    serving, size = ctx.model_serving, str(ctx.role.worker_replicas + 1)
    leader = f"{ctx.group_name}-{ctx.role_id}-0"
    variables = {
        "LWS_LEADER_ADDRESS": f"{leader}.{serving.namespace}",
        "LWS_GROUP_SIZE": size,
        "LWS_WORKER_INDEX": str(ctx.worker_index),
    }
    for container in containers(pod, init=True):
        for name, value in variables.items():
            set_env(container, name, value, overwrite=True)
    pod["metadata"]["labels"] |= group_labels(serving.name, ctx)
    pod["metadata"]["annotations"] |= {PREFIX + "size": size} | (
        {} if ctx.is_entry else {PREFIX + "leader-name": leader}
    )
    if exclusive_topology:
        _place_exclusively(pod, exclusive_topology)


def _place_exclusively(pod: Pod, topology: str) -> None:
    """The operator's pods have the same label and rules, so its groups and ours keep out of each other's way too."""
    key = pod["metadata"]["labels"][_GROUP_KEY]
    ours = [{"key": _GROUP_KEY, "operator": "In", "values": [key]}]
    others = [{"key": _GROUP_KEY, "operator": "Exists"}, {"key": _GROUP_KEY, "operator": "NotIn", "values": [key]}]
    affinity = pod["spec"].setdefault("affinity", {})
    for kind, expressions in (("podAffinity", ours), ("podAntiAffinity", others)):
        terms = affinity.setdefault(kind, {}).setdefault(_REQUIRED, [])
        terms.append({"labelSelector": {"matchExpressions": expressions}, "topologyKey": topology})
