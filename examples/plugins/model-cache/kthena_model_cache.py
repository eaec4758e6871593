from typing import Annotated, Self

from pydantic import Field, model_validator

from kthena import Plugin, Pod, container, hookimpl, mount_volume, set_env

AbsolutePath = Annotated[str, Field(pattern="^/")]


class ModelCache(Plugin):
    """Keeps Hugging Face downloads on the node or on a shared volume, so that a new pod finds its weights there."""

    host_path: AbsolutePath | None = None
    """A folder on the node. Give this or `claimName`."""
    claim_name: Annotated[str, Field(min_length=1)] | None = None
    """A PersistentVolumeClaim that all the pods can mount."""
    mount_path: AbsolutePath = "/var/cache/models"
    """Where the containers see it."""
    read_only: bool = False
    """For a cache that something else fills. The engine then downloads nothing."""
    container: str | None = None
    """The engine container. The first one by default."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.host_path is None) == (self.claim_name is None):
            raise ValueError("give either hostPath or claimName")
        return self

    @hookimpl
    def on_pod_create(self, pod: Pod) -> None:
        # An init container may fetch the weights. One with a restartPolicy is a sidecar, and has no use for them.
        fetchers = [each for each in pod["spec"].get("initContainers", ()) if "restartPolicy" not in each]
        for each in (*fetchers, container(pod, self.container)):
            mount_volume(pod, each, self._volume(), self.mount_path, read_only=self.read_only)
            # Not HF_HOME, which also holds the login token and would share it with everyone who uses the cache.
            set_env(each, "HF_HUB_CACHE", self.mount_path)
            if self.read_only:
                set_env(each, "HF_HUB_OFFLINE", "1")

    def _volume(self) -> dict[str, object]:
        if self.claim_name:
            return {"name": "model-cache", "persistentVolumeClaim": {"claimName": self.claim_name}}
        # An empty read-only cache is of no use, so a missing folder should stop the pod with a clear event.
        kind = "Directory" if self.read_only else "DirectoryOrCreate"
        return {"name": "model-cache", "hostPath": {"path": self.host_path, "type": kind}}
