"""Pod statuses as a kubelet reports them. Each goes on from the status that the pod has.

`tests/e2e/test_simulated_status.py` compares them with a real kubelet's, except for `waiting_status`.
"""

import time
from collections.abc import Callable

from kthena.k8s.objects import Object, find_condition
from kthena.k8s.pods import is_restarted, is_sidecar, long_running
from kthena.k8s.times import format_time

# A container whose image has one of these in its name misbehaves.
MISSING_IMAGE = "missing"
UNREADY_IMAGE = "unready"
_NEVER_RAN = "ContainerStatusUnknown"


def started_status(pod: Object) -> Object:
    """Where a pod gets to by itself, which its images decide."""
    return _start(pod, lambda image: UNREADY_IMAGE not in image, lambda image: MISSING_IMAGE in image)


def running_status(pod: Object, *, ready: bool = True) -> Object:
    """Every container runs, whatever its image. One that had exited has been restarted."""
    return _start(pod, lambda _: ready, lambda _: False)


def creating_status(pod: Object) -> Object:
    """The kubelet's first report, before any container runs."""
    return _status(pod, _containers(pod | {"status": {}}), has_network=False)


def waiting_status(pod: Object, reason: str) -> Object:
    """The init containers are through, and the others wait for that reason."""
    statuses = _containers(pod | {"status": running_status(pod)})
    for each in pod["spec"]["containers"]:
        statuses[each["name"]] = _waiting(each, reason)
    return _status(pod, statuses)


def exited_status(pod: Object, exit_code: int, reason: str, message: str) -> Object:
    """The first container has just exited. A restart is counted only when it runs again."""
    statuses = _with_first_running(pod)
    _exit(statuses[pod["spec"]["containers"][0]["name"]], exit_code, reason, message)
    return _status(pod, statuses)


def crashed_status(pod: Object, exit_code: int, reason: str, message: str) -> Object:
    """The first container has exited again after a restart, and the kubelet is backing off."""
    first = pod["spec"]["containers"][0]
    if not is_restarted(pod, first, exit_code):
        return exited_status(pod, exit_code, reason, message)
    restarts, statuses = _containers(pod)[first["name"]]["restartCount"], _with_first_running(pod)
    _exit(status := statuses[first["name"]], exit_code, reason, message)
    backing_off = {"waiting": {"reason": "CrashLoopBackOff"}}
    status |= {"state": backing_off, "lastState": status["state"], "restartCount": restarts + 1}
    return _status(pod, statuses)


def has_new_image(pod: Object) -> bool:
    """Whether a container's image was changed in place, and the status has yet to show it."""
    statuses = _containers(pod)
    return any(statuses[each["name"]]["image"] != each["image"] for each in long_running(pod))


def _with_first_running(pod: Object) -> dict[str, Object]:
    statuses = _containers(pod)
    is_running = "running" in statuses[pod["spec"]["containers"][0]["name"]]["state"]
    return statuses if is_running else _containers(pod | {"status": running_status(pod)})


def stopped_status(pod: Object) -> Object:
    """The last report of a pod that is being deleted, whose containers end cleanly on SIGTERM."""
    statuses = _containers(pod)
    initialized = all(_is_through(each, statuses[each["name"]]) for each in pod["spec"].get("initContainers", ()))
    for each in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
        status = statuses[each["name"]]
        if "running" in status["state"]:
            _exit(status, 0, "Completed")
        elif status.get("lastState") and "waiting" in status["state"]:
            status["state"] = status.pop("lastState")
        elif "waiting" in status["state"] and (initialized or each not in pod["spec"]["containers"]):
            _exit(status, 137, _NEVER_RAN)
    return _status(pod, statuses, stopped=True)


def _start(pod: Object, is_ready: Callable[[str], bool], is_missing: Callable[[str], bool]) -> Object:
    statuses, init = _containers(pod), pod["spec"].get("initContainers", ())
    for each in (*init, *pod["spec"]["containers"]):
        status = statuses[each["name"]]
        if status["image"] != each["image"] and each in long_running(pod):
            status["image"] = each["image"]
            if "running" in status["state"]:
                _exit(status, 0, "Completed")
        if is_missing(each["image"]):
            if "terminated" in status["state"]:
                status["lastState"] = status["state"]
            status["state"] = {"waiting": {"reason": "ImagePullBackOff"}}
            if each in init:
                break
        elif each not in init or is_sidecar(each):
            _run(status)
            status["ready"] = each in init or is_ready(each["image"])
        elif not _is_through(each, status):
            _run(status)
            _exit(status, 0, "Completed")
            status["ready"] = True
    return _status(pod, statuses)


def _containers(pod: Object) -> dict[str, Object]:
    """A copy of each container's status, by name."""
    spec, status = pod["spec"], pod.get("status") or {}
    reason = "PodInitializing" if spec.get("initContainers") else "ContainerCreating"
    known = {
        each["name"]: each for key in ("initContainerStatuses", "containerStatuses") for each in status.get(key, ())
    }
    return {
        each["name"]: _waiting(each, reason) | known.get(each["name"], {})
        for each in (*spec.get("initContainers", ()), *spec["containers"])
    }


def _waiting(container: Object, reason: str) -> Object:
    names = {"name": container["name"], "image": container["image"], "imageID": ""}
    return names | {"restartCount": 0, "state": {"waiting": {"reason": reason}}, "ready": False, "started": False}


def _run(status: Object) -> None:
    if "terminated" in status["state"]:
        status |= {"lastState": status["state"], "restartCount": status["restartCount"] + 1}
    elif "waiting" in status["state"] and status.get("lastState"):
        status["restartCount"] += 1
    if "running" not in status["state"]:
        status |= {"state": {"running": {"startedAt": _now()}}, "started": True}


def _exit(status: Object, exit_code: int, reason: str, message: str = "") -> None:
    started = status["state"].get("running", {}).get("startedAt")
    ended = {"exitCode": exit_code, "reason": reason, "startedAt": started, "finishedAt": started and _now()}
    status |= {"state": {"terminated": ended | ({"message": message} if message else {})}}
    status |= {"ready": False, "started": False}


def _exit_code(status: Object) -> int | None:
    code: int | None = status["state"].get("terminated", {}).get("exitCode")
    return code


def _is_through(init: Object, status: Object) -> bool:
    return bool(status["started"]) if is_sidecar(init) else _exit_code(status) == 0


def _status(pod: Object, statuses: dict[str, Object], *, has_network: bool = True, stopped: bool = False) -> Object:
    init, main = pod["spec"].get("initContainers", ()), pod["spec"]["containers"]
    codes = [_exit_code(statuses[each["name"]]) for each in main]
    # A container that has run before and waits for its restart leaves the pod Running.
    waiting = (statuses[each["name"]] for each in main if "waiting" in statuses[each["name"]]["state"])
    pending = any(not each.get("lastState") for each in waiting)
    ended = all(code is not None and not is_restarted(pod, each, code) for each, code in zip(main, codes, strict=True))
    phase = "Pending" if pending else "Running"
    if ended or stopped:
        phase = "Succeeded" if set(codes) == {0} else "Failed"
    # A sidecar that stops later does not undo it.
    initialized = not pending or all(_is_through(each, statuses[each["name"]]) for each in init)
    completed = "PodCompleted" if phase == "Succeeded" else None
    unready = completed or _why_unready(list(statuses.values()), has_failed=phase == "Failed")
    holds = {
        "PodReadyToStartContainers": (has_network and not (ended or stopped), None),
        "Initialized": (True, completed) if initialized else (False, "ContainersNotInitialized"),
        "Ready": (not unready, unready),
        "ContainersReady": (not unready, unready),
        "PodScheduled": (True, None),
    }
    # The conditions that others have set, such as DisruptionTarget, stay.
    others = [each for each in (pod.get("status") or {}).get("conditions", ()) if each["type"] not in holds]
    return {
        "phase": phase,
        "podIP": "127.0.0.1",
        "conditions": [*(_condition(pod, name, *each) for name, each in holds.items()), *others],
        "initContainerStatuses": [statuses[each["name"]] for each in init],
        "containerStatuses": [statuses[name] for name in sorted(each["name"] for each in main)],
    }


def _why_unready(statuses: list[Object], *, has_failed: bool) -> str | None:
    # The kubelet fails a pod that never ran only after it has last written the conditions.
    if has_failed and all(each["state"].get("terminated", {}).get("reason") != _NEVER_RAN for each in statuses):
        return "PodFailed"
    return None if all(each["ready"] for each in statuses) else "ContainersNotReady"


def _condition(pod: Object, name: str, holds: bool, reason: str | None) -> Object:
    before = find_condition(pod, name) or {}
    since = before.get("lastTransitionTime") if before.get("status") == str(holds) else None
    condition = {"type": name, "status": str(holds), "lastTransitionTime": since or _now()}
    return condition | ({"reason": reason} if reason else {})


def _now() -> str:
    return format_time(time.time())
