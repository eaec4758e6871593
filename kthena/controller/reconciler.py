"""One pass over one ModelServing: look, plan, act, report."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kthena.api.names import MODEL_SERVING
from kthena.client.client import ApiError, Client
from kthena.client.events import Recorder
from kthena.client.queue import Result
from kthena.client.store import State, Store
from kthena.controller.adoption import is_essential
from kthena.controller.brake import Brake
from kthena.controller.caches import Caches, NotSynced
from kthena.controller.dry_runs import DryRunner
from kthena.controller.event_reader import EventReader
from kthena.controller.executor import Executor, Traffic
from kthena.controller.expectations import Expectations
from kthena.controller.hook_runner import HookRunner
from kthena.controller.notifier import Notifier
from kthena.controller.ownership import Ownership
from kthena.controller.planning import Planning
from kthena.controller.readers import ServingKey
from kthena.controller.status_writes import StatusWriter
from kthena.controller.tracked import Tracked
from kthena.controller.world import CachedWorld
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.k8s.objects import Object
from kthena.plan.actions import Write
from kthena.plan.cache import Cache
from kthena.plan.planner import Plan, plan, status_after
from kthena.plugins.cluster import KindUnavailableError
from kthena.plugins.registry import Registry
from kthena.state.objects import Holdings, ObjectView, view_object
from kthena.state.pods import Trouble
from kthena.state.record import annotations_digest
from kthena.state.record_format import NewerRecordError
from kthena.state.snapshot import Outcome, Outcomes, Snapshot

log = logging.getLogger(__name__)

# The watch event for a write starts the next pass. This is for when it does not come.
_RECHECK_SECONDS = 1.0
_MAX_REST_SECONDS = 0.25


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
    keeps_log_tails: bool = True
    traffic: Traffic = field(default_factory=Traffic)
    tracked: dict[ServingKey, Tracked] = field(default_factory=dict)
    _deleted: dict[ServingKey, list[Notifier]] = field(default_factory=dict)
    """Of ModelServings that are gone, while their pods are going."""

    def __post_init__(self) -> None:
        self.ownership, self.clock = Ownership(self.client, self.caches), self.client.clock
        self.events = EventReader(self.client, self.enqueue)
        self.status = StatusWriter(self.client, self.is_crowded)

    async def reconcile(self, key: ServingKey) -> Result:
        while True:
            try:
                return await self._reconcile(key)
            except NotSynced as waiting:
                if not self.caches.start_and_check(waiting.watch, otherwise=partial(self.enqueue, key)):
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
        if self._servings(key).state is State.FAILING:
            # The cached spec may be out of date, and a plan from it could undo a scale-up or a rollout.
            fresh = await self.client.get(MODEL_SERVING, *key)
            if fresh is None or fresh["metadata"]["uid"] != tracked.uid:
                return Result()
            tracked.ahead = view_object(fresh)
        await tracked.expectations.settle_doubts(self.client)
        if not tracked.expectations.caught_up():
            return Result(None, _RECHECK_SECONDS)
        return await self._pass(key, tracked)

    def _forget_if_deleted(self, key: ServingKey, serving: Object | None) -> None:
        if key in self.tracked and (serving is None or serving["metadata"]["uid"] != self.tracked[key].uid):
            self._deleted.setdefault(key, []).append(self.tracked.pop(key).notifier)
            self.events.forget(key)
        if key in self._deleted:
            self._deleted[key] = [each for each in self._deleted[key] if each.follow_deletion(self.caches)]
            if not self._deleted[key]:
                del self._deleted[key]

    def _servings(self, key: ServingKey) -> Store[ObjectView]:
        return self.caches.store(self.caches.watch_for(MODEL_SERVING, key[0], owned=False))

    def serving(self, key: ServingKey) -> Object | None:
        view = self._servings(key).get(*key)
        if view is None:
            return None
        tracked = self.tracked.get(key)
        if tracked and tracked.ahead and int(tracked.ahead.resource_version) <= int(view.resource_version):
            tracked.ahead = None
        serving: Object = ((tracked and tracked.ahead) or view).body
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
            return await self.status.stall(serving, tracked, _trouble_of(key, made))
        # A large ModelServing takes long to plan, so it lets events gather for twice that long. A dry run causes none.
        rest = 0 if made.dry_run else min(_MAX_REST_SECONDS, 2 * (time.perf_counter() - started))
        next_turn = time.perf_counter() + rest
        self._log_crashes(key, tracked, made)
        result = await self._act(key, serving, tracked, made)
        return result._replace(rest=max(0.0, next_turn - time.perf_counter()))

    async def _plan(self, key: ServingKey, serving: Object, tracked: Tracked) -> Plan | Exception:
        # Hooks that end meanwhile add to the outcomes.
        outcomes = replace(tracked.outcomes, hooks=dict(tracked.outcomes.hooks))
        snapshot = Snapshot(serving, tracked.world, outcomes, self.clock(), self.keeps_log_tails)
        metadata = serving["metadata"]
        held = self.caches.holdings.get((key, tracked.uid)) or Holdings()
        edit = metadata["generation"], annotations_digest(metadata.get("annotations") or {})
        tracked.brake.begin(
            snapshot.now, edit, held.pods, (held.pods_stamp, len(outcomes.announced), len(outcomes.roster))
        )
        try:
            with self.caches.pinned(key):
                made, loop_went_on = await self.planning.run(partial(plan, snapshot, tracked.cache), tracked.cache)
        except Exception as error:
            return error
        finally:
            self.planning.put_away(tracked.cache, len(held.pods))
        # A change wakes only those who are noted as readers, so one during this plan may have gone unseen.
        if self.caches.readers.note(key, made.reads) and loop_went_on:
            self.enqueue(key)
        return made

    async def _act(self, key: ServingKey, serving: Object, tracked: Tracked, made: Plan) -> Result:
        outcomes, effects = tracked.outcomes, made.effects
        executor = Executor(self.client, tracked.expectations, outcomes, serving, self.traffic, tracked.brake)
        adoptions = self.ownership.adoptions(key, serving, made)
        if adoptions and (result := await self._adopt(key, serving, adoptions, executor)):
            return result
        if made.dry_run is not None:
            await tracked.dry_runner.run(made.dry_run, effects.now)
            return Result(None, 0)
        outcomes.hooks = {each: outcomes.hooks[each] for each in effects.awaited if each in outcomes.hooks}
        if not await self.ownership.confirm_lost(key, tracked.uid, made.presumed_lost, executor):
            # The plan would rebuild a unit around a pod that still runs, so none of it holds.
            return await self._without_plan(serving, tracked, executor, "RepairRefused")
        if made.findings is not None:
            tracked.notifier.listeners, tracked.notifier.roster = made.listeners, made.roster
            outcomes.roster = made.roster
        self.events.ask(key, outcomes, made.unexplained, made.exited)
        self.hooks.abandon(key, effects.awaited)
        self.hooks.start(key, outcomes, [each for each in effects.calls if each.deadline is None], effects.now)
        # Nothing is done until the record is stored, so the brake may hold that only while no pod needs a write.
        # One that has failed before does not count, or a full quota would release the brake for good.
        may_hold = all(write.key in outcomes.failed_writes for write in made.writes if write.kind == POD)
        if await executor.one_by_one(made.memory, may_hold=may_hold):
            await self._carry_out(key, serving, made, executor)
        elif not (executor.troubles or executor.held):
            # We were behind someone else's write, so the plan's status is out of date too.
            return Result(failed=True)
        elif executor.troubles and any(write.kind == CONFIG_MAP for write in made.memory):
            outcomes.record_refused_at = self.clock()
        if self._note_revision_writes(outcomes, made, executor, tracked.brake):
            # The next plan heals from the revisions that are stored, and reports the refusal.
            return Result(None, 0)
        if report := status_after(made, [*executor.troubles, *tracked.brake.troubles()], executor.failed):
            acted = bool(made.writes) and not (executor.failed or report.warnings)
            await self.status.report(key, serving, tracked, report, effects.now, another_pass_follows=acted)
        wake_at = min(filter(None, (effects.wake_at, tracked.status_due, tracked.brake.wake_at())), default=None)
        return Result(bool(executor.failed or effects.hook_errors), None if wake_at is None else wake_at - self.clock())

    async def _adopt(
        self, key: ServingKey, serving: Object, writes: Sequence[Write], executor: Executor
    ) -> Result | None:
        """`None` if the plan still holds, because none was adopted and it can do without them."""
        tracked = self.tracked[key]
        # The garbage collector would delete whatever we gave to an owner that is gone.
        if not await self.ownership.is_alive(key, tracked.uid):
            return Result(None, _RECHECK_SECONDS)
        await executor.together(writes)
        if any(write.key not in executor.failed for write in writes):
            return Result(None, 0)
        if not any(is_essential(key[1], write) for write in writes):
            return None
        return await self._without_plan(serving, tracked, executor, "AdoptionRefused")

    async def _without_plan(self, serving: Object, tracked: Tracked, executor: Executor, reason: str) -> Result:
        """Says so if the plan waits for a write that was refused or held, and not merely for a cache."""
        if troubles := executor.troubles or (executor.held and tracked.brake.troubles()):
            return await self.status.stall(serving, tracked, Trouble(reason, troubles[0].message))
        return Result(failed=True)

    async def _carry_out(self, key: ServingKey, serving: Object, made: Plan, executor: Executor) -> None:
        tracked, effects = self.tracked[key], made.effects
        tracked.outcomes.announced = made.announced
        # A drain's hooks wait for the record, which holds its clock.
        self.hooks.start(
            key, tracked.outcomes, [each for each in effects.calls if each.deadline is not None], effects.now
        )
        for decision in effects.decisions if log.isEnabledFor(logging.DEBUG) else ():
            log.debug("%s/%s: %s", *key, decision)
        await asyncio.gather(*(tracked.notifier.emit_now(serving, event) for event in effects.evidence))
        for step in filter(None, made.steps):
            await executor.together(step)
        tracked.outcomes.failed_writes = executor.failed
        # A rebuild of which no pod could be deleted is decided again in the next pass.
        for cause, pods in effects.rebuilds:
            if not (pods and all((POD, name) in executor.failed for name in pods)):
                tracked.rebuilds[cause] += 1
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

    def _log_crashes(self, key: ServingKey, tracked: Tracked, made: Plan) -> None:
        crashes = {error.for_log() for error in made.effects.hook_errors if error.crash}
        for message in crashes - tracked.logged:
            log.error("%s/%s: %s", *key, message)
        tracked.logged = crashes


def _trouble_of(key: ServingKey, error: Exception) -> Trouble:
    reason = {KindUnavailableError: "KindUnavailable", NewerRecordError: "RecordUnreadable"}.get(type(error))
    trouble = Trouble(reason, str(error)) if reason else Trouble("InternalError", f"{type(error).__name__}: {error}")
    log.error("%s/%s: %s", *key, trouble, exc_info=None if reason else error)
    return trouble
