"""The RoleScale: what an autoscaler scales in place of one role, so that the ModelServing's spec is never written."""

from typing import Any

from kthena import Cluster, Kind, Label, RoleState, retain

ROLE_SCALE = Kind("autoscaling.kthena.io/v1alpha1", "RoleScale", "rolescales")

_COUNT = {"type": "integer", "format": "int32", "minimum": 0}
_SCHEMA = {
    "type": "object",
    "description": "The number of replicas of one role of a ModelServing, over all its groups.",
    "required": ["spec"],
    "properties": {
        "spec": {
            "type": "object",
            "required": ["replicas"],
            "properties": {"replicas": _COUNT | {"description": "How many are asked for."}},
        },
        "status": {
            "type": "object",
            "properties": {
                "desiredReplicas": _COUNT | {"description": "How many there should be, within all bounds."},
                "replicas": _COUNT | {"description": "How many there are, ready or not."},
                "selector": {"type": "string", "description": "Finds the entry pod of each."},
            },
        },
    },
}
_COLUMNS = {"Asked": ".spec.replicas", "Desired": ".status.desiredReplicas", "Current": ".status.replicas"}
_VERSION = {
    "name": ROLE_SCALE.version,
    "served": True,
    "storage": True,
    "schema": {"openAPIV3Schema": _SCHEMA},
    "subresources": {
        "scale": {
            "specReplicasPath": ".spec.replicas",
            "statusReplicasPath": ".status.replicas",
            "labelSelectorPath": ".status.selector",
        }
    },
    "additionalPrinterColumns": [{"name": name, "type": "integer", "jsonPath": at} for name, at in _COLUMNS.items()],
}
DEFINITION = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": ROLE_SCALE.resource},
    "spec": {
        "group": ROLE_SCALE.group,
        "scope": "Namespaced",
        "names": {"kind": ROLE_SCALE.kind, "plural": ROLE_SCALE.plural},
        "versions": [_VERSION],
    },
}


def scale_name(serving: str, role: str) -> str:
    return f"{serving}-{role}"


def role_scale(serving: str, role: str, state: RoleState, per_group: int) -> dict[str, Any]:
    """It is retained, so its `spec` is only where the count starts, and the count outlives a stop."""
    selector = f"{Label.ENTRY}=true,{Label.NAME}={serving},{Label.ROLE}={role}"
    scale = {
        "apiVersion": ROLE_SCALE.api_version,
        "kind": ROLE_SCALE.kind,
        "metadata": {"name": scale_name(serving, role)},
        # With no groups yet, it starts at one group's count.
        "spec": {"replicas": state.desired or per_group},
        "status": {"desiredReplicas": state.desired, "replicas": state.replicas, "selector": selector},
    }
    return retain(scale, until=["Dropped", "Deleted"])


def asked_for(serving: str, role: str, cluster: Cluster) -> int | None:
    """`None` until the RoleScale exists."""
    scale = cluster.get(ROLE_SCALE, scale_name(serving, role)) if cluster.serves(ROLE_SCALE) else None
    return scale["spec"]["replicas"] if scale else None
