import hashlib

from kthena import Plugin, Pod, PodContext, hookimpl

PREFIX = "leaderworkerset.sigs.k8s.io/"


class LwsStandardLabels(Plugin):
    """Adds LeaderWorkerSet's pod labels, when a LeaderWorkerSet owns the ModelServing."""

    @hookimpl
    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        owners = ctx.model_serving.metadata.owner_references
        name = next((owner["name"] for owner in owners if owner.get("kind") == "LeaderWorkerSet"), None)
        if name is not None:
            pod["metadata"]["labels"] |= {PREFIX + "name": name, **group_labels(name, ctx)}


def group_labels(name: str, ctx: PodContext) -> dict[str, str]:
    return {
        PREFIX + "group-index": str(ctx.group_index),
        PREFIX + "worker-index": str(ctx.worker_index),
        PREFIX + "group-key": hashlib.sha1(f"{name}-{ctx.group_index}".encode(), usedforsecurity=False).hexdigest(),
    }
