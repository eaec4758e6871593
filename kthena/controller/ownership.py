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
from kthena.state.pods import view_pod


@dataclass
class Ownership:
    client: Client
    caches: Caches

    def orphans(self, key: ServingKey, serving: Object, made: Plan) -> list[Write]:
        """The writes that would adopt them."""
        orphans = self.caches.holdings.get((key, None))
        return adoptions(serving, orphans, made) if orphans else []

    async def adopt(self, key: ServingKey, uid: str, writes: Sequence[Write], executor: Executor) -> None:
        # The garbage collector would delete whatever we gave to an owner that is gone.
        if not await self._is_going(key, uid):
            await executor.together(writes[:MAX_CREATES])

    async def confirm_lost(self, key: ServingKey, uid: str, pod_names: Sequence[str], executor: Executor) -> bool:
        """Whether these pods are really gone. A cache can lag behind another controller's writes, or miss a label."""
        found = [
            pod for pod in await asyncio.gather(*(self.client.get(POD, key[0], name) for name in pod_names)) if pod
        ]
        if any([await executor.reclaim(POD, pod) or is_adoptable_pod(view_pod(pod), key[1]) for pod in found]):
            return False
        # An orphaning deletion takes our name off the pods, perhaps before our cache shows that it has begun.
        return not found or not await self._is_going(key, uid)

    async def sweep(self, key: ServingKey, serving: Object | None) -> None:
        """Deletes the cluster-scoped companions of a ModelServing that is gone, which the garbage collector cannot."""
        alive = serving["metadata"]["uid"] if serving and "deletionTimestamp" not in serving["metadata"] else None
        for kind, store in list(self.caches.cluster_scoped.items()):
            for view in list(store.indexed(key).values()):
                if (
                    view.owner_uid not in (alive, None)
                    and not view.terminating
                    and await self._is_going(key, view.owner_uid)
                ):
                    await self.client.delete(kind, None, view.name, view.uid)

    async def _is_going(self, key: ServingKey, uid: str | None) -> bool:
        serving = await self.client.get(MODEL_SERVING, *key)
        return serving is None or serving["metadata"]["uid"] != uid or "deletionTimestamp" in serving["metadata"]
