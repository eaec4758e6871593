from typing import Any

from kthena import DEPLOYMENT, Plugin, hookimpl


class DeploymentStatus(Plugin):
    """Offline, a Deployment comes up unless a plugin in the chain says otherwise."""

    writes = (DEPLOYMENT,)

    @hookimpl
    def simulate_status(self, obj: dict[str, Any]) -> dict[str, Any]:
        return {"availableReplicas": obj.get("spec", {}).get("replicas", 1)}
