"""`plan(snapshot, cache)`: the one function that decides.

The controller, the offline commands and the simulation tests all call it. Each plan starts from the objects in the
cluster, so it does not matter which event led to it, or what happened to the last one.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from kthena.api import names
from kthena.k8s.kinds import CONTROLLER_REVISION, POD
from kthena.plan.actions import DryRun, Effects, Write
from kthena.plan.assess import assess, with_refusal
from kthena.plan.cache import Cache
from kthena.plan.context import PlanContext
from kthena.plan.decide import decide
from kthena.plan.listeners import Listeners
from kthena.plan.next_record import next_record, record_writes
from kthena.plan.rollout.preflight import preflight
from kthena.plan.status.causes import unexplained
from kthena.plan.status.deadline import check_deadline
from kthena.plan.status.events import replica_events
from kthena.plan.status.failures import exits_in
from kthena.plan.status.findings import Findings, plugin_conditions, progress
from kthena.plan.status.report import Report, report
from kthena.plan.sync.writes import sync
from kthena.plan.units import Fleet, Group, revisions_in_use
from kthena.plan.update_revision import revision_writes
from kthena.plugins.cluster import Read
from kthena.render.companions import Key
from kthena.state.pods import Trouble
from kthena.state.roster import Listed
from kthena.state.snapshot import ReplicaStates, Snapshot


@dataclass(frozen=True)
class Plan:
    effects: Effects
    dry_run: DryRun | None = None
    """When set, nothing else holds: try these pods, note the outcome, and plan again."""
    memory: Sequence[Write] = ()
    """Revisions and the record, one by one. If one fails, nothing after it may happen."""
    steps: Sequence[Sequence[Write]] = ()
    """One after another. The writes of one step may run at the same time."""
    unexplained: Sequence[str] = ()
    exited: Sequence[str] = ()
    """Both are the uids of pods whose events may say more than their status does."""
    announced: Mapping[int, ReplicaStates] = field(default_factory=dict)
    """For the next snapshot, once the events have been sent."""
    reads: frozenset[Read] = field(default=frozenset(), compare=False)
    """A change to any of these calls for a new plan."""
    findings: Findings | None = field(default=None, compare=False)
    listeners: Listeners | None = field(default=None, compare=False)
    roster: Mapping[str, Listed] = field(default_factory=dict)
    """By uid, the pods that `on_pod_removed` has yet to hear of."""
    presumed_lost: Sequence[Key] = ()
    """Pods and revisions that should exist and that the cache lacks. Ask the server before acting."""

    @property
    def writes(self) -> list[Write]:
        return [*self.memory, *(write for step in self.steps for write in step)]


def plan(snapshot: Snapshot, cache: Cache) -> Plan:
    """Raises `NewerRecordError` rather than act on a record that it cannot read."""
    effects = Effects(snapshot.now)
    if snapshot.serving["metadata"].get("deletionTimestamp"):
        return Plan(effects)

    # 1. Assess: the units as they stand, and their health.
    assessment = assess(snapshot, cache)
    effects.add(assessment.effects)

    # 2. Before a rollout deletes anything, the API server must accept its pods.
    obstacle = preflight(assessment.ctx, assessment.strategy, assessment.groups, effects)
    if isinstance(obstacle, DryRun):
        return Plan(effects, obstacle, reads=frozenset(assessment.ctx.cache.reads))
    if obstacle is not None:
        assessment = with_refusal(assessment, obstacle)
    ctx, current = assessment.ctx, assessment.current_revision

    # 3. Decide what becomes of each unit.
    decided = decide(assessment)
    groups, course, steering = decided.groups, decided.course, decided.course.steering

    # 4. Sync: the writes and hook calls that bring this about.
    parked = (revision for runs in decided.parked.values() for revision, _ in runs)
    keep = {current, *parked, *(steering.keep if steering else ())}
    if decided.effects.failed_on:
        ctx = replace(ctx, newly_failed_on=tuple(decided.effects.failed_on))
    synced = sync(ctx, groups, decided.effects.dead_pods, keep)
    effects.add(decided.effects, synced.effects)

    # 5. Gather what the status and the events will say.
    state = progress(ctx, course.strategy, groups, is_waiting=bool(steering and steering.waiting))
    conditions = plugin_conditions(ctx, groups, course, effects)
    deadline = check_deadline(ctx, course, groups, conditions, effects, has_work=state.has_work)
    findings = Findings(ctx, course, assessment.groups, state, current, conditions, effects.holds, deadline)
    effects.events += replica_events(ctx, groups)

    # 6. Remember it all, before any of it is done.
    record = next_record(findings, decided.parked, synced.kinds, effects)
    memory = [*revision_writes(ctx.target, ctx.live), *record_writes(ctx, record, force=assessment.record_is_damaged)]

    announced = {group.ordinal: group.replica_states for group in groups.with_abandoned}
    ctx.cache.close(announced.keys(), synced.recheck_from)
    return Plan(
        effects,
        memory=memory,
        steps=synced.steps,
        unexplained=unexplained(groups),
        exited=exits_in(record.failures, ctx.now),
        announced=announced,
        reads=frozenset(ctx.cache.reads),
        findings=findings,
        listeners=Listeners.of(ctx),
        roster=synced.roster,
        presumed_lost=[*((POD, name) for name in effects.presumed_lost), *_missing_revisions(ctx, groups, keep)],
    )


def _missing_revisions(ctx: PlanContext, groups: Fleet[Group], keep: set[str]) -> list[Key]:
    labels = (revisions_in_use(groups) | keep).difference(ctx.target.history.revisions, [""])
    return [(CONTROLLER_REVISION, names.revision_name(ctx.serving.name, label)) for label in sorted(labels)]


def status_after(made: Plan, failures: Sequence[Trouble] = (), failed: Collection[Key] = ()) -> Report | None:
    """`failed` has the writes that were not made. `None` for a plan that has no status, such as a dry run."""
    if made.findings is None:
        return None
    untouched = _groups_left_standing(made, made.findings, failed) if failed else set()
    is_recorded = not any(write.key in failed for write in made.memory)
    return report(made.findings, made.effects.troubles, failures, untouched if is_recorded else None)


def _groups_left_standing(made: Plan, findings: Findings, failed: Collection[Key]) -> set[int]:
    """Those whose pods were to be stopped, and have all been left as they were."""
    stopped = {write.name for write in made.writes if write.stops_pod}
    doomed = ((group, [pod for pod in group.pods if pod.name in stopped]) for group in findings.assessed.units)
    return {group.ordinal for group, pods in doomed if pods and all((POD, pod.name) in failed for pod in pods)}
