from collections.abc import Iterator
from typing import Any, Self

from pydantic import model_validator

from kthena import MODEL_SERVING, Condition, ConfigModel, Kind, Plugin, Problem, ServingContext, hookimpl
from plugins_builtin.autoscaler.config import Behavior, Count, Keda, Metric, Positive
from plugins_builtin.autoscaler.health import HPA, SCALED_OBJECT, scaling_ready

# KEDA puts its HPA's name in a label, so "keda-hpa-" and ours must fit in 63 characters.
_MAX_KEDA_NAME = 63 - len("keda-hpa-")


class Autoscaler(Plugin):
    """Scales the number of groups with a HorizontalPodAutoscaler or a KEDA ScaledObject."""

    writes = (HPA, SCALED_OBJECT)
    listed_once = "a second autoscaler would fight the first; give one of them all the metrics"
    takes_no_scope = "the autoscaler scales whole groups"

    min_replicas: Count = 1
    """The fewest groups."""
    max_replicas: Positive
    """The most groups."""
    metrics: tuple[Metric, ...] = ()
    """The metrics of a HorizontalPodAutoscaler. Give these or `keda`."""
    keda: Keda | None = None
    """The triggers and options of a ScaledObject."""
    behavior: Behavior | None = None
    """How fast to scale up and down, as in a HorizontalPodAutoscaler."""

    class Settings(ConfigModel):
        cluster_trigger_authentications: tuple[str, ...] = ()
        """The ClusterTriggerAuthentications that triggers may name."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        # An HPA with no metrics scales on CPU, which says little about a GPU server.
        if bool(self.metrics) == (self.keda is not None):
            raise ValueError("give either metrics, for a HorizontalPodAutoscaler, or keda")
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"minReplicas ({self.min_replicas}) is above maxReplicas ({self.max_replicas})")
        if self.keda is None:
            outlives_pods = any(metric.type in ("Object", "External") for metric in self.metrics)
        else:
            outlives_pods = any(trigger.type not in ("cpu", "memory") for trigger in self.keda.triggers)
        idle = self.keda.idle_replica_count if self.keda else None
        if idle is not None and idle >= self.min_replicas:
            raise ValueError("keda.idleReplicaCount must be below minReplicas")
        if 0 in (self.min_replicas, idle) and not outlives_pods:
            raise ValueError("scaling to 0 needs a metric that exists without pods, or nothing could scale it up again")
        return self

    @hookimpl
    def validate_spec(self) -> Iterator[Problem]:
        for index, trigger in enumerate(self.keda.triggers if self.keda else ()):
            reference = trigger.authentication_ref
            # KEDA would send these cluster-wide credentials to whatever address the trigger names.
            if (
                reference
                and reference.kind == "ClusterTriggerAuthentication"
                and reference.name not in self.settings.cluster_trigger_authentications
            ):
                yield Problem(
                    f"config.keda.triggers[{index}].authenticationRef",
                    f"{reference.name!r} is not in the operator's clusterTriggerAuthentications (--plugin-settings)",
                )

    @hookimpl
    def serving_companions(self, ctx: ServingContext) -> Iterator[dict[str, Any]]:
        name, kind = ctx.model_serving.name, self._kind
        yield {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": name}, "spec": self._spec(name)}

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        if not ctx.stopped:
            name = ctx.model_serving.name
            yield scaling_ready(self._kind, name, self._spec(name), ctx.cluster)

    @property
    def _kind(self) -> Kind:
        return HPA if self.keda is None else SCALED_OBJECT

    def _spec(self, name: str) -> dict[str, Any]:
        written = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        target = {"apiVersion": MODEL_SERVING.api_version, "kind": MODEL_SERVING.kind, "name": name}
        behavior = _present(behavior=written.get("behavior"))
        if self.keda is None:
            bounds = {"minReplicas": self.min_replicas, "maxReplicas": self.max_replicas}
            return {"scaleTargetRef": target, **bounds, "metrics": written["metrics"], **behavior}
        options = written["keda"]
        advanced = _present(
            horizontalPodAutoscalerConfig=behavior | _present(name=len(name) > _MAX_KEDA_NAME and f"keda-{name}"),
            scalingModifiers=options.pop("scalingModifiers", None),
        )
        bounds = {"minReplicaCount": self.min_replicas, "maxReplicaCount": self.max_replicas}
        return {"scaleTargetRef": target, **bounds, **options, **_present(advanced=advanced)}


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}
