"""What a pod's spec says about how the kubelet treats its containers."""

from kthena.k8s.objects import Object


def container_statuses(pod: Object) -> list[Object]:
    status = pod.get("status") or {}
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def long_running(pod: Object) -> list[Object]:
    """The containers that the kubelet starts again when their image changes. A finished init container is not one."""
    return [*filter(is_sidecar, pod["spec"].get("initContainers", ())), *pod["spec"]["containers"]]


def is_sidecar(init_container: Object) -> bool:
    """A native sidecar: an init container that goes on running beside the others."""
    return init_container.get("restartPolicy") == "Always"


def is_restarted(pod: Object, container: Object, exit_code: int) -> bool:
    """Whether the kubelet runs that container of the pod's spec again after it exits with this code."""
    policy = container.get("restartPolicy") or pod["spec"].get("restartPolicy", "Always")
    if exit_code == 0 and container in pod["spec"].get("initContainers", ()):
        return is_sidecar(container)
    return policy == "Always" or (policy == "OnFailure" and exit_code != 0)
