"""The pod specs in a ModelServing, for `validate_spec`. The controller has not checked their fields' types."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from kthena import Context

_T = TypeVar("_T")


class PodSpec(NamedTuple):
    path: str
    role: str
    is_entry: bool
    spec: dict[str, Any]

    def containers(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Init containers too, each with its path."""
        for key in ("initContainers", "containers"):
            for index, container in enumerate(items(self.spec, key, dict)):
                yield f"{self.path}.{key}[{index}]", container


def pod_specs(ctx: Context) -> Iterator[PodSpec]:
    """Those that pods are made from, whatever the plugin's scope."""
    for index, role in enumerate(ctx.model_serving.spec.template.roles):
        path = f"spec.template.roles[{index}]"
        yield PodSpec(f"{path}.entryTemplate.spec", role.name, True, role.entry_template.spec)
        if role.worker_replicas and role.worker_template:
            yield PodSpec(f"{path}.workerTemplate.spec", role.name, False, role.worker_template.spec)


def commands(container: dict[str, Any]) -> Iterator[str]:
    """The words of its command, its probes and its lifecycle hooks."""
    yield from (*items(container, "command", str), *items(container, "args", str))
    lifecycle = container.get("lifecycle")
    probes = (container.get(f"{kind}Probe") for kind in ("startup", "readiness", "liveness"))
    for handler in (*probes, *(lifecycle.values() if isinstance(lifecycle, dict) else ())):
        yield from items(handler.get("exec") if isinstance(handler, dict) else None, "command", str)


def items(holder: object, key: str, kind: type[_T]) -> list[_T]:
    """The items of that type in a list field, or none if there is no such list."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return [item for item in value if isinstance(item, kind)] if isinstance(value, list) else []
