"""`ScalingReady`, from the status of the HPA or the ScaledObject, and `ScalingWithinBounds`."""

from collections.abc import Iterable, Iterator
from typing import Any

from kthena import Cluster, Condition, Kind, ServingContext, find_condition
from plugins_builtin.autoscaler.role_scale import ROLE_SCALE, asked_for

HPA = Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
SCALED_OBJECT = Kind("keda.sh/v1alpha1", "ScaledObject", "scaledobjects")
_ABSENT = "does not exist yet; if that lasts, the condition Reconciled says why"


def scaling_ready(kind: Kind, name: str, wanted: dict[str, Any], cluster: Cluster) -> Condition:
    if not cluster.serves(kind):
        return _leaf(False, "ScalingCRDNotFound", f"the cluster does not serve {kind.resource}; install KEDA")
    live = cluster.get(kind, name)
    if live is None:
        return _waiting(kind, name, _ABSENT)
    if "deletionTimestamp" in live["metadata"]:
        return _waiting(kind, name, "is being deleted")
    # An edit that was refused leaves a healthy status, which is about the old config.
    if path := next(_differences(live.get("spec"), wanted, "spec"), None):
        why = "if that lasts, the API server dropped the value, or refused it and the condition Reconciled says why"
        return _waiting(kind, name, f"differs from the config in {path}; {why}")
    # KEDA, and older HPA controllers, do not say which generation they saw.
    seen = (live.get("status") or {}).get("observedGeneration")
    if seen is not None and seen < live["metadata"].get("generation", 0):
        return _waiting(kind, name, "has a status that is older than its last edit")
    if kind == HPA:
        deciding = list(filter(None, (find_condition(live, each) for each in ("AbleToScale", "ScalingActive"))))
    else:
        found = list(filter(None, (find_condition(live, each) for each in ("Ready", "Active", "Fallback", "Paused"))))
        deciding = found[:1] if len(found) == 4 else []
    for condition in deciding:
        if condition.get("status") == "False":
            return _leaf(False, condition.get("reason") or "NotReady", condition.get("message") or "")
    if deciding and all(condition.get("status") == "True" for condition in deciding):
        return _leaf(True)
    return _waiting(kind, name, "has no verdict from its controller yet")


def role_scale_ready(name: str, cluster: Cluster) -> Condition:
    if not cluster.serves(ROLE_SCALE):
        remedy = "install the CRD that `kthena manifests` prints"
        return _leaf(False, "ScalingCRDNotFound", f"the cluster does not serve {ROLE_SCALE.resource}; {remedy}")
    if cluster.get(ROLE_SCALE, name) is None:
        return _leaf(False, "RoleScaleProgressing", f"{ROLE_SCALE.kind} {name} {_ABSENT}")
    return _leaf(True)


def within_bounds(roles: Iterable[str], ctx: ServingContext) -> Iterator[Condition]:
    counts = ((role, asked_for(ctx.model_serving.name, role, ctx.cluster), ctx.roles[role].desired) for role in roles)
    limited = [
        f"{role} gets {got} replicas, not {asked}" for role, asked, got in counts if got and asked not in (None, got)
    ]
    if limited:
        bounds = "minReplicas, maxReplicas, ratio, minRoleReplicas or one in each group, and the limits on size"
        yield Condition("ScalingWithinBounds", False, "OutOfBounds", f"{'; '.join(limited)}. The bounds are {bounds}")


def _leaf(status: bool, reason: str = "Ready", message: str = "") -> Condition:
    return Condition("ScalingReady", status, reason, message, "WorkloadsReady")


def _waiting(kind: Kind, name: str, why: str) -> Condition:
    return _leaf(False, "HPAProgressing" if kind == HPA else "ScaledObjectProgressing", f"{kind.kind} {name} {why}")


def _differences(live: Any, wanted: Any, path: str) -> Iterator[str]:
    """Where they differ, but for the server's defaults and the empty mappings that it drops."""
    if isinstance(wanted, dict) and isinstance(live, dict | None):
        for key, value in wanted.items():
            yield from _differences((live or {}).get(key), value, f"{path}.{key}")
    elif isinstance(wanted, list) and isinstance(live, list) and len(live) == len(wanted):
        for index, pair in enumerate(zip(live, wanted, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
    elif live != wanted:
        yield path
