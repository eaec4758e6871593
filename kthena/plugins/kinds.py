"""The kinds that many plugins read or write. A `Kind` is a value, so a plugin's own equal one is the same kind."""

from kthena.k8s.kinds import CONFIG_MAP, POD, Kind

__all__ = ["CONFIG_MAP", "DEPLOYMENT", "NODE", "POD", "SERVICE", "SERVICE_ACCOUNT"]

DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
NODE = Kind("v1", "Node", "nodes", namespaced=False)
SERVICE = Kind("v1", "Service", "services")
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
