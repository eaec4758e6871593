"""Puts the controller together, and runs it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from kthena.api.names import MODEL_SERVING
from kthena.client.client import Client
from kthena.client.events import Recorder
from kthena.client.queue import Result, WorkQueue
from kthena.client.store import State
from kthena.controller.caches import Caches, NotSynced, Watch
from kthena.controller.hook_runner import DEFAULT_TIMEOUT_SECONDS, HookRunner
from kthena.controller.readers import ServingKey
from kthena.controller.reconciler import Reconciler
from kthena.controller.status_writes import status_differs
from kthena.controller.threads import in_thread
from kthena.controller.translation import TranslationReconciler
from kthena.controller.world import CachedWorld
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.k8s.objects import Object
from kthena.plan.cache import Cache
from kthena.plan.planner import Plan, plan, status_after
from kthena.plugins.cluster import UnreadableError
from kthena.plugins.registry import Registry
from kthena.plugins.translator import Translator
from kthena.state.record_format import NewerRecordError
from kthena.state.snapshot import Outcome, Outcomes, Snapshot

log = logging.getLogger(__name__)

EVENT_SOURCE = "modelserving-controller"
_STANDBY_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Options:
    namespaces: Sequence[str] = ()
    """Empty for all of them."""
    workers: int = 16
    hook_timeout: float = DEFAULT_TIMEOUT_SECONDS
    keeps_log_tails: bool = True
    translators: Sequence[Translator] = ()


class Manager:
    def __init__(self, client: Client, registry: Registry, options: Options, own_namespace: str) -> None:
        self._registry = registry
        self.on_pass: Callable[[float], None] = lambda seconds: None
        self.queue: WorkQueue[ServingKey] = WorkQueue(self._reconcile, options.workers, tenant=lambda key: key[0])
        self.caches = Caches(client, self.queue.add, options.namespaces)
        self._recorder = Recorder(client, EVENT_SOURCE)
        hooks = HookRunner(client.clock, self.queue.add, options.hook_timeout)
        self.reconciler = Reconciler(
            client,
            self.caches,
            registry,
            self._recorder,
            hooks,
            own_namespace,
            self.queue.add,
            self.queue.is_crowded,
            keeps_log_tails=options.keeps_log_tails,
        )
        self.translations = [
            TranslationReconciler(client, self.caches, each, self._recorder) for each in options.translators
        ]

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
        running = asyncio.create_task(self.caches.run())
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
            running.cancel()
            await asyncio.wait([running])

    async def run(self) -> None:
        """Reconciles until it is cancelled."""
        log.info("reconciling ModelServings in %s", ", ".join(self.caches.namespaces) or "all namespaces")
        translations = (each.run() for each in self.translations)
        await asyncio.gather(self.queue.run(), self._recorder.run(), self.reconciler.events.run(), *translations)

    def serving_keys(self) -> list[ServingKey]:
        stores = [self.caches.stores[watch] for watch in self._core_watches() if watch.kind == MODEL_SERVING]
        for store in stores:
            if store.state is State.FAILING:
                raise UnreadableError(store.error)
        return sorted((view.namespace, view.name) for store in stores for view in store.all())

    async def stand_by(self) -> None:
        """Plans each edit once and drops the plan, so that the caches which it needs are filled before a take-over."""
        seen: dict[ServingKey, tuple[str, object]] = {}
        while True:
            stores = (self.caches.stores[watch] for watch in self._core_watches() if watch.kind == MODEL_SERVING)
            views = {(view.namespace, view.name): view for store in stores for view in store.all()}
            for key in seen.keys() - views.keys():
                self.caches.readers.note(key, frozenset())
                del seen[key]
            for key, view in views.items():
                version, edit = seen.get(key, ("", None))
                if version != view.resource_version:
                    seen[key] = view.resource_version, (view.uid, view.body["metadata"]["generation"])
                    if edit != seen[key][1]:
                        # The leader reports whatever is wrong with it.
                        with suppress(Exception):
                            await self.preview(key)
            await asyncio.sleep(_STANDBY_POLL_SECONDS)

    async def preview(self, key: ServingKey) -> list[str]:
        """What would be done for a ModelServing as it stands, once every cache that it needs is filled."""
        while True:
            try:
                serving = self.reconciler.serving(key)
                if serving is None:
                    return []
                world = CachedWorld(self.caches, key, serving["metadata"]["uid"], self.reconciler.controller_namespace)
                snapshot = Snapshot(serving, world, Outcomes(warned=frozenset()), self.reconciler.clock())
                with self.caches.pinned(key):
                    made = await asyncio.wrap_future(in_thread(partial(_plan_once, snapshot, self._registry), "plan"))
            except NotSynced as waiting:
                await self.caches.settled(waiting.watch)
            except (NewerRecordError, UnreadableError) as error:
                return [f"warning: {error}"]
            else:
                self.caches.readers.note(key, made.reads)
                orphans = self.reconciler.ownership.adoptions(key, serving, made)
                return [f"would adopt {each.kind.kind} {each.name}" for each in orphans] or _describe(serving, made)


def _plan_once(snapshot: Snapshot, registry: Registry) -> Plan:
    """As if the API server accepted the new pods."""
    cache = Cache(registry)
    while (made := plan(snapshot, cache)).dry_run is not None:
        snapshot.outcomes.dry_runs[made.dry_run.key] = Outcome(snapshot.now)
    return made


def _describe(serving: Object, made: Plan) -> list[str]:
    lines = [f"would {write}" for write in made.writes]
    lines += [f"would call {call.hook} of {call.instance.name} for {about}" for _, about, call, _ in made.effects.calls]
    if report := status_after(made):
        lines += ["would update the status"] * status_differs(serving, report.status)
        lines += [f"warning: {each.reason}: {each.message}" for each in report.warnings]
    return lines
