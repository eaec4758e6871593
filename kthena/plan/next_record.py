"""The record as a plan leaves it, and the write that stores it."""

from kthena.api import names
from kthena.k8s.kinds import Kind
from kthena.plan.actions import Write
from kthena.plan.assess import RECORD_TEXT
from kthena.plan.context import PlanContext, Recovery
from kthena.plan.own_config_maps import store
from kthena.plan.status.findings import Findings
from kthena.plan.units import Fleet, Group, revisions_in_use
from kthena.state.record import Parked, Record, annotations_digest
from kthena.state.record_format import DATA_KEY, encode


def next_record(findings: Findings, parked: Parked, kinds: frozenset[Kind]) -> Record:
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
        groups={group.ordinal: group.observed.record for group in progress.groups.units},
        chain=ctx.revisions.chain_to_record,
        recovery=_recovery(ctx),
        parked=parked,
        totals=dict(ctx.totals),
        size=_size(ctx, progress.groups),
        unknown=ctx.record.unknown,
    )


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
    text = encode(record)
    ctx.cache.value(RECORD_TEXT, text, lambda _: record)
    return [store(ctx, names.record_name(ctx.serving.name), {DATA_KEY: text})]
