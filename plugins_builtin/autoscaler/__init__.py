from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import model_validator

from kthena import (
    MODEL_SERVING,
    Condition,
    ConfigModel,
    Context,
    Kind,
    Plugin,
    PluginScope,
    Problem,
    ServingContext,
    hookimpl,
)
from plugins_builtin.autoscaler.config import Behavior, Count, Keda, Metric, Positive, Ratio
from plugins_builtin.autoscaler.health import HPA, SCALED_OBJECT, role_scale_ready, scaling_ready, within_bounds
from plugins_builtin.autoscaler.role_scale import DEFINITION, ROLE_SCALE, asked_for, role_scale, scale_name

# KEDA puts its HPA's name in a label, so "keda-hpa-" and ours must fit in 63 characters.
_MAX_KEDA_NAME = 63 - len("keda-hpa-")
_EITHER = "give either metrics, for a HorizontalPodAutoscaler, or keda"


class Autoscaler(Plugin):
    """Scales the groups, or each role in its scope, with a HorizontalPodAutoscaler or a KEDA ScaledObject."""

    writes = (HPA, SCALED_OBJECT, ROLE_SCALE)
    crds = (DEFINITION,)
    takes_no_target = "an entry pod and its workers are scaled together"

    min_replicas: Count = 1
    """The fewest groups, or replicas of the role over all groups."""
    max_replicas: Positive
    """The most of them."""
    metrics: tuple[Metric, ...] = ()
    """The metrics of a HorizontalPodAutoscaler. Give these or `keda`. A role with neither is scaled by others."""
    keda: Keda | None = None
    """The triggers and options of a ScaledObject."""
    behavior: Behavior | None = None
    """How fast to scale up and down, as in a HorizontalPodAutoscaler."""
    ratio: Ratio | None = None
    """Bounds on the role's replicas for each replica of another role."""

    class Settings(ConfigModel):
        cluster_trigger_authentications: tuple[str, ...] = ()
        """The ClusterTriggerAuthentications that triggers may name."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.metrics and self.keda:
            raise ValueError(_EITHER)
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"minReplicas ({self.min_replicas}) is above maxReplicas ({self.max_replicas})")
        if self.keda is None:
            outlives_pods = any(metric.type in ("Object", "External") for metric in self.metrics)
        else:
            outlives_pods = any(trigger.type not in ("cpu", "memory") for trigger in self.keda.triggers)
        idle = self.keda.idle_replica_count if self.keda else None
        if idle is not None and idle >= self.min_replicas:
            raise ValueError("keda.idleReplicaCount must be below minReplicas")
        if self._reaches_zero and self._has_metrics and not outlives_pods:
            raise ValueError("scaling to 0 needs a metric that exists without pods, or nothing could scale it up again")
        return self

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        yield from self._role_problems(ctx) if ctx.scope.roles else self._group_problems(ctx)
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
    def role_replicas(self, totals: Mapping[str, int], ctx: Context) -> dict[str, int]:
        counts = {}
        for role in _roles(ctx, ctx.scope):
            asked = asked_for(ctx.model_serving.name, role, ctx.cluster)
            count = totals[role] if asked is None else asked
            if self.ratio:
                count = self.ratio.bound(count, totals[self.ratio.role])
            counts[role] = min(max(count, self.min_replicas), self.max_replicas)
        return counts

    @hookimpl
    def serving_companions(self, ctx: ServingContext) -> Iterator[dict[str, Any]]:
        per_group = {role.name: role.replicas for role in ctx.model_serving.spec.template.roles}
        for role in _roles(ctx, ctx.scope):
            yield role_scale(ctx.model_serving.name, role, ctx.roles[role], per_group[role])
        for name, spec in self._scalers(ctx, ctx.scope):
            kind = self._kind
            yield {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": name}, "spec": spec}

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        """The first entry speaks for all, as each condition has one name."""
        entries = ctx.entries(Autoscaler)
        if ctx.stopped or entries[0][0] is not self:
            return
        roles = [role for _, scope in entries for role in _roles(ctx, scope)]
        verdicts = [role_scale_ready(scale_name(ctx.model_serving.name, role), ctx.cluster) for role in roles]
        for entry, scope in entries:
            # With no groups, a role's scaler finds no pod to measure, and has nothing to scale.
            if ctx.model_serving.spec.replicas or not scope.roles:
                verdicts += (scaling_ready(entry._kind, *each, ctx.cluster) for each in entry._scalers(ctx, scope))
        if verdicts:
            yield min(verdicts, key=lambda each: each.status is True)
        yield from within_bounds(roles, ctx)

    def _group_problems(self, ctx: Context) -> Iterator[Problem]:
        # An HPA with no metrics scales on CPU, which says little about a GPU server.
        if not self._has_metrics:
            yield Problem("config", _EITHER)
        if self.ratio:
            yield Problem("config.ratio", "needs scope.roles, as it bounds one role by another")
        entries = ctx.entries(Autoscaler)
        if next(entry for entry, scope in entries if not scope.roles) is not self:
            yield Problem("config", "a second autoscaler would fight the first; give one of them all the metrics")
        scaled = {role for _, scope in entries for role in _roles(ctx, scope)}
        if scaled and all(role.name in scaled or not role.replicas for role in ctx.model_serving.spec.template.roles):
            yield Problem(
                "scope",
                "groups cannot be autoscaled while every role is: HPAs whose selectors find the same pod all stop",
            )

    def _role_problems(self, ctx: Context) -> Iterator[Problem]:
        entries, spec = ctx.entries(Autoscaler), ctx.model_serving.spec
        for role in _roles(ctx, ctx.scope):
            if next(entry for entry, scope in entries if role in scope.roles) is not self:
                yield Problem("scope.roles", f"a second autoscaler of {role} would fight the first")
        if self._reaches_zero:
            yield Problem("config", "a role cannot scale to 0, as a group needs all its roles; scale the groups to 0")
        if self.behavior and not self._has_metrics:
            yield Problem("config.behavior", "has no effect without metrics or keda")
        if self.ratio and spec.role(other := self.ratio.role) is None:
            known = ", ".join(role.name for role in spec.template.roles)
            yield Problem("config.ratio.role", f"{other!r} names no role; the roles are {known}")
        elif self.ratio and any(entry.ratio and other in scope.roles for entry, scope in entries):
            yield Problem("config.ratio.role", f"{other} has a ratio itself; name a role that has none")

    @property
    def _has_metrics(self) -> bool:
        return bool(self.metrics or self.keda)

    @property
    def _reaches_zero(self) -> bool:
        return 0 in (self.min_replicas, self.keda and self.keda.idle_replica_count)

    @property
    def _kind(self) -> Kind:
        return HPA if self.keda is None else SCALED_OBJECT

    def _scalers(self, ctx: Context, scope: PluginScope) -> list[tuple[str, dict[str, Any]]]:
        """The name and spec of each HPA or ScaledObject."""
        serving, kind = ctx.model_serving.name, ROLE_SCALE if scope.roles else MODEL_SERVING
        names = [scale_name(serving, role) for role in _roles(ctx, scope)] if scope.roles else [serving]
        return [(name, self._spec(kind, name)) for name in names if self._has_metrics]

    def _spec(self, kind: Kind, name: str) -> dict[str, Any]:
        written = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        target = {"apiVersion": kind.api_version, "kind": kind.kind, "name": name}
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


def _roles(ctx: Context, scope: PluginScope) -> list[str]:
    """A role that the spec turns off stays off. A preset may name roles that this ModelServing lacks."""
    return [role.name for role in ctx.model_serving.spec.template.roles if role.name in scope.roles and role.replicas]


def _present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value}
