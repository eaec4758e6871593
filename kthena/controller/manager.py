"""Puts the controller together, and runs it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from kthena.api.names import MODEL_SERVING
from kthena.client.client import Client
from kthena.client.events import Recorder
from kthena.client.queue import Result, WorkQueue
from kthena.client.store import State
from kthena.controller.caches import Caches, NotSynced, ServingKey, Watch
from kthena.controller.hook_runner import DEFAULT_TIMEOUT_SECONDS, HookRunner
from kthena.controller.reconciler import Reconciler
from kthena.controller.status_writes import status_differs
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.plan.cache import Cache
from kthena.plan.planner import plan, status_after
from kthena.plugins.cluster import UnreadableError
from kthena.plugins.registry import Registry
from kthena.state.record_format import NewerRecordError
from kthena.state.snapshot import Outcome, Outcomes, Snapshot

log = logging.getLogger(__name__)
_T = TypeVar("_T")

EVENT_SOURCE = "modelserving-controller"
_EVENT_WRITERS = 2


@dataclass(frozen=True)
class Options:
    namespaces: Sequence[str] = ()
    """Empty for all of them."""
    workers: int = 16
    hook_timeout: float = DEFAULT_TIMEOUT_SECONDS


class Manager:
    def __init__(self, client: Client, registry: Registry, options: Options, own_namespace: str) -> None:
        self._registry = registry
        self.on_pass: Callable[[float], None] = lambda seconds: None
        self._tasks: set[asyncio.Task[None]] = set()
        self.queue: WorkQueue[ServingKey] = WorkQueue(self._reconcile, options.workers)
        self.caches = Caches(client, self._spawn, self.queue.add, options.namespaces)
        self._recorder = Recorder(client, EVENT_SOURCE)
        hooks = HookRunner(self.caches, self.queue.add, options.hook_timeout)
        self.reconciler = Reconciler(client, self.caches, registry, self._recorder, hooks, own_namespace)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(asyncio.create_task(work))

    async def _reconcile(self, key: ServingKey) -> Result:
        started = time.perf_counter()
        try:
            return await self.reconciler.reconcile(key)
        finally:
            self.on_pass(time.perf_counter() - started)

    def unready(self) -> list[str]:
        """Why it could not reconcile now."""
        stores = {watch: self.caches.start(watch) for watch in self._core_watches()}
        return [
            store.error
            or f"{watch.kind.resource} {'is not served' if store.state is State.ABSENT else 'is not listed yet'}"
            for watch, store in stores.items()
            if store.state is not State.SYNCED
        ]

    def _core_watches(self) -> list[Watch]:
        kinds = ((MODEL_SERVING, False), (POD, True), (CONTROLLER_REVISION, True), (CONFIG_MAP, True))
        namespaces: Sequence[str | None] = self.caches.namespaces or (None,)
        return [Watch(kind, namespace, owned) for namespace in namespaces for kind, owned in kinds]

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Fills the caches, and keeps them fresh. Nothing is written."""
        try:
            for installed in filter(lambda each: self._registry.is_allowed(each.name), self._registry.all()):
                if installed.error:
                    log.error("%s", installed.error)
                # Their owners may have been deleted while we were away.
                for kind in installed.plugin.writes if installed.plugin and installed.allow_cluster_scoped else ():
                    if not kind.namespaced:
                        self.caches.start(Watch(kind, owned=True))
            await asyncio.gather(*map(self.caches.settled, self._core_watches()))
            if any(self.caches.stores[watch].state is State.ABSENT for watch in self._core_watches()):
                log.warning(
                    "the cluster has no ModelServing CRD yet; install it with `kthena crd | kubectl apply -f -`"
                )
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def run(self) -> None:
        """Reconciles until it is cancelled."""
        log.info("reconciling ModelServings in %s", ", ".join(self.caches.namespaces) or "all namespaces")
        await asyncio.gather(self.queue.run(), *(self._recorder.run() for _ in range(_EVENT_WRITERS)))

    def serving_keys(self) -> list[ServingKey]:
        stores = [self.caches.stores[watch] for watch in self._core_watches() if watch.kind == MODEL_SERVING]
        for store in stores:
            if store.state is State.FORBIDDEN:
                raise UnreadableError(store.error)
        return sorted((view.namespace, view.name) for store in stores for view in store.all())

    async def observe(self, key: ServingKey, look: Callable[[Snapshot, Cache], _T]) -> _T | None:
        """Calls a pure function on a ModelServing as it stands, once every cache that it needs is filled."""
        while True:
            try:
                serving = self.reconciler.serving(key)
                if serving is None:
                    return None
                tracked = self.reconciler.track(key, serving)
                return look(Snapshot(serving, tracked.world, Outcomes(), time.time()), tracked.cache)
            except NotSynced as waiting:
                await self.caches.settled(waiting.watch)


def describe_next_plan(snapshot: Snapshot, cache: Cache) -> list[str]:
    """The writes that the controller would make next if the API server accepts the new pods, and its warnings."""
    snapshot = replace(snapshot, outcomes=Outcomes(warned=frozenset()))
    try:
        while (made := plan(snapshot, cache)).dry_run is not None:
            snapshot.outcomes.dry_runs[made.dry_run.key] = Outcome(snapshot.now)
    except (NewerRecordError, UnreadableError) as error:
        return [f"warning: {error}"]
    lines = [f"would {write}" for write in made.writes]
    lines += [f"would call {call.hook} of {call.instance.name} for {about}" for _, about, call, _ in made.effects.calls]
    if report := status_after(made):
        lines += ["would update the status"] * status_differs(snapshot.serving, report.status)
        lines += [f"warning: {each.reason}: {each.message}" for each in report.warnings]
    return lines
