"""The causes that only a pod's events give. They are for people: no decision rests on them."""

from collections.abc import Iterable, Sequence

from kthena.k8s.objects import Object, find_condition
from kthena.k8s.pods import container_statuses
from kthena.state.pods import PodView, Trouble

# How long a pod may be unready before its events count. Most that start well have a node and their volumes by then.
PATIENCE_SECONDS = 10.0
_MAX_MESSAGE = 400
_MAX_EVENTS = 16
_NODE_NOT_READY = "NodeNotReady"


def events_of(uid: str) -> dict[str, str]:
    """The parameters that list one pod's events."""
    return {"fieldSelector": f"involvedObject.uid={uid}"}


def worth_asking(pods: Iterable[PodView], limit: int) -> list[PodView]:
    """The unready pods whose status gives no cause. Unlike ones come first, since like pods mostly share theirs."""
    silent = [pod for pod in pods if not (pod.ready or pod.terminating or pod.cause)]
    # A pod that runs is often unready only because it waits for a peer that does not.
    silent.sort(key=lambda pod: (pod.running, pod.created, pod.name))
    first = {_shape(pod): pod for pod in reversed(silent)}
    return sorted(silent, key=lambda pod: first[_shape(pod)] is not pod)[:limit]


def _shape(pod: PodView) -> object:
    return pod.running, pod.revision, pod.place and (pod.place[1], pod.place[3] == 0)


def cause_in(events: Sequence[Object], pod: Object) -> Trouble | None:
    """Why this pod is not ready. Events outlive what they describe, so each must fit the pod's status."""
    name, node = pod["metadata"]["name"], pod["spec"].get("nodeName")
    if not node:
        return _unplaced(pod, events)
    unready = {each["name"] for each in container_statuses(pod) if not each.get("ready")}
    is_running = (pod.get("status") or {}).get("phase") == "Running"
    for event in _newest_first(events):
        reason = event.get("reason")
        if reason == _NODE_NOT_READY:
            return Trouble(_NODE_NOT_READY, f"pod {name}: its node {node} is not ready")
        if reason == "Unhealthy":
            if (container := _container(event)) in unready:
                return Trouble("ProbeFailing", f"pod {name}, container {container}: {_text(event)}")
        elif event.get("type") != "Warning":
            # The kubelet has got further since the earlier warnings.
            if reason != "Scheduled":
                return None
        elif not is_running and reason != "FailedScheduling":
            return Trouble(str(reason), f"pod {name}: {_text(event)}")
    return None


def probe_kill_in(events: Sequence[Object], pod_name: str) -> Trouble | None:
    """Whether the kubelet killed a container over a probe. Its status shows only an exit, often with code 0."""
    newest = _newest_first(events)
    for probe in ("liveness", "startup"):
        for kill in newest:
            if kill.get("reason") == "Killing" and f"failed {probe} probe" in kill.get("message", ""):
                failures = (_text(each) for each in newest if each.get("reason") == "Unhealthy")
                detail = next((f" ({each})" for each in failures if each.lower().startswith(probe)), "")
                message = f"pod {pod_name}: container {_container(kill)} was killed by its {probe} probe{detail}"
                return Trouble(f"{probe.title()}ProbeFailed", message)
    return None


def _unplaced(pod: Object, events: Sequence[Object]) -> Trouble:
    name, spec = pod["metadata"]["name"], pod["spec"]
    if gates := ", ".join(each["name"] for each in spec.get("schedulingGates") or ()):
        return Trouble("SchedulingGated", f"pod {name} waits for the scheduling gates {gates}")
    warnings = (_text(each) for each in _newest_first(events) if each.get("type") == "Warning")
    said = next(warnings, None) or (find_condition(pod, "PodScheduled") or {}).get("message")
    silence = f"the scheduler {spec.get('schedulerName')!r} has not placed it, nor said why; is it running?"
    return Trouble("NotScheduled", f"pod {name}: {said or silence}")


def _newest_first(events: Sequence[Object]) -> list[Object]:
    """By their last write. Their own times come from the clocks of several machines."""
    return sorted(events, key=lambda event: -int(event["metadata"]["resourceVersion"]))


def _container(event: Object) -> str:
    """From a field path such as `spec.containers{main}`."""
    path: str = event["involvedObject"].get("fieldPath", "")
    return path.partition("{")[2].removesuffix("}")


def _text(event: Object) -> str:
    return " ".join(event.get("message", "").split())[:_MAX_MESSAGE].removesuffix(":")


def essentials(events: Sequence[Object]) -> list[Object]:
    """As much of them as is read here, of a bounded size, and the same while they only repeat."""
    return [
        {key: event.get(key, "")[:_MAX_MESSAGE] for key in ("type", "reason", "message")}
        | {"involvedObject": {"fieldPath": event["involvedObject"].get("fieldPath", "")[:_MAX_MESSAGE]}}
        | {"metadata": {"resourceVersion": -position}}
        for position, event in enumerate(_newest_first(events)[:_MAX_EVENTS])
    ]
