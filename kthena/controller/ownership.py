"""The questions of ownership that a cache must not answer alone, and the writes that depend on them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from kthena.api.names import MODEL_SERVING
from kthena.client.client import Client
from kthena.controller.adoption import adoptions, is_adoptable_pod
from kthena.controller.caches import Caches
from kthena.controller.executor import Executor
from kthena.controller.readers import ServingKey
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object
from kthena.plan.actions import MAX_CREATES, Write
from kthena.plan.planner import Plan
from kthena.render.companions import Key
from kthena.state.pods import view_pod


@dataclass
class Ownership:
    client: Client
    caches: Caches

    def adoptions(self, key: ServingKey, serving: Object, made: Plan) -> list[Write]:
        orphans = self.caches.holdings.get((key, None))
        return adoptions(serving, orphans, made)[:MAX_CREATES] if orphans else []

    async def confirm_lost(self, key: ServingKey, uid: str, lost: Sequence[Key], executor: Executor) -> bool:
        """Whether these are really gone. A cache can lag behind another controller's writes, or miss a label."""
        answers = await asyncio.gather(*(self.client.get(kind, key[0], name) for kind, name in lost))
        found = [(kind, obj) for (kind, _), obj in zip(lost, answers, strict=True) if obj]
        if any([await executor.reclaim(kind, obj) for kind, obj in found]):
            return False
        if any(kind == POD and is_adoptable_pod(view_pod(obj), key[1]) for kind, obj in found):
            return False
        # An orphaning deletion takes our name off the pods, perhaps before our cache shows that it has begun.
        return not found or await self.is_alive(key, uid)

    async def sweep(self, key: ServingKey, serving: Object | None) -> None:
        """Deletes the cluster-scoped companions of a ModelServing that is gone, which the garbage collector cannot."""
        alive = serving["metadata"]["uid"] if serving and "deletionTimestamp" not in serving["metadata"] else None
        for kind, store in list(self.caches.cluster_scoped.items()):
            for view in list(store.indexed(key).values()):
                if (
                    view.owner_uid not in (alive, None)
                    and not view.terminating
                    and not await self.is_alive(key, view.owner_uid)
                ):
                    await self.client.delete(kind, None, view.name, view.uid)

    async def is_alive(self, key: ServingKey, uid: str | None) -> bool:
        """Whether the server has the ModelServing with this uid, and is not deleting it."""
        metadata = (await self.client.get(MODEL_SERVING, *key) or {}).get("metadata", {})
        return metadata.get("uid") == uid and "deletionTimestamp" not in metadata
