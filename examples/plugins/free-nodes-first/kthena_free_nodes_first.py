from collections import Counter
from collections.abc import Iterable, Sequence

from kthena import POD, ConfigModel, GroupContext, Plugin, Pod, effective_requests, hookimpl


class FreeNodesFirst(Plugin):
    """Scales down the groups that share their nodes least, so that whole nodes come free."""

    reads = (POD,)

    resource: str = "nvidia.com/gpu"
    """What makes a node busy. Pods that ask for none of it, such as most DaemonSets' pods, do not count."""

    class Settings(ConfigModel):
        namespaces: frozenset[str] = frozenset()
        """Other namespaces whose pods share the nodes. A ModelServing's own is always read."""

    @hookimpl
    def deletion_cost(self, pods: Sequence[Pod], ctx: GroupContext) -> int | None:
        own = self._held_by(pods)
        if not own:
            return None
        namespaces = {ctx.model_serving.namespace, *self.settings.namespaces}
        busy = own | self._held_by(pod for namespace in namespaces for pod in ctx.cluster.list(POD, namespace))
        left_behind = sum(busy[node] - own[node] for node in own)
        # Units are scored one by one. Breaking ties by node makes neighbours leave together, which empties it.
        return left_behind * len(busy) + sorted(busy).index(min(own))

    def _held_by(self, pods: Iterable[Pod]) -> Counter[str]:
        """The devices that these pods hold on each node, and are not about to give back."""
        held: Counter[str] = Counter()
        for pod in pods:
            ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
            if pod["spec"].get("nodeName") and not ended and "deletionTimestamp" not in pod["metadata"]:
                held[pod["spec"]["nodeName"]] += int(effective_requests(pod).get(self.resource, 0))
        return +held
