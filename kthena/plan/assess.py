"""The first step: from a snapshot to the groups as they stand, with their health. Nothing is decided here."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP
from kthena.k8s.times import parse_time
from kthena.plan.actions import Effects
from kthena.plan.cache import Cache, CacheSession
from kthena.plan.context import PlanContext
from kthena.plan.health import assess_group
from kthena.plan.parking import old_revision
from kthena.plan.revisions import Revisions
from kthena.plan.role_counts import find_totals, with_shares
from kthena.plan.rollout.by_group import ByGroup
from kthena.plan.rollout.by_role import ByRole
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.stand_ins import with_stand_ins_recognised
from kthena.plan.transitions import withdraw_untouched
from kthena.plan.units import Fleet, Group, U
from kthena.plan.update_revision import find_target
from kthena.plugins.cluster import Cluster
from kthena.render.live_spec import LiveSpec, read_live
from kthena.state.observed_units import observe_group
from kthena.state.pods import Trouble
from kthena.state.record import GroupRecord, Record
from kthena.state.record_format import DATA_KEY, DamagedRecordError, decode
from kthena.state.snapshot import Snapshot

RECORD_TEXT = "record text"
"""The cache key of the record by its text. A plan leaves its own there, which saves decoding it when it is back."""
_METADATA_THAT_MATTERS = ("generation", "labels", "annotations", "ownerReferences")


@dataclass(frozen=True, eq=False)
class Assessment:
    ctx: PlanContext
    strategy: Strategy
    """The one that the spec names."""
    groups: Fleet[Group]
    current_revision: str
    """What the groups that are behind are on, or else the update revision."""
    record_is_damaged: bool
    effects: Effects


def assess(snapshot: Snapshot, cache: Cache) -> Assessment:
    """Raises `NewerRecordError` rather than go on without a record that a later release wrote."""
    session = CacheSession(cache, snapshot.world, snapshot.serving["metadata"]["namespace"])
    live, record = _read_spec(snapshot, session), _read_record(snapshot, session)
    damage, record = (None, record) if isinstance(record, Record) else (record, Record())
    target, effects = find_target(snapshot, live, record, session)
    effects.hook_errors += live.hook_errors
    effects.troubles += filter(None, [target.refusal, damage])
    strategy = ByRole() if live.serving.spec.rolls_by_role else ByGroup()
    holdings = snapshot.world.holdings()
    ctx = PlanContext(
        snapshot=snapshot,
        holdings=holdings,
        live=live,
        record=record,
        target=target,
        revisions=Revisions(target, live, record, session),
        rules=strategy.rules(live.serving.spec),
        restart_times=_restart_times(live, effects),
        totals=find_totals(live, record, holdings, session, effects) if target.stands_for_spec else record.totals,
        cache=session,
    )
    groups = _assess_groups(ctx, strategy)
    return Assessment(ctx, strategy, groups, _current_revision(ctx, groups), damage is not None, effects)


def with_refusal(assessment: Assessment, refusal: Trouble) -> Assessment:
    """Assesses again: while the rollout is refused, groups keep their own roles instead of taking the spec's."""
    ctx = replace(assessment.ctx, refusal=refusal)
    return replace(assessment, ctx=ctx, groups=_assess_groups(ctx, assessment.strategy))


def _read_spec(snapshot: Snapshot, cache: CacheSession) -> LiveSpec:
    raw = snapshot.serving
    written = [raw.get("spec"), *(raw["metadata"].get(key) for key in _METADATA_THAT_MATTERS)]

    def read(cluster: Cluster) -> LiveSpec:
        return read_live(raw, cache.builder, cluster)

    found = cache.value("spec", written, read, keep=lambda result: not result.hook_errors)
    # Other cache keys compare this object by identity, so the old one is reused when the new one is equal.
    return cache.value("live", (written, found.serving.spec.plugins, found.problems, found.warnings), lambda _: found)


def _read_record(snapshot: Snapshot, cache: CacheSession) -> Record | Trouble:
    view = snapshot.world.children(CONFIG_MAP).get(names.record_name(snapshot.serving["metadata"]["name"]))
    if view is None:
        return Record()

    def read(_: Cluster) -> Record:
        body = view.body
        return cache.value(RECORD_TEXT, (body.get("data") or {}).get(DATA_KEY), lambda _: decode(body))

    try:
        return cache.value("record", (view.uid, view.resource_version), read)
    except DamagedRecordError as error:
        return Trouble("RecordDamaged", f"{error}; it is rebuilt from the pods")


def _restart_times(live: LiveSpec, effects: Effects) -> dict[str, float]:
    annotations, times = live.serving.metadata.annotations, dict[str, float]()
    for role in live.serving.spec.template.roles:
        for key in (names.RESTARTED_AT, names.role_restarted_at(role.name)):
            asked = parse_time(annotations.get(key))
            if asked is not None and not effects.waits_until(asked):
                times[role.name] = max(asked, times.get(role.name, 0.0))
    return times


def _assess_groups(ctx: PlanContext, strategy: Strategy) -> Fleet[Group]:
    members, stored = ctx.holdings.groups, ctx.record.groups
    numbers = {label: revision.number for label, revision in ctx.target.history.revisions.items()}

    def inputs() -> Iterator[tuple[int, tuple[int, GroupRecord | None]]]:
        for ordinal in sorted(stored.keys() | {each for each in members.keys() - stored.keys() if members[each].pods}):
            yield ordinal, (own.stamp if (own := members.get(ordinal)) else 0, stored.get(ordinal))

    def work(ordinal: int, own: tuple[int, GroupRecord | None]) -> Group:
        pods = members[ordinal].pods.values() if ordinal in members else ()
        return withdraw_untouched(ctx, assess_group(ctx, observe_group(ordinal, own[1], pods, numbers)))

    units = list(ctx.cache.per_group("assess", ctx.inputs, inputs(), work, timeless=True).values())
    desired = ctx.spec.replicas if ctx.valid else sum(not (each.leaving or each.surge) for each in units)
    budget = strategy.group_budget(ctx.spec, 0 if ctx.stopped else desired)
    if ctx.valid and not ctx.record.update:
        units = with_stand_ins_recognised(ctx, Fleet(units, budget))
    if abandoned := [each for each in units if each.observed.record.abandoned]:
        units = [each for each in units if not each.observed.record.abandoned]
    groups = with_shares(ctx, Fleet(units, budget, abandoned=abandoned))
    return _with_surge_recognised(ctx, groups) if ctx.valid and not ctx.record.update else groups


def _with_surge_recognised(ctx: PlanContext, groups: Fleet[Group]) -> Fleet[Group]:
    """With the record lost in mid-rollout, takes the highest new units for the surge that they were."""
    surge, units = _probable_surge(groups), []
    for group in groups.units:
        replicas = [each for role in group.roles.values() for each in _probable_surge(role)]
        observed = group.observed.with_replicas({each.id: each.record._replace(surge=True) for each in replicas})
        if group in surge:
            observed = observed._replace(record=observed.record._replace(surge=True))
        units.append(assess_group(ctx, observed) if replicas or group in surge else group)
    return replace(groups, units=units)


def _probable_surge(fleet: Fleet[U]) -> list[U]:
    extra = min(fleet.budget.max_surge, len(fleet.units) - fleet.budget.desired)
    if extra <= 0 or all(unit.available and unit.current for unit in fleet.units):
        return []
    return [unit for unit in fleet.units if unit.current][-extra:]


def _current_revision(ctx: PlanContext, groups: Fleet[Group]) -> str:
    behind = Counter(old_revision(ctx, group) for group in groups.staying if not group.current)
    previous: str = ctx.old_status.get("currentRevision", "")
    return previous if previous in behind else behind.most_common(1)[0][0] if behind else ctx.update
