import hashlib
from collections.abc import Iterator

from kthena import Context, Plugin, Pod, PodContext, Problem, hookimpl

PREFIX = "leaderworkerset.sigs.k8s.io/"


class LwsStandardLabels(Plugin):
    """Adds LeaderWorkerSet's pod labels, when a LeaderWorkerSet owns the ModelServing."""

    @hookimpl
    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        if name := _owner(ctx):
            pod["metadata"]["labels"] |= {PREFIX + "name": name, **group_labels(name, ctx)}

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if not _owner(ctx):
            yield Problem("", "has no effect, as no LeaderWorkerSet owns this ModelServing", warning=True)


def _owner(ctx: Context) -> str | None:
    owners = ctx.model_serving.metadata.owner_references
    return next((owner["name"] for owner in owners if owner.get("kind") == "LeaderWorkerSet"), None)


def group_labels(name: str, ctx: PodContext) -> dict[str, str]:
    return {
        PREFIX + "group-index": str(ctx.group_index),
        PREFIX + "worker-index": str(ctx.worker_index),
        PREFIX + "group-key": hashlib.sha1(f"{name}-{ctx.group_index}".encode(), usedforsecurity=False).hexdigest(),
    }
