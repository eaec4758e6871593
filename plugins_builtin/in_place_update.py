from pydantic import Field

from kthena import Plugin, hookimpl


class InPlaceUpdate(Plugin):
    """Keeps the pods, and so their nodes and `emptyDir`s, when an edit changes only images."""

    takes_no_target = "an entry pod and its workers are updated together"

    timeout_seconds: float = Field(600, gt=0, strict=True)
    """How long the pods may take to start on the new images, pull included, before they are replaced."""

    @hookimpl
    def update_in_place(self) -> float:
        return self.timeout_seconds
