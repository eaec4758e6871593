from collections.abc import Iterator
from typing import Any

from pydantic import ConfigDict

from kthena import ConfigModel, Plugin, Pod, Problem, containers, hookimpl

# Upstream ignores unknown keys, and its manifests must keep working.
_LENIENT = ConfigDict(extra="ignore")


class EnvVar(ConfigModel):
    model_config = _LENIENT

    name: str
    value: str = ""
    value_from: dict[str, Any] | None = None


class DemoPodTweaks(Plugin):
    """Upstream's example plugin: sets a runtime class, annotations and environment variables."""

    model_config = _LENIENT

    runtime_class_name: str = ""
    """The pod's runtime class, when not empty."""
    annotations: dict[str, str] = {}
    """Merged over the pod's own."""
    env: tuple[EnvVar, ...] = ()
    """Appended to every container and init container, even where the name is already set."""

    @hookimpl
    def validate_spec(self) -> Iterator[Problem]:
        if not (self.runtime_class_name or self.annotations or self.env):
            yield Problem("", "has no effect, as its config sets no runtimeClassName, annotations or env", warning=True)

    @hookimpl
    def on_pod_create(self, pod: Pod) -> None:
        if self.runtime_class_name:
            pod["spec"]["runtimeClassName"] = self.runtime_class_name
        pod["metadata"].setdefault("annotations", {}).update(self.annotations)
        for container in containers(pod, init=True):
            container.setdefault("env", []).extend(
                variable.model_dump(by_alias=True, exclude_defaults=True) for variable in self.env
            )
