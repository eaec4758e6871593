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
from kthena.controller.dry_runs import DryRunner
from kthena.controller.executor import Executor, Traffic
from kthena.controller.expectations import Expectations
from kthena.controller.hook_runner import HookRunner
from kthena.controller.notifier import Notifier
from kthena.controller.status_writes import status_can_wait, status_differs
from kthena.controller.world import CachedWorld
from kthena.k8s.kinds import CONTROLLER_REVISION, POD
from kthena.k8s.objects import Object
from kthena.plan.cache import Cache
from kthena.plan.planner import Plan, plan, status_after
from kthena.plan.status.conditions import stalled_status
from kthena.plan.status.report import Report
from kthena.plugins.cluster import UnreadableError
from kthena.plugins.registry import Registry
from kthena.plugins.results import Event
from kthena.state.pods import Trouble
from kthena.state.record_format import NewerRecordError
from kthena.state.snapshot import Outcome, Outcomes, Snapshot

log = logging.getLogger(__name__)

# The watch event for a write starts the next pass. This is for when it does not come.
_RECHECK_SECONDS = 1.0
_MERGE_STATUS_SECONDS = 1.0


@dataclass
class Tracked:
    """What is kept in memory for one ModelServing uid."""

    uid: str
    world: CachedWorld
    cache: Cache
    outcomes: Outcomes
    expectations: Expectations
    dry_runner: DryRunner
    notifier: Notifier
    written: Object | None = None
    """The object as our last status write left it, which may be ahead of the cache."""
    status_due: float | None = None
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
    _deleted: dict[ServingKey, list[Notifier]] = field(default_factory=dict)
    """Of ModelServings that are gone, while their pods are going."""

    async def reconcile(self, key: ServingKey) -> Result:
        while True:
            try:
                return await self._reconcile(key)
            except NotSynced as waiting:
                # Briefly, so that a kind which is slow to list does not keep a worker from other ModelServings.
                if not await self.caches.settled(waiting.watch, _RECHECK_SECONDS):
                    return Result(None, 0)
            except ApiError as error:
                log.warning("%s/%s: %s", *key, error)
                return Result(failed=True)

    async def _reconcile(self, key: ServingKey) -> Result:
        serving = self.serving(key)
        await self._sweep(key, serving)
        self._forget_if_deleted(key, serving)
        if serving is None:
            self.caches.set_reads(key, frozenset())
            return Result()
        tracked = self.track(key, serving)
        await tracked.expectations.settle_doubts(self.client)
        if not tracked.expectations.caught_up():
            return Result(None, _RECHECK_SECONDS)
        return await self._pass(key, tracked)

    def _forget_if_deleted(self, key: ServingKey, serving: Object | None) -> None:
        if key in self.tracked and (serving is None or serving["metadata"]["uid"] != self.tracked[key].uid):
            self._deleted.setdefault(key, []).append(self.tracked.pop(key).notifier)
        if key in self._deleted:
            self._deleted[key] = [each for each in self._deleted[key] if each.follow_deletion(self.caches)]
            if not self._deleted[key]:
                del self._deleted[key]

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
            outcomes, expectations = Outcomes(), Expectations(self.caches, key[0])
            dry_runner = DryRunner(self.client, key[0], outcomes)
            notifier = Notifier(key, uid, self.recorder, self.hooks)
            self.tracked[key] = Tracked(uid, world, Cache(self.registry), outcomes, expectations, dry_runner, notifier)
        return self.tracked[key]

    async def _pass(self, key: ServingKey, tracked: Tracked) -> Result:
        serving = self.serving(key)
        if serving is None or serving["metadata"]["uid"] != tracked.uid:
            return Result(None, 0)
        now, started, outcomes = self.clock(), time.perf_counter(), tracked.outcomes
        try:
            made = plan(Snapshot(serving, tracked.world, outcomes, now), tracked.cache)
        except Exception as error:
            return await self._stall(serving, tracked, error)
        # A large ModelServing takes long to plan, and gets at most a third of the loop's time for it.
        next_turn, effects = started + 3 * (time.perf_counter() - started), made.effects
        self.caches.set_reads(key, made.reads)
        self._log_crashes(key, tracked, made)
        if made.dry_run is not None:
            await tracked.dry_runner.run(made.dry_run, now)
            return Result(None, 0)
        outcomes.hooks = {each: outcomes.hooks[each] for each in effects.awaited if each in outcomes.hooks}
        executor = Executor(self.client, tracked.expectations, outcomes, serving, self.traffic)
        if not await self._confirm_lost(key, effects.presumed_lost, executor):
            return Result(failed=True)
        if made.findings is not None:
            tracked.notifier.listeners, tracked.notifier.roster = made.listeners, made.roster
            outcomes.roster = made.roster
        self.hooks.abandon(key, effects.awaited)
        self.hooks.start(key, outcomes, [each for each in effects.calls if each.deadline is None])
        if await executor.in_order(made.memory):
            await self._carry_out(key, serving, made, executor)
        elif not executor.troubles:
            # We were behind someone else's write, so the plan's status is out of date too.
            return Result(failed=True)
        if self._note_revision_writes(outcomes, made, executor):
            # The next plan heals from the revisions that are stored, and reports the refusal.
            return Result(None, 0)
        if report := status_after(made, executor.troubles, executor.failed):
            acted = bool(made.writes) and not (executor.failed or report.warnings)
            await self._report(key, serving, report, now, another_pass_follows=acted)
        wake_at = min(filter(None, (effects.wake_at, tracked.status_due)), default=None)
        again_in = None if wake_at is None else wake_at - self.clock()
        return Result(bool(executor.failed or effects.hook_errors), again_in, max(0.0, next_turn - time.perf_counter()))

    async def _carry_out(self, key: ServingKey, serving: Object, made: Plan, executor: Executor) -> None:
        tracked, effects = self.tracked[key], made.effects
        tracked.groups, tracked.outcomes.announced = made.groups, made.announced
        # A drain's hooks wait for the record, which holds its clock.
        self.hooks.start(key, tracked.outcomes, [each for each in effects.calls if each.deadline is not None])
        tracked.rebuilds.update(effects.rebuilds)
        for decision in effects.decisions if log.isEnabledFor(logging.DEBUG) else ():
            log.debug("%s/%s: %s", *key, decision)
        await asyncio.gather(*(tracked.notifier.emit_now(serving, event) for event in effects.evidence))
        for step in filter(None, made.steps):
            await executor.together(step)
        for event in effects.events:
            tracked.notifier.emit(serving, event)

    def _note_revision_writes(self, outcomes: Outcomes, made: Plan, executor: Executor) -> bool:
        """Says whether one was refused."""
        writes = [write for write in made.memory if write.kind == CONTROLLER_REVISION]
        refused = next((write for write in writes if write.key in executor.failed), None)
        if refused is not None:
            failures = outcomes.refused_revision.failures + 1 if outcomes.refused_revision else 0
            outcomes.refused_revision = Outcome(self.clock(), (refused.name, executor.troubles[0]), failures=failures)
        elif writes:
            outcomes.refused_revision = None
        return refused is not None

    async def _report(
        self, key: ServingKey, serving: Object, report: Report, now: float, *, another_pass_follows: bool
    ) -> None:
        tracked = self.tracked[key]
        tracked.outcomes.warned = report.warned
        for warning in report.warnings:
            # The message stays on the object: the API server's refusals can quote env values.
            log.warning("%s/%s: %s; `kthena status` has the cause", *key, warning.reason)
            tracked.notifier.emit(serving, warning)
        due, tracked.status_due = tracked.status_due or now + _MERGE_STATUS_SECONDS, None
        if self.clock() < due and status_can_wait(serving, report.status, another_pass_follows=another_pass_follows):
            tracked.status_due = due
        else:
            await self._write_status(serving, tracked, report.status)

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
            tracked.notifier.emit(serving, Event("Warning", *trouble))
        return Result(failed=True)

    def _log_crashes(self, key: ServingKey, tracked: Tracked, made: Plan) -> None:
        crashes = {error.for_log() for error in made.effects.hook_errors if error.crash}
        for message in crashes - tracked.logged:
            log.error("%s/%s: %s", *key, message)
        tracked.logged = crashes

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
