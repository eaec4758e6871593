"""`plan(observed, memo, now)`: the one function that decides.

The controller, the offline commands and the simulation tests all call it. Each plan starts from the objects in the
cluster, so it does not matter which event led to it, or what happened to the last one.
"""

from dataclasses import replace

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION
from kthena.k8s.objects import Object
from kthena.plan import resting, rollout, scaling, teardown
from kthena.plan.actions import Plan, Write
from kthena.plan.catalog import Catalog
from kthena.plan.companions import find_children
from kthena.plan.judging import judge, judge_group
from kthena.plan.memo import Memo, Recall
from kthena.plan.recovery import recover
from kthena.plan.situation import Situation
from kthena.plan.status import Report, groups_by_state, replica_events
from kthena.plan.steering import steer
from kthena.plan.writes import plan_writes
from kthena.plugins.cluster import Cluster
from kthena.render.blueprint import owner_reference
from kthena.render.live import LiveSpec, read_live
from kthena.state import record as records
from kthena.state.record import Record, Teardown
from kthena.state.snapshot import ObjectView, Observed

_METADATA_THAT_MATTERS = ("generation", "labels", "annotations", "ownerReferences")


def plan(observed: Observed, memo: Memo, now: float) -> Plan:
    """Raises `NewerRecordError` rather than act on a record that it cannot read."""
    if observed.serving["metadata"].get("deletionTimestamp"):
        return Plan()
    situation = survey(observed, memo, now)
    rollout.preflight(situation)
    report = None
    if situation.plan.dry_run is None:
        _decide(situation)
        report = _act(situation, observed)
    situation.recall.finish(keep_unused=report is None)
    # A copy, since the report holds the situation: a cycle would keep every old plan until a full collection.
    return replace(situation.plan, report=report, reads=set(situation.recall.reads))


def survey(observed: Observed, memo: Memo, now: float) -> Situation:
    """The units as they stand, judged, before anything is decided."""
    raw, world = observed.serving, observed.world
    recall = Recall(memo, world, raw["metadata"]["namespace"])
    written = [raw.get("spec"), *(raw["metadata"].get(key) for key in _METADATA_THAT_MATTERS)]

    def read(cluster: Cluster) -> LiveSpec:
        found = read_live(raw, memo.builder, cluster)
        meaning = written, found.serving.spec.plugins, found.problems
        if memo.live is None or memo.live[0] != meaning:
            memo.live = meaning, found
        return memo.live[1]

    live = recall.cached("live", written, read, keep=lambda result: not result.hook_errors)
    stored = _record_object(observed)
    old = stored and recall.cached("record", stored.resource_version, lambda _: _decoded(stored.body, memo))
    old = old or Record()
    status, holdings = raw.get("status") or {}, world.holdings()
    revisions = world.children(CONTROLLER_REVISION)
    catalog = Catalog(live, status, revisions, holdings.pods.values(), old, memo.builder, recall)
    situation = Situation(now, live, status, world, memo, recall, catalog, old, replace(old), holdings)
    terms = (catalog.terms, old.routed, situation.restart_times)
    numbers = {label: revision.number for label, revision in catalog.revisions.items()}
    situation.groups = list(resting.groups(terms, old, holdings, numbers, memo, recall))
    situation.plan.hook_errors += [*live.hook_errors, *catalog.hook_errors]
    judge(situation)
    if teardown.reconsider(situation):
        judge(situation)
    if situation.valid and not old.update:
        rollout.recognise_surge(situation)
    return situation


def _decide(situation: Situation) -> None:
    situation.found = {group: (resting.stance(group), group.record()) for group in situation.active}
    if situation.refusal:
        # What a group wants depends on whether the rollout may go on.
        for group in situation.groups:
            judge_group(situation, group)
    find_children(situation)
    rollout.promote(situation)
    teardown.finish(situation)
    if situation.stopped:
        # A rollback must outlast a stop, or every group would come back on the revision that failed.
        lasting = ("plugin", "state", "keep")
        situation.record.steering = {key: value for key, value in situation.record.steering.items() if key in lasting}
        for group in situation.groups:
            group.tear_down(Teardown.REMOVE)
    elif situation.valid:
        _scale_and_roll(situation)
    # Last, so that a failing unit which is due for an update is not first rebuilt as it was.
    resting.rouse(situation.groups)
    for group in situation.active:
        if group.teardown is None:
            recover(situation, group)


def _scale_and_roll(situation: Situation) -> None:
    situation.record.routed = any(plugin.routes_traffic for plugin in situation.live.chain.plugins.values())
    steered = steer(situation)
    if not steered:
        scaling.scale_groups(situation)
    for group in situation.active:
        if group.teardown is None:
            scaling.scale_roles(situation, group)
            if situation.may_roll:
                rollout.roll_roles(situation, group)
    if situation.may_roll and not steered:
        rollout.roll_groups(situation)


def _act(situation: Situation, observed: Observed) -> Report:
    result, catalog, record = situation.plan, situation.catalog, situation.record
    result.steps = plan_writes(situation)
    summaries = {group.ordinal: group.summary() for group in situation.groups}
    report = Report(situation, summaries.values())
    result.events += replica_events(situation)
    result.groups = groups_by_state(situation)
    memo = situation.memo
    memo.outcomes = {key: outcome for key, outcome in memo.outcomes.items() if key in situation.wanted_outcomes}

    in_use = set[str]().union(*{summary.revisions for summary in summaries.values()})
    record.update, record.digest, record.invalid = catalog.update, catalog.digest, not situation.valid
    record.inherited = {} if record.digest else catalog.inherited
    record.annotations = records.annotations_digest(situation.serving.metadata.annotations)
    record.verdicts = catalog.verdicts(in_use)
    stored_roles = {role for revision in catalog.revisions.values() if revision.data for role in revision.data.roles}
    record.counts = {role: count for role, count in catalog.counts.items() if role in stored_roles}
    record.groups = {ordinal: summary.record for ordinal, summary in summaries.items()}
    result.memory = list(catalog.writes)
    # A spec that was never valid has nothing to remember, and perhaps a name that no child can carry.
    if record != situation.old_record and (record.update or record.groups):
        result.memory.append(_record_write(situation, _record_object(observed)))

    status = situation.old_status
    in_use |= {
        catalog.update,
        situation.current_revision,
        status.get("currentRevision", ""),
        status.get("updateRevision", ""),
    }
    result.steps.append(catalog.prune(in_use.union(record.steering.get("keep", ()))))

    # These do not say which group they are about.
    if not (result.hook_errors or catalog.troubles or situation.refusal):
        for group, kinds in situation.idle.items():
            # One that this plan has changed is not yet known to stay as it is.
            if situation.found.get(group) == (resting.stance(group), summaries[group.ordinal].record):
                resting.put_to_rest(group, summaries[group.ordinal], kinds, situation.holdings, memo)
    return report


def _decoded(config_map: Object, memo: Memo) -> Record | None:
    if memo.record and memo.record[0] == (config_map.get("data") or {}).get(records.DATA_KEY):
        return memo.record[1]
    return records.decode(config_map)


def _record_object(observed: Observed) -> ObjectView | None:
    return observed.world.children(CONFIG_MAP).get(names.record_name(observed.serving["metadata"]["name"]))


def _record_write(situation: Situation, stored: ObjectView | None) -> Write:
    serving, data = situation.serving, {records.DATA_KEY: records.encode(situation.record)}
    name = names.record_name(serving.name)
    situation.memo.record = data[records.DATA_KEY], situation.record
    if stored is not None:
        # The body has the resourceVersion that we read, so a controller that has missed a write cannot act.
        return Write("update", CONFIG_MAP, name, stored.body | {"data": data}, stored.uid)
    metadata: Object = {"name": name, "namespace": serving.namespace, "labels": {Label.NAME: serving.name}}
    metadata["ownerReferences"] = [owner_reference(serving)]
    return Write(
        "create", CONFIG_MAP, name, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
    )
