import re
from collections.abc import Sequence

from kthena import Plugin, Pod, hookimpl

ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
# Stricter than int(), which also takes spaces, underscores and other scripts' digits.
_INTEGER = re.compile(r"([+-]?)0*([0-9]{1,19})")


class PodDeletionCost(Plugin):
    """Sums the `controller.kubernetes.io/pod-deletion-cost` annotations of a unit's pods."""

    @hookimpl
    def deletion_cost(self, pods: Sequence[Pod]) -> int:
        return sum(_cost(pod["metadata"].get("annotations", {}).get(ANNOTATION, "")) for pod in pods)


def _cost(text: str) -> int:
    match = _INTEGER.fullmatch(text)
    cost = int(match[1] + match[2]) if match else 0
    return cost if -(2**63) <= cost < 2**63 else 0
