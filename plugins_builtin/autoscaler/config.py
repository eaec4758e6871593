"""The parts of an HPA and a ScaledObject that the author writes, typed so that a mistake shows offline."""

from fractions import Fraction
from math import ceil, floor
from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, model_validator

from kthena import ConfigModel, Quantity

Count = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Positive = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Text = Annotated[str, Field(min_length=1)]
TargetType = Literal["Utilization", "Value", "AverageValue"]


def _require_only(model: ConfigModel, kind: str, fields: dict[str, str]) -> None:
    """Of the fields that a `type` chooses between, its own must be set and no other."""
    written = model.model_dump(by_alias=True, exclude_none=True)
    if [field for field in fields.values() if field in written] != [fields[kind]]:
        others = ", ".join(field for field in fields.values() if field != fields[kind])
        raise ValueError(f"type {kind} needs {fields[kind]}, and none of {others}")


class Target(ConfigModel):
    type: TargetType
    value: Quantity | None = None
    average_value: Quantity | None = None
    average_utilization: Positive | None = None

    @model_validator(mode="after")
    def _matches_type(self) -> Self:
        fields = {"Value": "value", "AverageValue": "averageValue", "Utilization": "averageUtilization"}
        _require_only(self, self.type, fields)
        return self


class Requirement(ConfigModel):
    key: Text
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()


class Selector(ConfigModel):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


class MetricName(ConfigModel):
    name: Text
    selector: Selector | None = None


class ObjectReference(ConfigModel):
    api_version: Text | None = None
    kind: Text
    name: Text


class ResourceSource(ConfigModel):
    name: Text
    target: Target


class ContainerSource(ResourceSource):
    container: Text


class NamedSource(ConfigModel):
    metric: MetricName
    target: Target


class ObjectSource(NamedSource):
    described_object: ObjectReference


class Metric(ConfigModel):
    """As in an `autoscaling/v2` HorizontalPodAutoscaler."""

    type: Literal["Resource", "ContainerResource", "Pods", "Object", "External"]
    resource: ResourceSource | None = None
    container_resource: ContainerSource | None = None
    pods: NamedSource | None = None
    object: ObjectSource | None = None
    external: NamedSource | None = None

    @model_validator(mode="after")
    def _matches_type(self) -> Self:
        kinds = ("Resource", "ContainerResource", "Pods", "Object", "External")
        _require_only(self, self.type, {kind: kind[0].lower() + kind[1:] for kind in kinds})
        return self


class Policy(ConfigModel):
    type: Literal["Pods", "Percent"]
    """`Pods` counts groups, or role replicas."""
    value: Positive
    period_seconds: Annotated[Positive, Field(le=1800)]


class Rules(ConfigModel):
    stabilization_window_seconds: Annotated[Count, Field(le=3600)] | None = None
    select_policy: Literal["Max", "Min", "Disabled"] | None = None
    policies: tuple[Policy, ...] = ()
    tolerance: Quantity | None = None


class Behavior(ConfigModel):
    scale_up: Rules | None = None
    scale_down: Rules | None = None


class Ratio(ConfigModel):
    role: Text
    """The other role, which is not held to the ratio."""
    min: float | None = Field(None, gt=0, allow_inf_nan=False, strict=True)
    max: float | None = Field(None, gt=0, allow_inf_nan=False, strict=True)

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if not (self.min or self.max) or (self.min and self.max and self.min > self.max):
            raise ValueError("give min, max or both, with min no higher than max")
        return self

    def bound(self, count: int, other: int) -> int:
        """Where no whole number meets both bounds, `min` wins."""
        # Through the text, so that 0.1 times 30 is 3.
        most = floor(Fraction(str(self.max)) * other) if self.max else count
        return max(min(count, most), ceil(Fraction(str(self.min or 0)) * other))


class Authentication(ConfigModel):
    name: Text
    kind: Literal["TriggerAuthentication", "ClusterTriggerAuthentication"] | None = None


class Trigger(ConfigModel):
    """As in a ScaledObject."""

    type: Text
    metadata: dict[str, str]
    name: Text | None = None
    metric_type: TargetType | None = None
    use_cached_metrics: bool | None = None
    authentication_ref: Authentication | None = None


class Fallback(ConfigModel):
    failure_threshold: Count
    replicas: Count
    behavior: Literal["static", "currentReplicas", "currentReplicasIfHigher", "currentReplicasIfLower"] | None = None


class ScalingModifiers(ConfigModel):
    formula: Text
    target: Text
    activation_target: Text | None = None
    metric_type: Literal["AverageValue", "Value"] | None = None


class Keda(ConfigModel):
    triggers: tuple[Trigger, ...] = Field(min_length=1)
    """What KEDA measures."""
    polling_interval: Positive | None = None
    """Seconds between KEDA's own looks at the triggers."""
    cooldown_period: Count | None = None
    """Seconds without activity before scaling to zero."""
    initial_cooldown_period: Count | None = None
    """Seconds after creation before that count starts."""
    idle_replica_count: Count | None = None
    """Groups while no trigger is active. It must be below `minReplicas`."""
    fallback: Fallback | None = None
    """The groups to run while a trigger keeps failing."""
    scaling_modifiers: ScalingModifiers | None = None
    """A formula that combines the triggers."""
