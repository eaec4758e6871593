"""The writes for one replica's pods."""

from collections.abc import Iterator, Mapping

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object
from kthena.k8s.times import format_time
from kthena.plan.actions import Effects, Write
from kthena.plan.context import PlanContext
from kthena.plan.sync.ready_hooks import hook_annotations
from kthena.plan.sync.steps import Step
from kthena.plan.sync.stuck import report_if_stuck
from kthena.plan.units import Group, Replica
from kthena.plugins.results import Pod
from kthena.render.companions import Key


def existing_pods(
    ctx: PlanContext, group: Group, replica: Replica, dead: frozenset[str], effects: Effects
) -> Iterator[tuple[Step, Write]]:
    """Serving labels, ready hooks and deletions."""
    doomed = bool(group.teardown or replica.teardown)
    can_render = not doomed and ctx.revisions.can_render(replica.revision, replica.role)
    blueprint = ctx.revisions.blueprint(replica.revision) if can_render else None
    serves = ctx.routed and replica.available and not (group.draining or replica.draining)
    entry = replica.pods.get(0)
    for pod in replica.pods.values():
        if pod.terminating:
            report_if_stuck(POD, pod, effects)
            continue
        metadata: Object = {}
        serving = group.revision if serves and pod is entry else None
        if pod.serving != serving:
            metadata["labels"] = {Label.SERVING: serving and "true", Label.SERVING_REVISION: serving}
        has_hooks = blueprint and blueprint.chain.implementing("on_pod_ready")
        if blueprint and has_hooks and (annotations := hook_annotations(ctx, blueprint, pod, effects)):
            metadata["annotations"] = annotations
        if metadata:
            step = Step.LEAVE_TRAFFIC if "labels" in metadata and serving is None else Step.JOIN_TRAFFIC
            yield step, Write("patch", POD, pod.name, {"metadata": metadata}, pod.uid)
        if doomed or pod.name in dead:
            # No pod of a replica is deleted while its entry pod may still be in traffic.
            needs = ((POD, entry.name),) if entry else ()
            yield Step.DELETE_PODS, Write("delete", POD, pod.name, uid=pod.uid, needs=needs)


def missing_pods(
    ctx: PlanContext, group: Group, replica: Replica, rendered: Mapping[str, Pod], needs: tuple[Key, ...]
) -> Iterator[tuple[Step, Write]]:
    blueprint = ctx.revisions.blueprint(replica.revision)
    assert blueprint is not None
    for worker in replica.missing:
        name = names.pod_name(ctx.serving.name, group.ordinal, *replica.id, worker)
        pod = rendered[name]
        annotations = pod["metadata"].setdefault("annotations", {})
        if hooks := blueprint.chain.ready_hooks(replica.role, entry=worker == 0):
            annotations[names.READY_HOOKS_REQUIRED] = ",".join(sorted(key for key, _ in hooks))
        if asked := ctx.restart_times.get(replica.role):
            annotations[names.RESTARTED_AT] = format_time(asked, "microseconds")
        if not annotations:
            del pod["metadata"]["annotations"]
        yield Step.CREATE_PODS, Write("create", POD, name, pod, lane=(replica.revision, replica.role), needs=needs)
