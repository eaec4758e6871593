"""What the planner knows of a pod: a few facts, read once when the pod changes."""

import sys
from dataclasses import dataclass
from typing import NamedTuple

import lz4.block
import orjson

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.objects import Object, controller_of, find_condition
from kthena.k8s.pods import container_statuses, is_restarted, is_sidecar
from kthena.k8s.times import parse_time
from kthena.state.in_place import ImageUpdate

# The kubelet can report that a container is down a moment after it has started it again.
RESTART_REPORT_SECONDS = 5
# A kubelet kills at the deadline, and needs a moment more to clean up and say so.
DELETION_SLACK_SECONDS = 5
_PULLING = frozenset({"ContainerCreating", "PodInitializing", "ErrImagePull", "ImagePullBackOff"})
_STARTING = frozenset({"ContainerCreating", "PodInitializing"})
_NO_HOOKS: frozenset[str] = frozenset()


class Trouble(NamedTuple):
    """Something that stops progress. It shows in a condition and a Warning event."""

    reason: str
    message: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


@dataclass(slots=True, eq=False)
class PodView:
    name: str
    namespace: str
    uid: str
    resource_version: str
    owner_uid: str | None
    serving_name: str
    place: tuple[int, str, int, int] | None
    """Group, role, replica and worker index."""
    mislabelled: bool
    """A label that follows from its name is missing or wrong."""
    revision: str | None
    created: float
    deadline: float | None
    """When it should be gone. Set once it is terminating."""
    update_deadline: float | None
    """Set until its containers have started on the images that were changed in place. Meanwhile it is not ready."""
    running: bool
    ready: bool
    ready_changed: float
    finished: bool
    evicted: bool
    down: bool
    """A container has exited and is not running again."""
    restarted: bool
    """A container was restarted and, as far as the times show, the pod has not been ready since."""
    restarts: int
    last_start: float
    pulling: bool
    cause: Trouble | None
    hooks_required: frozenset[str]
    hooks_done: frozenset[str]
    serving: str | None
    """The revision in its serving labels."""
    takes_requests: bool
    """It is an entry pod, or a worker that is labelled as answering requests too."""
    sampled: bool
    node: str
    ip: str
    restart_stamp: float
    compressed: bytes
    """Its JSON, which would otherwise be most of the controller's memory."""
    devices: tuple[tuple[str, int], ...] | None = None
    """`held_devices` fills this in, since most pods are never asked."""

    @property
    def group(self) -> int | None:
        return self.place[0] if self.place else None

    @property
    def terminating(self) -> bool:
        return self.deadline is not None

    @property
    def packed(self) -> bytes:
        packed: bytes = lz4.block.decompress(self.compressed)
        return packed

    @property
    def body(self) -> Object:
        body: Object = orjson.loads(self.packed)
        return body


def view_pod(pod: Object) -> PodView:
    metadata, status = pod["metadata"], pod.get("status") or {}
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    owner = controller_of(pod)
    serving_name = sys.intern(owner.get("name") or labels.get(Label.NAME, ""))
    readiness = find_condition(pod, "Ready") or {}
    deadline = parse_time(metadata.get("deletionTimestamp"))
    statuses, update = container_statuses(pod), ImageUpdate.of(pod)
    update_deadline = update.deadline if update and any(map(update.awaits, statuses)) else None
    is_running = status.get("phase") == "Running" and deadline is None
    ready = is_running and readiness.get("status") == "True" and update_deadline is None
    ready_changed = parse_time(readiness.get("lastTransitionTime")) or 0.0
    unwell = [] if ready else _unwell(pod)
    running = [each for each in unwell if "running" in each.get("state", {})]
    disruption = find_condition(pod, "DisruptionTarget") or {}
    has_serving_label = Label.SERVING in labels or Label.SERVING_REVISION in labels
    view = PodView(
        name=metadata["name"],
        namespace=sys.intern(metadata["namespace"]),
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        owner_uid=(uid := owner.get("uid")) and sys.intern(uid),
        serving_name=serving_name,
        place=(place := names.parse_pod_name(serving_name, metadata["name"])),
        mislabelled=place is not None
        and any(labels.get(key) != value for key, value in names.pod_labels(serving_name, *place).items()),
        revision=sys.intern(labels[Label.REVISION]) if Label.REVISION in labels else None,
        created=parse_time(metadata.get("creationTimestamp")) or 0.0,
        deadline=deadline,
        update_deadline=update_deadline,
        running=is_running,
        ready=ready,
        ready_changed=ready_changed,
        finished=status.get("phase") in ("Failed", "Succeeded"),
        evicted=status.get("reason") == "Evicted" or disruption.get("status") == "True",
        down=len(running) < len(unwell),
        restarted=any(not 0 < _started(each) < ready_changed - RESTART_REPORT_SECONDS for each in running),
        restarts=sum(each.get("restartCount", 0) for each in statuses),
        last_start=max((_started(each) for each in statuses if each.get("restartCount")), default=0.0),
        pulling=status.get("phase") == "Pending" and not unwell and _is_pulling(statuses),
        cause=None,
        hooks_required=_hook_keys(annotations.get(names.READY_HOOKS_REQUIRED)),
        hooks_done=_hook_keys(annotations.get(names.READY_HOOKS_DONE)),
        serving=(labels.get(Label.SERVING_REVISION, "") if Label.SERVING in labels else "")
        if has_serving_label
        else None,
        takes_requests=bool(place and place[3] == 0) or labels.get(Label.TAKES_REQUESTS) == "true",
        sampled=names.SAMPLE in labels,
        node=sys.intern(pod.get("spec", {}).get("nodeName", "")),
        ip=status.get("podIP", ""),
        restart_stamp=parse_time(annotations.get(names.RESTARTED_AT)) or 0.0,
        compressed=lz4.block.compress(orjson.dumps(pod)),
    )
    if not ready and deadline is None:
        view.cause = _cause(pod, unwell if view.down or view.restarted else [])
    return view


def _hook_keys(annotation: str | None) -> frozenset[str]:
    return frozenset(annotation.split(",")) if annotation else _NO_HOOKS


def _unwell(pod: Object) -> list[Object]:
    """The containers that have exited or restarted and are not ready again. One that has done its work is well."""
    update, unwell = ImageUpdate.of(pod), []
    for each in container_statuses(pod):
        if update and update.explains(each):
            continue
        exit_code = each.get("state", {}).get("terminated", {}).get("exitCode")
        has_exited = each.get("restartCount") or exit_code is not None or each.get("lastState")
        # A server that its liveness probe has killed often exits with 0 too, but is then started again.
        if has_exited and not each.get("ready") and (exit_code != 0 or is_restarted(pod, _spec_of(pod, each), 0)):
            unwell.append(each)
    return unwell


def _spec_of(pod: Object, container_status: Object) -> Object:
    specs = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    return next((each for each in specs if each["name"] == container_status["name"]), {})


def _started(container: Object) -> float:
    started = parse_time(container.get("state", {}).get("running", {}).get("startedAt"))
    return max(started or 0.0, parse_time(_last_exit(container).get("finishedAt")) or 0.0)


def _last_exit(container: Object) -> Object:
    found: Object = (
        container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated") or {}
    )
    return found


def _waiting(container: Object) -> Object:
    found: Object = container.get("state", {}).get("waiting") or {}
    return found


def _is_pulling(statuses: list[Object]) -> bool:
    return any(_waiting(each).get("reason") in _PULLING for each in statuses)


def _cause(pod: Object, unwell: list[Object]) -> Trouble | None:
    status, name = pod.get("status") or {}, pod["metadata"]["name"]
    init = status.get("initContainerStatuses", ())
    if status.get("reason") and status.get("phase") == "Failed":
        return Trouble(status["reason"], f"pod {name}: {status.get('message', 'failed')}")
    for container in unwell:
        is_init = container in init and not is_sidecar(_spec_of(pod, container))
        reason = "InitContainerFailed" if is_init else "ContainerFailed"
        reason = "OOMKilled" if _last_exit(container).get("reason") == "OOMKilled" else reason
        return Trouble(reason, f"pod {name}: {_exit_text(container)}")
    if status.get("phase") in ("Failed", "Succeeded"):
        return Trouble(f"Pod{status['phase']}", f"pod {name} has finished, in phase {status['phase']}")
    for container in (*init, *status.get("containerStatuses", ())):
        reason = _waiting(container).get("reason", "ContainerCreating")
        # The kubelet alternates between these two, with different messages, for as long as the pull fails.
        if reason in ("ErrImagePull", "ImagePullBackOff"):
            return Trouble("ImagePullBackOff", f"pod {name} cannot pull the image {container.get('image')}")
        if reason not in _STARTING:
            return Trouble(
                reason, f"pod {name}, container {container['name']}: {_waiting(container).get('message', reason)}"
            )
    scheduled = find_condition(pod, "PodScheduled") or {}
    if scheduled.get("status") == "False" and scheduled.get("reason") != "SchedulingGated":
        return Trouble("Unschedulable", f"pod {name}: {scheduled.get('message', 'no node fits')}")
    return None


def _exit_text(container: Object) -> str:
    last = _last_exit(container)
    if not last:
        return f"container {container['name']} restarted"
    reason = f" ({last['reason']})" if last.get("reason") else ""
    return f"container {container['name']} exited with code {last.get('exitCode')}{reason}"


def _exited(pod: Object) -> list[Object]:
    return _unwell(pod) or [each for each in (pod.get("status") or {}).get("containerStatuses", ()) if _last_exit(each)]


def log_tail(view: PodView) -> str:
    """The termination message of the container that has failed."""
    return next(filter(None, (_last_exit(each).get("message", "").strip() for each in _exited(view.body))), "")


def evidence(view: PodView) -> str:
    """What someone would want to know about a failed pod after it is gone."""
    pod = view.body
    status = pod.get("status") or {}
    parts = [
        _exit_text(each) + (f": {message.strip()[-500:]}" if (message := _last_exit(each).get("message")) else "")
        for each in _exited(pod)
    ]
    if view.finished:
        parts.append(" ".join(filter(None, (f"phase {status['phase']}", status.get("reason"), status.get("message")))))
    return f"pod {view.name} on node {pod['spec'].get('nodeName', '(none)')}: {'; '.join(parts)}"
