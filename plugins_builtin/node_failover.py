from collections import Counter
from collections.abc import Sequence

from pydantic import Field

from kthena import NodeFailure, Plugin, PodContext, hookimpl

_WEEK = 7 * 24 * 3600


class NodeFailover(Plugin):
    """Rebuilds pods away from a node that keeps failing them, and starts stand-ins for pods stuck on a dead one."""

    avoid_after_failures: int = Field(2, ge=1, le=16, strict=True)
    """How many failures on one node make new pods prefer the others."""
    avoid_seconds: float = Field(3600, gt=0, le=_WEEK, strict=True)
    """How long a failure counts."""
    replace_stuck_after_seconds: float = Field(120, ge=0, le=_WEEK, strict=True)
    """How long a pod may outlast its deletion deadline before a stand-in takes its unit's place."""

    @hookimpl
    def avoid_nodes(self, failures: Sequence[NodeFailure], ctx: PodContext) -> list[str]:
        # To Kueue, a pod with another affinity has another shape, and so no place in the Workload that it returns to.
        if "kueue" in ctx.plugins and ctx.model_serving.spec.recovery_policy != "ServingGroupRecreate":
            return []
        recent = [each for each in failures if each.seconds_ago < self.avoid_seconds]
        counts = Counter(each.node for each in recent)
        # A node that does not let a pod go has said enough.
        stuck = {each.node for each in recent if each.reason == "StuckTerminating"}
        return [node for node, count in counts.items() if count >= self.avoid_after_failures or node in stuck]

    @hookimpl
    def abandon_after(self) -> float:
        return self.replace_stuck_after_seconds
