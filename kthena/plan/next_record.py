"""The record as a plan leaves it, and the write that stores it."""

from dataclasses import replace

from kthena.api import names
from kthena.k8s.kinds import Kind
from kthena.plan.actions import Effects, Write
from kthena.plan.assess import RECORD_TEXT
from kthena.plan.context import PlanContext, Recovery
from kthena.plan.own_config_maps import store
from kthena.plan.status.failures import past_failures
from kthena.plan.status.findings import Findings
from kthena.plan.units import Fleet, Group, revisions_in_use
from kthena.state.record import Parked, PastFailure, Record, annotations_digest
from kthena.state.record_format import DATA_KEY, encode

_MAX_FAILED_ON = 64
_QUIET_SECONDS = 60
# Of the 1 MiB that a ConfigMap holds.
_MAX_BYTES_WITH_HISTORY = 1000 * 1000


def next_record(findings: Findings, parked: Parked, kinds: frozenset[Kind], effects: Effects) -> Record:
    ctx, progress = findings.ctx, findings.decided
    target = ctx.target
    stored_roles = {role for each in target.history.revisions.values() if each.data for role in each.data.roles}
    return Record(
        update=target.update,
        digest=target.digest,
        verdicts=ctx.revisions.verdicts(revisions_in_use(progress.groups)),
        counts={role: count for role, count in ctx.revisions.counts.items() if role in stored_roles},
        reached=progress.reached,
        rolling=progress.rolling,
        routed=ctx.routed,
        kinds=kinds,
        steering=findings.course.steering,
        request=findings.course.request,
        annotations=annotations_digest(ctx.serving.metadata.annotations),
        invalid=not ctx.valid,
        inherited={} if target.digest else target.inherited,
        parents={each.type: each.parent for each in findings.plugin_conditions if each.parent},
        groups={group.ordinal: group.observed.record for group in progress.groups.with_abandoned},
        chain=ctx.revisions.chain_to_record,
        recovery=_recovery(ctx),
        parked=parked,
        totals=dict(ctx.totals),
        size=_size(ctx, progress.groups),
        failures=_failures(ctx, effects),
        failed_on=(*ctx.record.failed_on, *effects.failed_on)[-_MAX_FAILED_ON:],
        last_progress=findings.deadline.last_progress,
        unknown=ctx.record.unknown,
    )


def _failures(ctx: PlanContext, effects: Effects) -> tuple[PastFailure, ...]:
    """No repair is made until the record is stored, and an admission policy may object to what a log says."""
    outcomes = ctx.snapshot.outcomes
    if ctx.now < outcomes.record_refused_at + _QUIET_SECONDS:
        return ctx.record.failures
    return past_failures(ctx.record.failures, effects.failures, outcomes.pod_events)


def _size(ctx: PlanContext, groups: Fleet[Group]) -> int | None:
    size = ctx.record.last_size
    if ctx.valid:
        size = max(ctx.spec.replicas, size if len(groups.regular) > ctx.spec.replicas else 0)
    return None if size == sum(not group.observed.record.surge for group in groups.units) else size


def _recovery(ctx: PlanContext) -> tuple[str, int] | None:
    if not ctx.valid:
        return ctx.record.recovery
    return None if ctx.recovery == Recovery() else (ctx.recovery.policy, ctx.recovery.grace_seconds)


def record_writes(ctx: PlanContext, record: Record, *, force: bool) -> list[Write]:
    # A spec that was never valid has nothing to remember, and perhaps a name that no child can carry.
    if not force and (record == ctx.record or not (record.update or record.groups)):
        return []
    if len((text := encode(record)).encode()) > _MAX_BYTES_WITH_HISTORY:
        # It must be stored, and no decision needs these.
        record = replace(record, failures=(), failed_on=())
        if not force and record == ctx.record:
            return []
        text = encode(record)
    ctx.cache.value(RECORD_TEXT, text, lambda _: record)
    return [store(ctx, names.record_name(ctx.serving.name), {DATA_KEY: text})]
