"""One pass over one ModelServing: look, plan, act, report."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kthena.api.names import MODEL_SERVING
from kthena.client.client import ApiError, Client
from kthena.client.events import Recorder
from kthena.client.queue import Result
from kthena.controller.brake import Brake
from kthena.controller.caches import Caches, NotSynced
from kthena.controller.dry_runs import DryRunner
from kthena.controller.executor import Executor, Traffic
from kthena.controller.expectations import Expectations
from kthena.controller.hook_runner import HookRunner
from kthena.controller.notifier import Notifier
from kthena.controller.ownership import Ownership
from kthena.controller.planning import Planning
from kthena.controller.readers import ServingKey
from kthena.controller.status_writes import status_can_wait, status_differs
from kthena.controller.world import CachedWorld
from kthena.k8s.kinds import CONTROLLER_REVISION, POD
from kthena.k8s.objects import Object
from kthena.plan.actions import Write
from kthena.plan.cache import Cache
from kthena.plan.planner import Plan, plan, status_after
from kthena.plan.status.conditions import stalled_status
from kthena.plan.status.report import Report
from kthena.plugins.cluster import KindUnavailableError
from kthena.plugins.registry import Registry
from kthena.plugins.results import Event
from kthena.state.objects import Holdings, ObjectView, view_object
from kthena.state.pods import Trouble
from kthena.state.record import annotations_digest
from kthena.state.record_format import NewerRecordError
from kthena.state.snapshot import Outcome, Outcomes, Snapshot

log = logging.getLogger(__name__)

# The watch event for a write starts the next pass. This is for when it does not come.
_RECHECK_SECONDS = 1.0
_MERGE_STATUS_SECONDS = 1.0
_STALLED_RETRY_SECONDS = 5.0


@dataclass(slots=True)
class Tracked:
    """What is kept in memory for one ModelServing uid."""

    uid: str
    world: CachedWorld
    cache: Cache
    outcomes: Outcomes
    expectations: Expectations
    dry_runner: DryRunner
    notifier: Notifier
    brake: Brake = field(default_factory=Brake)
    written: ObjectView | None = None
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
    enqueue: Callable[[ServingKey], None]
    is_crowded: Callable[[ServingKey], bool]
    """Whether others are waiting for the worker that this ModelServing has."""
    planning: Planning = field(default_factory=Planning)
    traffic: Traffic = field(default_factory=Traffic)
    tracked: dict[ServingKey, Tracked] = field(default_factory=dict)
    _deleted: dict[ServingKey, list[Notifier]] = field(default_factory=dict)
    """Of ModelServings that are gone, while their pods are going."""

    def __post_init__(self) -> None:
        self.ownership, self.clock = Ownership(self.client, self.caches), self.client.clock

    async def reconcile(self, key: ServingKey) -> Result:
        while True:
            try:
                return await self._reconcile(key)
            except NotSynced as waiting:
                if not self.caches.is_settled(waiting.watch, otherwise=partial(self.enqueue, key)):
                    return Result(None)
            except ApiError as error:
                log.warning("%s/%s: %s", *key, error)
                return Result(failed=True)

    async def _reconcile(self, key: ServingKey) -> Result:
        serving = self.serving(key)
        await self.ownership.sweep(key, serving)
        self._forget_if_deleted(key, serving)
        if serving is None:
            self.caches.readers.note(key, frozenset())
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
        if tracked and tracked.written and int(tracked.written.resource_version) <= int(view.resource_version):
            tracked.written = None
        serving: Object = ((tracked and tracked.written) or view).body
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
        async with self.planning.turn(key[0]):
            # A namespace's plans must leave room between them for the requests and events of others.
            await asyncio.sleep(0)
            serving = self.serving(key)
            if serving is None or serving["metadata"]["uid"] != tracked.uid:
                return Result(None, 0)
            started = time.perf_counter()
            made = await self._plan(key, serving, tracked)
        if isinstance(made, Exception):
            return await self._stall(serving, tracked, _trouble_of(key, made))
        # A large ModelServing takes long to plan, and gets at most a third of the time for it.
        next_turn = started + 3 * (time.perf_counter() - started)
        self._log_crashes(key, tracked, made)
        result = await self._act(key, serving, tracked, made)
        return result._replace(rest=max(0.0, next_turn - time.perf_counter()))

    async def _plan(self, key: ServingKey, serving: Object, tracked: Tracked) -> Plan | Exception:
        # Hooks that end meanwhile add to the outcomes.
        outcomes = replace(tracked.outcomes, hooks=dict(tracked.outcomes.hooks))
        snapshot, metadata = Snapshot(serving, tracked.world, outcomes, self.clock()), serving["metadata"]
        held = self.caches.holdings.get((key, tracked.uid)) or Holdings()
        edit = metadata["generation"], annotations_digest(metadata.get("annotations") or {})
        tracked.brake.begin(snapshot.now, edit, held.pods, held.pods_stamp)
        try:
            with self.caches.pinned(key):
                made, was_long = await self.planning.run(partial(plan, snapshot, tracked.cache), tracked.cache)
        except Exception as error:
            return error
        finally:
            self.planning.rest(tracked.cache, len(held.pods))
        # What it read for the first time may have changed before it was noted.
        if self.caches.readers.note(key, made.reads) and was_long:
            self.enqueue(key)
        return made

    async def _act(self, key: ServingKey, serving: Object, tracked: Tracked, made: Plan) -> Result:
        outcomes, effects = tracked.outcomes, made.effects
        executor = Executor(self.client, tracked.expectations, outcomes, serving, self.traffic, tracked.brake)
        if adoptions := self.ownership.orphans(key, serving, made):
            return await self._adopt(key, serving, adoptions, executor)
        if made.dry_run is not None:
            await tracked.dry_runner.run(made.dry_run, effects.now)
            return Result(None, 0)
        outcomes.hooks = {each: outcomes.hooks[each] for each in effects.awaited if each in outcomes.hooks}
        if not await self.ownership.confirm_lost(key, tracked.uid, effects.presumed_lost, executor):
            return Result(failed=True)
        if made.findings is not None:
            tracked.notifier.listeners, tracked.notifier.roster = made.listeners, made.roster
            outcomes.roster = made.roster
        self.hooks.abandon(key, effects.awaited)
        self.hooks.start(key, outcomes, [each for each in effects.calls if each.deadline is None])
        # Pods wait for the record, and must not wait for its brake.
        if await executor.in_order(made.memory, brakes=not any(write.kind == POD for write in made.writes)):
            await self._carry_out(key, serving, made, executor)
        elif not (executor.troubles or executor.held):
            # We were behind someone else's write, so the plan's status is out of date too.
            return Result(failed=True)
        if self._note_revision_writes(outcomes, made, executor, tracked.brake):
            # The next plan heals from the revisions that are stored, and reports the refusal.
            return Result(None, 0)
        if report := status_after(made, [*executor.troubles, *tracked.brake.troubles()], executor.failed):
            acted = bool(made.writes) and not (executor.failed or report.warnings)
            await self._report(key, serving, report, effects.now, another_pass_follows=acted)
        wake_at = min(filter(None, (effects.wake_at, tracked.status_due, tracked.brake.wake_at())), default=None)
        return Result(bool(executor.failed or effects.hook_errors), None if wake_at is None else wake_at - self.clock())

    async def _adopt(self, key: ServingKey, serving: Object, writes: Sequence[Write], executor: Executor) -> Result:
        """Nothing else is done until all are adopted, or pods that are only orphans would count as lost."""
        tracked = self.tracked[key]
        await self.ownership.adopt(key, tracked.uid, writes, executor)
        for trouble in [*executor.troubles, *tracked.brake.troubles()] if executor.failed else ():
            return await self._stall(serving, tracked, Trouble("AdoptionRefused", trouble.message))
        return Result(True if executor.failed else None, _RECHECK_SECONDS)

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
            tracked.notifier.emit(serving, event, busy=self.is_crowded(key))

    def _note_revision_writes(self, outcomes: Outcomes, made: Plan, executor: Executor, brake: Brake) -> bool:
        """Says whether one was refused."""
        writes = [write for write in made.memory if write.kind == CONTROLLER_REVISION]
        refused = next((write for write in writes if write.key in executor.failed), None)
        if refused is not None:
            failures = outcomes.refused_revision.failures + 1 if outcomes.refused_revision else 0
            outcomes.refused_revision = Outcome(
                self.clock(), (refused.name, (executor.troubles or brake.troubles())[0]), failures=failures
            )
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
        if self.clock() < due and status_can_wait(
            serving, report.status, another_pass_follows=another_pass_follows, busy=self.is_crowded(key)
        ):
            tracked.status_due = due
        else:
            await self._write_status(serving, tracked, report.status)

    async def _stall(self, serving: Object, tracked: Tracked, trouble: Trouble) -> Result:
        """There is no plan to act on. Pods are left alone, and the status says why."""
        if await self._write_status(serving, tracked, stalled_status(serving, trouble, self.clock())):
            tracked.notifier.emit(serving, Event("Warning", *trouble))
        # With no plan there are no reads, whose change would bring the next pass.
        return Result(True, _STALLED_RETRY_SECONDS if trouble.reason == "KindUnavailable" else None)

    def _log_crashes(self, key: ServingKey, tracked: Tracked, made: Plan) -> None:
        crashes = {error.for_log() for error in made.effects.hook_errors if error.crash}
        for message in crashes - tracked.logged:
            log.error("%s/%s: %s", *key, message)
        tracked.logged = crashes

    async def _write_status(self, serving: Object, tracked: Tracked, status: Object) -> bool:
        if not status_differs(serving, status):
            return False
        metadata = serving["metadata"]
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        written = await self.client.patch(MODEL_SERVING, metadata["namespace"], metadata["name"], patch, "status")
        written["metadata"].pop("managedFields", None)
        tracked.written = view_object(written)
        return True


def _trouble_of(key: ServingKey, error: Exception) -> Trouble:
    reason = {KindUnavailableError: "KindUnavailable", NewerRecordError: "RecordUnreadable"}.get(type(error))
    trouble = Trouble(reason, str(error)) if reason else Trouble("InternalError", f"{type(error).__name__}: {error}")
    log.error("%s/%s: %s", *key, trouble, exc_info=None if reason else error)
    return trouble
