"""What a picker's Deployment in the cluster says about itself."""

from plugins_builtin.routing.objects import PREFIX, Object

# A digest of the pod template as we wrote it. The first release did not write it.
POD_DIGEST = PREFIX + "pod-digest"


def is_behind(deployment: Object) -> bool:
    return bool(0 < _count(deployment, "observedGeneration") < deployment["metadata"].get("generation", 0))


def has_available_pod(deployment: Object | None) -> bool:
    """Of any of its templates."""
    return deployment is not None and _count(deployment, "availableReplicas") > 0


def is_rolled_out(deployment: Object | None) -> bool:
    """A pod of its present template is available, and no older pod is left in the Service."""
    if deployment is None or is_behind(deployment):
        return False
    return has_available_pod(deployment) and _count(deployment, "updatedReplicas") >= _count(deployment, "replicas")


def _count(deployment: Object, field: str) -> int:
    return int((deployment.get("status") or {}).get(field, 0))
