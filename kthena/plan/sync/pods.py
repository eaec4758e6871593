"""The writes for one replica's pods."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object, merge_patch
from kthena.k8s.pods import long_running
from kthena.k8s.times import format_time
from kthena.plan.actions import Effects, Write
from kthena.plan.context import PlanContext
from kthena.plan.drain import drain_hooks
from kthena.plan.sample import Sample
from kthena.plan.sync.new_pods import avoid_nodes, keep_log_tail
from kthena.plan.sync.ready_hooks import hook_annotations
from kthena.plan.sync.steps import Step
from kthena.plan.sync.stuck import report_if_stuck
from kthena.plan.units import Group, Replica
from kthena.plugins.results import Pod
from kthena.render.blueprint import Blueprint
from kthena.render.companions import Key
from kthena.state.in_place import ImageUpdate, is_switching
from kthena.state.pods import PodView


class Shared(NamedTuple):
    """What the labels of one group's pods depend on in the other groups."""

    sample: Sample | None
    has_serving_group: bool


def existing_pods(
    ctx: PlanContext, group: Group, replica: Replica, shared: Shared, dead: frozenset[str], effects: Effects
) -> Iterator[tuple[Step, Write]]:
    """Labels, ready hooks, updates in place and deletions."""
    doomed = bool(group.teardown or replica.teardown)
    can_render = not doomed and ctx.revisions.can_render(replica.revision, replica.role)
    # After an update in place, a pod whose images stayed the same is ready throughout. Its hooks wait for its peers.
    is_updating = any(pod.update_deadline for pod in replica.pods.values())
    blueprint = ctx.revisions.blueprint(replica.revision) if can_render and not is_updating else None
    unit = group.observed.record if group.draining else replica.record
    # No pod of a replica is deleted while one of them may still be in traffic.
    needs = tuple((POD, pod.name) for pod in replica.pods.values() if pod.takes_requests) if doomed or dead else ()
    # An edit that follows another closely waits for the restarts that the first began.
    earlier = (pod for pod in replica.pods.values() if pod.update_deadline and pod.revision != replica.moves_to)
    is_busy = bool(replica.moves_to) and any(is_switching(pod.body) for pod in earlier)
    # With no group that serves, a hollow one is the only chance that a request has.
    is_routed = ctx.routed and not (group.hollow and shared.has_serving_group and replica.role in ctx.front_roles)
    # An update cannot follow a patch of the same plan, as that changes the resourceVersion. So it waits for the labels.
    may_update = replica.moves_to and not (is_busy or replica.in_traffic)
    for worker, pod in replica.pods.items():
        if pod.terminating:
            report_if_stuck(POD, pod, effects)
            continue
        may_serve = not unit.draining or (unit.held_since is not None and pod.serving is not None)
        serving = group.revision if is_routed and replica.available and pod.takes_requests and may_serve else None
        labels = _labels_to_repair(ctx, pod, replica.revision)
        if pod.serving != serving:
            labels |= {Label.SERVING: serving and "true", Label.SERVING_REVISION: serving}
        if shared.sample and not doomed and pod.sampled != (worker == 0 and shared.sample.labels(group, replica)):
            labels[names.SAMPLE] = None if pod.sampled else "true"
        metadata: Object = {"labels": labels} if labels else {}
        if unit.draining:
            nearest = ctx.revisions.nearest(replica.revision, replica.role)
            # If it is taken back after its drain hooks, it needs its ready hooks again.
            if pod.hooks_done and unit.drained_at and nearest and drain_hooks(nearest, pod).values:
                metadata["annotations"] = {names.READY_HOOKS_DONE: None}
        elif blueprint and (pod.hooks_required or blueprint.chain.implementing("on_pod_ready")):
            annotations = hook_annotations(ctx, blueprint, pod, effects)
            metadata |= {"annotations": annotations} if annotations else {}
        if may_update and (body := _update_in_place(ctx, replica, pod, metadata)):
            yield Step.UPDATE_PODS, Write("update", POD, pod.name, body, pod.uid)
        elif metadata:
            # A pod that changes its revision leaves the old one's backend, so the routes go first then too.
            leaves = Label.SERVING in labels and (serving is None or pod.serving)
            step = Step.LEAVE_TRAFFIC if leaves else Step.JOIN_TRAFFIC
            yield step, Write("patch", POD, pod.name, {"metadata": metadata}, pod.uid)
        if not replica.moves_to and (doomed or pod.name in dead):
            yield Step.DELETE_PODS, Write("delete", POD, pod.name, uid=pod.uid, needs=needs)


def _update_in_place(ctx: PlanContext, replica: Replica, pod: PodView, repairs: Object) -> Object | None:
    """The whole pod with its resourceVersion, since the restart counts that it notes hold only for that version."""
    assert replica.record.in_place and pod.place
    target, deadline = replica.record.in_place
    images, blueprint = ctx.revisions.image_changes(pod.revision, target, pod.place), ctx.revisions.blueprint(target)
    if pod.revision == target or images is None or blueprint is None:
        return None
    body = pod.body
    changed = [each for each in long_running(body) if images.get(each["name"], each["image"]) != each["image"]]
    annotations = {
        names.READY_HOOKS_REQUIRED: _ready_hooks(blueprint, replica.role, pod.place[3]) or None,
        names.READY_HOOKS_DONE: None,
        names.UPDATED_IN_PLACE: ImageUpdate.changing(body, [x["name"] for x in changed], deadline).model_dump_json(),
    }
    for container in changed:
        container["image"] = images[container["name"]]
    metadata = {"labels": blueprint.revision_labels(replica.role), "annotations": annotations}
    return body | {"metadata": merge_patch(merge_patch(body["metadata"], repairs), metadata)}


def _ready_hooks(blueprint: Blueprint, role: str, worker: int) -> str:
    return ",".join(sorted(key for key, _ in blueprint.chain.ready_hooks(role, entry=worker == 0)))


def _labels_to_repair(ctx: PlanContext, pod: PodView, revision: str) -> dict[str, str | None]:
    labels = names.pod_labels(pod.serving_name, *pod.place) if pod.mislabelled and pod.place else {}
    stored = ctx.target.history.revisions
    # A label that names another stored revision is left alone, since the pod may really be on that one.
    return labels | ({Label.REVISION: revision} if revision in stored and pod.revision not in stored else {})


def missing_pods(
    ctx: PlanContext,
    group: Group,
    replica: Replica,
    workers: Iterable[int],
    rendered: Mapping[str, Pod],
    needs: tuple[Key, ...],
    effects: Effects,
) -> Iterator[tuple[Step, Write]]:
    blueprint = ctx.revisions.blueprint(replica.revision)
    assert blueprint is not None
    for worker in workers:
        name = names.pod_name(ctx.serving.name, group.ordinal, *replica.id, worker)
        pod = rendered[name]
        if ctx.snapshot.keeps_log_tails:
            keep_log_tail(ctx, pod, replica.role, entry=worker == 0)
        if ctx.chain.implementing("avoid_nodes"):
            about = blueprint.pod_context(ctx.cache.cluster(), group.ordinal, *replica.id, worker)
            avoid_nodes(ctx, pod, about, effects)
        annotations = pod["metadata"].setdefault("annotations", {})
        if hooks := _ready_hooks(blueprint, replica.role, worker):
            annotations[names.READY_HOOKS_REQUIRED] = hooks
        if asked := ctx.restart_times.get(replica.role):
            annotations[names.RESTARTED_AT] = format_time(asked, "microseconds")
        if not annotations:
            del pod["metadata"]["annotations"]
        yield Step.CREATE_PODS, Write("create", POD, name, pod, lane=(replica.revision, replica.role), needs=needs)
