"""One pass over one ModelServing: look, plan, act, report."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kthena.api.names import MODEL_SERVING
from kthena.client.client import ApiError, Client
from kthena.client.events import Recorder
from kthena.client.queue import Result
from kthena.controller.caches import Caches, NotSynced, ServingKey
from kthena.controller.executor import Executor, Traffic
from kthena.controller.expectations import Expectations
from kthena.controller.hook_runner import HookRunner
from kthena.controller.status_writes import status_can_wait, status_differs
from kthena.controller.world import CachedWorld
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object
from kthena.plan.actions import DryRun, Plan
from kthena.plan.conditions import stalled_status
from kthena.plan.memo import Memo, Outcome
from kthena.plan.planner import plan
from kthena.plugins.cluster import UnreadableError
from kthena.plugins.registry import Registry
from kthena.state.pods import Trouble
from kthena.state.record import NewerRecordError
from kthena.state.snapshot import Observed

log = logging.getLogger(__name__)

# The watch event for a write starts the next pass. This is for when it does not come.
_RECHECK_SECONDS = 1.0
_MERGE_STATUS_SECONDS = 1.0
_DRY_RUN_TRIES = 5


@dataclass
class Tracked:
    """What is kept in memory for one ModelServing uid."""

    uid: str
    memo: Memo
    expectations: Expectations
    world: CachedWorld
    written: Object | None = None
    """The object as our last status write left it, which may be ahead of the cache."""
    status_due: float | None = None
    unanswered_dry_runs: int = 0
    logged: set[str] = field(default_factory=set)
    groups: Mapping[str, int] = field(default_factory=dict)
    rebuilds: Counter[str] = field(default_factory=Counter)


@dataclass
class Reconciler:
    client: Client
    caches: Caches
    registry: Registry
    recorder: Recorder
    hooks: HookRunner
    controller_namespace: str
    clock: Callable[[], float] = time.time
    traffic: Traffic = field(default_factory=Traffic)
    tracked: dict[ServingKey, Tracked] = field(default_factory=dict)

    async def reconcile(self, key: ServingKey) -> Result:
        try:
            serving = self.serving(key)
            await self._sweep(key, serving)
            if serving is None:
                self.tracked.pop(key, None)
                self.caches.set_reads(key, set())
                return Result()
            tracked = self.track(key, serving)
            await tracked.expectations.settle_doubts(self.client)
            if not tracked.expectations.caught_up():
                return Result(None, _RECHECK_SECONDS)
            return await self._pass(key, tracked)
        except NotSynced as waiting:
            # Briefly, so that a kind which is slow to list does not keep a worker from other ModelServings.
            await self.caches.settled(waiting.watch, _RECHECK_SECONDS)
            return Result(None, 0)
        except ApiError as error:
            log.warning("%s/%s: %s", *key, error)
            return Result(failed=True)

    def serving(self, key: ServingKey) -> Object | None:
        view = self.caches.store(self.caches.watch_for(MODEL_SERVING, key[0], owned=False)).get(*key)
        if view is None:
            return None
        tracked = self.tracked.get(key)
        if (
            tracked
            and tracked.written
            and int(tracked.written["metadata"]["resourceVersion"]) <= int(view.resource_version)
        ):
            tracked.written = None
        serving: Object = (tracked and tracked.written) or view.body
        return serving

    def track(self, key: ServingKey, serving: Object) -> Tracked:
        uid = serving["metadata"]["uid"]
        if key not in self.tracked or self.tracked[key].uid != uid:
            world = CachedWorld(self.caches, key, uid, self.controller_namespace)
            self.tracked[key] = Tracked(uid, Memo(self.registry), Expectations(self.caches, key[0]), world)
        return self.tracked[key]

    async def _pass(self, key: ServingKey, tracked: Tracked) -> Result:
        serving = self.serving(key)
        if serving is None or serving["metadata"]["uid"] != tracked.uid:
            return Result(None, 0)
        now, started = self.clock(), time.perf_counter()
        try:
            decided = plan(Observed(serving, tracked.world), tracked.memo, now)
        except Exception as error:
            return await self._stall(serving, tracked, error)
        # A large ModelServing takes long to plan, and gets at most a third of the loop's time for it.
        next_turn = started + 3 * (time.perf_counter() - started)
        self.caches.set_reads(key, decided.reads)
        self._log_crashes(key, tracked, decided)
        if decided.dry_run is not None:
            await self._dry_run(key[0], decided.dry_run, tracked)
            return Result(None, 0)
        executor = Executor(self.client, tracked.expectations, tracked.memo, serving, self.traffic)
        if not await self._confirm_lost(key, decided.presumed_lost, executor):
            return Result(failed=True)
        self.hooks.start(key, tracked.memo, decided.calls)
        if await executor.in_order(decided.memory):
            tracked.groups = decided.groups
            tracked.rebuilds.update(decided.rebuilds)
            await asyncio.gather(*(self.recorder.emit_now(serving, *event) for event in decided.evidence))
            for step in filter(None, decided.steps):
                await executor.together(step)
            for event in decided.events:
                self.recorder.emit(serving, *event)
        elif not executor.troubles:
            # We were behind someone else's write, so the plan's status is out of date too.
            return Result(failed=True)
        if decided.report is not None:
            status, warnings = decided.report(executor.troubles)
            for warning in warnings:
                # The message stays on the object: the API server's refusals can quote env values.
                log.warning("%s/%s: %s; `kthena status` has the cause", *key, warning.reason)
                self.recorder.emit(serving, *warning)
            acted = bool(decided.writes) and not (executor.failed or warnings)
            due = tracked.status_due or now + _MERGE_STATUS_SECONDS
            tracked.status_due = None
            if self.clock() < due and status_can_wait(serving, status, another_pass_follows=acted):
                tracked.status_due, decided.wake_at = due, min(due, decided.wake_at or due)
            else:
                await self._write_status(serving, tracked, status)
        again_in = None if decided.wake_at is None else decided.wake_at - self.clock()
        return Result(bool(executor.failed or decided.hook_errors), again_in, max(0.0, next_turn - time.perf_counter()))

    async def _stall(self, serving: Object, tracked: Tracked, error: Exception) -> Result:
        """No plan could be made. Pods are left alone, and the status says why."""
        expected = {UnreadableError: "KindUnavailable", NewerRecordError: "RecordUnreadable"}.get(type(error))
        trouble = (
            Trouble(expected, str(error)) if expected else Trouble("InternalError", f"{type(error).__name__}: {error}")
        )
        log.error(
            "%s/%s: %s", *(serving["metadata"][key] for key in ("namespace", "name")), trouble, exc_info=not expected
        )
        if await self._write_status(serving, tracked, stalled_status(serving, trouble, self.clock())):
            self.recorder.emit(serving, "Warning", *trouble)
        return Result(failed=True)

    def _log_crashes(self, key: ServingKey, tracked: Tracked, decided: Plan) -> None:
        crashes = {error.for_log() for error in decided.hook_errors if error.crash}
        for message in crashes - tracked.logged:
            log.error("%s/%s: %s", *key, message)
        tracked.logged = crashes

    async def _dry_run(self, namespace: str, dry_run: DryRun, tracked: Tracked) -> None:
        refusal, memo = None, tracked.memo
        for pod in dry_run.pods:
            try:
                await self.client.create(POD, namespace, pod, dry_run=True)
            except ApiError as error:
                # A hiccup says nothing about the pods. One that lasts, such as a broken webhook, is reported.
                if (error.outcome_unknown or error.status == 429) and tracked.unanswered_dry_runs < _DRY_RUN_TRIES:
                    tracked.unanswered_dry_runs += 1
                    raise
                # The name is checked last. And the quota has room once the old pods are gone.
                if error.status != 409 and not any(text in str(error) for text in ("exceeded quota", *dry_run.excuses)):
                    refusal = f"the API server refuses pod {pod['metadata']['name']}: {error}"
                    break
        if refusal is None:
            tracked.unanswered_dry_runs = 0
        before = memo.dry_runs.get(dry_run.key)
        memo.dry_runs = {
            dry_run.key: Outcome(self.clock(), error=refusal, failures=min(16, before.failures + 1) if before else 0)
        }

    async def _confirm_lost(self, key: ServingKey, pod_names: Sequence[str], executor: Executor) -> bool:
        """Whether these pods are really gone. A cache can lag behind another controller's writes, or miss a label."""
        found = [
            pod for pod in await asyncio.gather(*(self.client.get(POD, key[0], name) for name in pod_names)) if pod
        ]
        if any([await executor.reclaim(POD, pod) for pod in found]):
            return False
        # An orphaning deletion takes our name off the pods, perhaps before our cache shows that it has begun.
        return not found or not await self._is_going(key, self.tracked[key].uid)

    async def _is_going(self, key: ServingKey, uid: str | None) -> bool:
        serving = await self.client.get(MODEL_SERVING, *key)
        return serving is None or serving["metadata"]["uid"] != uid or "deletionTimestamp" in serving["metadata"]

    async def _sweep(self, key: ServingKey, serving: Object | None) -> None:
        """Deletes the cluster-scoped companions of a ModelServing that is gone, which the garbage collector cannot."""
        alive = serving["metadata"]["uid"] if serving and "deletionTimestamp" not in serving["metadata"] else None
        for watch, store in list(self.caches.stores.items()):
            for view in list(store.indexed(key).values()) if watch.owned and not watch.kind.namespaced else ():
                if (
                    view.owner_uid not in (alive, None)
                    and not view.terminating
                    and await self._is_going(key, view.owner_uid)
                ):
                    await self.client.delete(watch.kind, None, view.name, view.uid)

    async def _write_status(self, serving: Object, tracked: Tracked, status: Object) -> bool:
        if not status_differs(serving, status):
            return False
        metadata = serving["metadata"]
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        tracked.written = await self.client.patch(
            MODEL_SERVING, metadata["namespace"], metadata["name"], patch, "status"
        )
        return True
