"""Edits to a pod. Each keeps what the pod's author wrote."""

from collections.abc import Sequence
from typing import Any

from kthena import InvalidSpecError, Pod, PodContext, set_env
from plugins_builtin.engines.dns import use_cluster_dns

Container = dict[str, Any]
CLAIM = "kthena-gpus"


def asked_for(container: Container) -> dict[str, Any]:
    resources = container.get("resources", {})
    return {**resources.get("requests", {}), **resources.get("limits", {})}


def ask(container: Container, resource: str, amount: str, *keys: str) -> None:
    """Sets the resource under `requests`, `limits` or both, unless it is under either."""
    for key in keys if resource not in asked_for(container) else ():
        container.setdefault("resources", {}).setdefault(key, {})[resource] = amount


def limit(container: Container, resource: str, amount: str) -> None:
    """For devices, where a request with no limit is invalid, and the two must be equal."""
    written = asked_for(container).get(resource, amount)
    container.setdefault("resources", {}).setdefault("limits", {}).setdefault(resource, str(written))


def claim(pod: Pod, container: Container, template: str) -> None:
    claims = pod["spec"].setdefault("resourceClaims", [])
    name = next((each["name"] for each in claims if each.get("resourceClaimTemplateName") == template), None)
    if name is None:
        if any(each.get("name") == CLAIM for each in claims):
            raise InvalidSpecError(f"the pod already has another resource claim named {CLAIM!r}; rename it")
        claims.append({"name": (name := CLAIM), "resourceClaimTemplateName": template})
    used = container.setdefault("resources", {}).setdefault("claims", [])
    if all(each.get("name") != name for each in used):
        used.append({"name": name})


def tolerate(pod: Pod, taint: str) -> None:
    tolerations = pod["spec"].setdefault("tolerations", [])
    if all(toleration.get("key") != taint for toleration in tolerations):
        tolerations.append({"key": taint, "operator": "Exists", "effect": "NoSchedule"})


def select_nodes(pod: Pod, label: str, values: Sequence[str]) -> None:
    spec = pod["spec"]
    key = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = spec.get("affinity", {}).get("nodeAffinity", {}).get(key, {}).get("nodeSelectorTerms", [])
    mentioned = {each.get("key") for term in terms for each in term.get("matchExpressions", ())}
    if label in mentioned or label in spec.get("nodeSelector", {}):
        return
    if len(values) == 1:
        spec.setdefault("nodeSelector", {})[label] = values[0]
        return
    # Terms are alternatives, so each must have the requirement. An empty one matches no node, and must stay so.
    terms = terms or [{"matchExpressions": []}]
    for term in filter(None, terms):
        term.setdefault("matchExpressions", []).append({"key": label, "operator": "In", "values": list(values)})
    spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})[key] = {"nodeSelectorTerms": terms}


def add_capability(container: Container, capability: str) -> None:
    capabilities = container.setdefault("securityContext", {}).setdefault("capabilities", {})
    if capability not in (*capabilities.get("add", ()), *capabilities.get("drop", ())):
        capabilities.setdefault("add", []).append(capability)


def tpu_subdomain(group_name: str, role_id: str) -> str:
    """As long as a pod's name, which is known to fit, and unlike any."""
    return f"{group_name}-{role_id}-t"


def name_tpu_hosts(pod: Pod, container: Container, ctx: PodContext) -> None:
    """The hosts of a TPU slice must all be able to find each other, not only the entry."""
    set_env(container, "TPU_WORKER_ID", str(ctx.worker_index))
    if {"hostname", "subdomain"}.isdisjoint(pod["spec"]):
        subdomain = tpu_subdomain(ctx.group_name, ctx.role_id)
        pod["spec"] |= {"hostname": pod["metadata"]["name"], "subdomain": subdomain}
        hosts = (f"{ctx.group_name}-{ctx.role_id}-{index}.{subdomain}" for index in range(ctx.role.worker_replicas + 1))
        set_env(container, "TPU_WORKER_HOSTNAMES", ",".join(hosts))
        use_cluster_dns(pod)
