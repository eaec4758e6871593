"""The GPUs and other devices that pods hold."""

from collections import Counter
from collections.abc import Iterable

from kthena.k8s.objects import Object
from kthena.plugins.pod_edits import effective_requests
from kthena.state.pods import PodView

CLAIMS = "resourceclaims"
"""Stands for a pod's DRA claims. How many devices each has is known only to its ResourceClaim."""


def requested_devices(pod: Object) -> Counter[str]:
    """By resource name: the extended resources, whoever's they are, and the claims."""
    try:
        amounts = {name: int(amount) for name, amount in effective_requests(pod).items() if _is_extended(name)}
    except ValueError:
        # The server stores `1000e99` as `1e102`, which we do not read. No node can run such a pod.
        amounts = {}
    return +Counter(amounts | {CLAIMS: len(pod["spec"].get("resourceClaims") or ())})


def held_devices(pods: Iterable[PodView]) -> Counter[str]:
    """A pod holds them from when it has a node until it has finished or is gone."""
    held = Counter[str]()
    for pod in pods:
        if pod.node and not pod.finished:
            if pod.devices is None:
                pod.devices = tuple(requested_devices(pod.body).items())
            held.update(dict(pod.devices))
    return held


def _is_extended(name: str) -> bool:
    return "/" in name and "kubernetes.io/" not in name
