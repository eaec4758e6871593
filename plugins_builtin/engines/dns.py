"""For plugins that have pods find each other by name."""

from kthena import Pod


def use_cluster_dns(pod: Pod) -> None:
    """On the host's network `ClusterFirst`, the default, means the node's resolver, which knows no Service."""
    spec = pod["spec"]
    if spec.get("hostNetwork") and (spec.get("dnsPolicy") or "ClusterFirst") == "ClusterFirst":
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"
