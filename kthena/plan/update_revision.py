"""Finds the update revision: the one that the spec stands for, which is stored if it is new."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import CONTROLLER_REVISION
from kthena.k8s.objects import Object, canonical, digest
from kthena.plan.actions import Effects, Write
from kthena.plan.cache import CacheSession
from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.instance import HookError
from kthena.render.blueprint import owner_reference
from kthena.render.live_spec import LiveSpec
from kthena.revisions import take_over
from kthena.revisions.history import History
from kthena.revisions.stored import RevisionData, read_revision, revision_object
from kthena.state.pods import PodView, Trouble
from kthena.state.record import Record
from kthena.state.snapshot import Snapshot

_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.25, 60


@dataclass(frozen=True)
class Target:
    history: History
    update: str
    digest: str
    """Of the text of the last spec that stood for `update`."""
    inherited: Object
    """What the status said when we first saw the ModelServing."""
    stands_for_spec: bool = False
    """If not, `update` is the last revision that did. Nothing then scales or rolls, and groups go on healing."""
    collided: bool = False
    error: HookError | None = None
    refusal: Trouble | None = None
    """Why the spec's revision cannot be stored."""


def find_target(snapshot: Snapshot, live: LiveSpec, record: Record, cache: CacheSession) -> tuple[Target, Effects]:
    effects, status = Effects(snapshot.now), snapshot.serving.get("status") or {}
    stored = [
        cache.value(("revision", name), view.resource_version, lambda _: read_revision(view.body, live.serving.name))  # noqa: B023
        for name, view in snapshot.world.children(CONTROLLER_REVISION).items()
    ]
    inherited = record.inherited or {key: status.get(key) for key in take_over.VOUCHING}
    history = History({revision.label: revision for revision in stored})
    last = Target(history, record.update or status.get("updateRevision", ""), record.digest, inherited)
    pods = snapshot.world.holdings().pods.values()
    if live.data is None:
        # An invalid spec may be good enough to heal upstream's pods with, but not to be stored for good.
        return _taken_over(last, live, pods, store=False), effects
    try:
        target = _for_spec(_taken_over(last, live, pods, store=True), live, live.data, record, status, cache.builder)
    except HookError as error:
        effects.hook_errors.append(error)
        return replace(_taken_over(last, live, pods, store=False), error=error), effects
    refused = snapshot.outcomes.refused_revision
    if refused and refused.value[0] in (write.name for write in revision_writes(target, live)):
        delay = min(_MAX_RETRY_SECONDS, _FIRST_RETRY_SECONDS * 2 ** min(refused.failures, 16))
        if effects.waits_until(refused.at + delay):
            if record.digest == live.data.written_digest:
                # The spec is unedited, and someone has deleted its revision. The spec itself will do meanwhile.
                return replace(target, history=History(target.history.revisions), refusal=refused.value[1]), effects
            return replace(_taken_over(last, live, pods, store=False), refusal=refused.value[1]), effects
    return target, effects


def _taken_over(target: Target, live: LiveSpec, pods: Collection[PodView], *, store: bool) -> Target:
    spec, history, role_hashes = live.serving.spec, target.history, partial(_role_hashes, pods)
    if spec.template.roles and any(each.bare_roles is not None for each in history.revisions.values()):
        shaping = (each.name for each in live.instances if each.installed.shapes_pods or not each.installed.plugin)
        chain = RevisionData(spec.scheduler_name, tuple(spec.plugins), {}, frozenset(shaping))
        history = take_over.completed(history, chain, role_hashes, store=store)
    observed = target.inherited.get("observedGeneration") == live.serving.metadata.generation
    if store and live.data and observed and not target.digest:
        running = {pod.revision for pod in pods if pod.revision}
        history = take_over.with_vouched_revisions(history, live.data, target.inherited, running, role_hashes)
    return target if history is target.history else replace(target, history=history)


def _for_spec(
    last: Target, live: LiveSpec, data: RevisionData, record: Record, status: Object, builder: ChainBuilder
) -> Target:
    history, label, collided = last.history, last.update, False
    # While the text is unchanged, so is the answer, whatever an upgraded plugin now makes of it.
    unedited = record.digest == data.written_digest
    if unedited and label not in history.revisions:
        history = history.adding(label, data)
    elif unedited and history.data(label):
        pass
    elif match := history.matching(data, (record.update, status.get("updateRevision")), builder):
        label = match
    else:
        name = live.chain.revision_hash(canonical(data.json)) or digest(data.json)[:10]
        # The record also knows of revisions whose object has been deleted under their pods.
        label = history.free_label(name, {record.update, *record.verdicts})
        history, collided = history.adding(label, data), label != name
    return Target(history.with_newest(label), label, data.written_digest, last.inherited, True, collided)


def revision_writes(target: Target, live: LiveSpec) -> list[Write]:
    serving, writes = live.serving, []
    for revision, patch in target.history.changes:
        name = names.revision_name(serving.name, revision.label)
        if patch is None:
            body = revision_object(revision, serving.name, serving.namespace, owner_reference(serving))
            writes.append(Write("create", CONTROLLER_REVISION, name, body))
        else:
            writes.append(Write("patch", CONTROLLER_REVISION, name, patch, revision.uid))
    return writes


def _role_hashes(pods: Collection[PodView], label: str) -> dict[str, str]:
    samples = {pod.place[1]: pod for pod in pods if pod.revision == label and pod.place}
    hashes = {role: pod.body["metadata"]["labels"].get(Label.ROLE_TEMPLATE_HASH) for role, pod in samples.items()}
    return {role: value for role, value in hashes.items() if value}
