"""Whether a picker can answer."""

from kthena import Condition, find_condition
from plugins_builtin.endpoint_picker.deployments import has_available_pod, is_behind, is_rolled_out
from plugins_builtin.endpoint_picker.workload import Workload
from plugins_builtin.routing.conditions import not_ready, ready
from plugins_builtin.routing.objects import Object

PICKER_READY = "SchedulerWorkloadReady"


def stuck_condition(workload: Workload) -> Condition | None:
    """An old pod or another picker may serve meanwhile, but a picker that never comes up must show."""
    for each in filter(None, (workload.live_stand_in, workload.live)):
        if not is_behind(each) and not is_rolled_out(each) and (stuck := _deadline_exceeded(each)):
            return stuck
    return None


def picker_condition(workload: Workload) -> Condition:
    wanted, live, what = workload.wanted, workload.live, f"Deployment {workload.name}"
    # Standbys never turn ready, so the Deployment's own verdict is no good above one replica.
    if any(map(has_available_pod, (workload.live_stand_in, live))):
        return ready(PICKER_READY)
    if live is None or not workload.ctx.cluster.is_applied(wanted) or is_behind(live):
        return not_ready(PICKER_READY, "Progressing", f"{what} is being {'updated' if live else 'created'}")
    available = find_condition(live, "Available") or {}
    if available.get("status") == "True":
        if not workload.replicas:
            return ready(PICKER_READY)
        # With a leader, maxUnavailable is 100%, so Available is True even when no pod is.
        available = {}
    message = f"{what}: {available.get('message') or 'no pod is available'}"
    # This is where a quota or Pod Security says why there is no pod at all.
    if (failure := find_condition(live, "ReplicaFailure") or {}).get("status") == "True":
        message += f" {failure.get('message', '')}"
    return not_ready(PICKER_READY, available.get("reason") or "Progressing", message)


def _deadline_exceeded(deployment: Object) -> Condition | None:
    progressing = find_condition(deployment, "Progressing") or {}
    if (progressing.get("status"), progressing.get("reason")) != ("False", "ProgressDeadlineExceeded"):
        return None
    message = f"Deployment {deployment['metadata']['name']}: {progressing.get('message', 'timed out')}"
    return not_ready(PICKER_READY, progressing["reason"], message)
