"""The annotation on a pod whose images were changed in place, and what it says about the pod's status.

Only a container's restart count shows that it runs the new image. `status.observedGeneration` catches up before the
restart, and the status may name the old image afterwards if both have one digest.
"""

from collections.abc import Collection

from pydantic import BaseModel, ValidationError

from kthena.api.names import UPDATED_IN_PLACE
from kthena.k8s.objects import Object
from kthena.k8s.pods import container_statuses


class ImageUpdate(BaseModel):
    deadline: int
    restarts: dict[str, int]
    """For each container that an update has restarted, its restart count on the new image."""
    replaced: dict[str, str | None] = {}
    """The ids of the containers that ran the old images. Counts alone will not do: a node's reboot can reset them."""

    @classmethod
    def of(cls, pod: Object) -> "ImageUpdate | None":
        text = (pod["metadata"].get("annotations") or {}).get(UPDATED_IN_PLACE)
        try:
            return cls.model_validate_json(text) if text else None
        except ValidationError:
            return None

    @classmethod
    def changing(cls, pod: Object, containers: Collection[str], deadline: int) -> "ImageUpdate":
        """For a change to the images of these containers. One that has never run starts with no restart."""
        earlier = cls.of(pod)
        restarts, replaced = (earlier.restarts, earlier.replaced) if earlier else ({}, {})
        for each in container_statuses(pod):
            if each["name"] in containers and (each.get("lastState") or "waiting" not in each.get("state", {})):
                restarts[each["name"]] = each.get("restartCount", 0) + 1
                replaced[each["name"]] = each.get("containerID")
        return cls(deadline=deadline, restarts=restarts, replaced=replaced)

    def awaits(self, status: Object) -> bool:
        """Whether that container has yet to start on its new image."""
        count: int = status.get("restartCount", 0)
        is_old = status.get("containerID") == self.replaced.get(status["name"])
        return is_old and count < self.restarts.get(status["name"], 0)

    def explains(self, status: Object) -> bool:
        """Whether the update is the reason for the last exit of that container."""
        is_first_run = status.get("restartCount") == self.restarts.get(status["name"], -1)
        return self.awaits(status) or (is_first_run and "running" in status.get("state", {}))


def is_switching(pod: Object) -> bool:
    """Whether a container still runs its old image. Another change now would leave unclear which restart is which."""
    update = ImageUpdate.of(pod)
    return any(
        update and update.awaits(each) and "running" in each.get("state", {}) for each in container_statuses(pod)
    )
