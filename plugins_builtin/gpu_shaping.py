from pydantic import Field

from kthena import Plugin, Pod, container, hookimpl, mount_volume


class GpuShaping(Plugin):
    """Gives the engine container its GPUs, a toleration for their taint and a large `/dev/shm`."""

    count: int = Field(default=1, ge=0)
    """GPUs for each pod."""
    resource: str = "nvidia.com/gpu"
    """The extended resource to ask for."""
    container: str | None = None
    """The engine container. The first one by default."""

    @hookimpl
    def on_pod_create(self, pod: Pod) -> None:
        engine = container(pod, self.container)
        resources = engine.setdefault("resources", {})
        written = resources.get("requests", {}).get(self.resource, self.count)
        resources.setdefault("limits", {}).setdefault(self.resource, str(written))
        tolerations = pod["spec"].setdefault("tolerations", [])
        if all(toleration.get("key") != self.resource for toleration in tolerations):
            tolerations.append({"key": self.resource, "operator": "Exists", "effect": "NoSchedule"})
        mount_volume(pod, engine, {"name": "kthena-shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")
