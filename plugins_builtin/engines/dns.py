"""For plugins that have pods find each other by name."""

from collections.abc import Iterator

from kthena import Pod, Problem
from plugins_builtin._templates import PodSpec


def use_cluster_dns(pod: Pod) -> None:
    """On the host's network `ClusterFirst`, the default, means the node's resolver, which knows no Service."""
    spec = pod["spec"]
    if spec.get("hostNetwork") and (spec.get("dnsPolicy") or "ClusterFirst") == "ClusterFirst":
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"


def resolver_warnings(pod: PodSpec, *, gets_cluster_dns: bool) -> Iterator[Problem]:
    """For a pod that looks up its entry pod by name. `gets_cluster_dns` says that `use_cluster_dns` is applied."""
    spec = pod.spec
    if spec.get("dnsConfig") or spec.get("hostAliases"):
        return
    policy = spec.get("dnsPolicy") or "ClusterFirst"
    on_host = policy == "ClusterFirst" and spec.get("hostNetwork") and not gets_cluster_dns
    if policy == "Default" or on_host:
        whose = f"the {pod.role} {'entry' if pod.is_entry else 'worker'}"
        message = f"{whose} asks the node's resolver, which does not know the entry pod's address"
        yield Problem(pod.path, f"{message}; set dnsPolicy: ClusterFirstWithHostNet", warning=True)
