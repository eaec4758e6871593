"""The ModelServing resource.

The models hold only what the CRD's types hold, so whatever the API server admits can be read and reported on.
The rules are in `validation`, and the CRD is generated from here.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, WithJsonSchema
from pydantic.alias_generators import to_camel

from kthena.api.names import MODEL_SERVING
from kthena.k8s.objects import Object, clone


def _int_or_text(value: object) -> object:
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError("must be a whole number or a percentage such as 25%")
    # Upstream takes a percentage with any number of leading zeros.
    return re.sub(r"^0+(?=[0-9]{3}%)", "", value) if isinstance(value, str) else value


Int32 = Annotated[StrictInt, Field(json_schema_extra={"format": "int32"})]
Int64 = Annotated[StrictInt, Field(json_schema_extra={"format": "int64"})]
IntOrPercent = Annotated[int | str, BeforeValidator(_int_or_text), WithJsonSchema({"x-kubernetes-int-or-string": True})]
AnyJson = Annotated[Any, WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True})]
PodSpec = Annotated[Object, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]
RecoveryPolicy = Literal["ServingGroupRecreate", "RoleRecreate", "None"]

MAX_ROLES = 4
MAX_ROLE_NAME = 12
MAX_TIER_NAME = 253
# As in Kubernetes' standard Condition type.
_CONDITION_TYPE = (
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$"
)
_CONDITION_REASON = "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"


def _schema(**keywords: Any) -> Any:
    return Field(json_schema_extra=keywords)


def _cel(rule: str, message: str) -> Any:
    return Field(json_schema_extra={"x-kubernetes-validations": [{"rule": rule, "message": message}]})


class ApiModel(BaseModel):
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True, defer_build=True
    )

    def to_json(self) -> Object:
        """The fields as they are written in a manifest."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class TemplateMetadata(ApiModel):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodTemplate(ApiModel):
    metadata: TemplateMetadata = TemplateMetadata()
    spec: PodSpec = {}
    """A pod spec."""


class Role(ApiModel):
    """One part of a group, such as prefill or decode."""

    name: Annotated[str, _schema(maxLength=MAX_ROLE_NAME, pattern="^[a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?$")]
    replicas: Int32 = 1
    """Role replicas in each group."""
    entry_template: PodTemplate
    worker_replicas: Int32
    """Workers beside each entry pod."""
    worker_template: PodTemplate | None = None
    max_unavailable: IntOrPercent = 1
    """Under RoleRollingUpdate: replicas of this role that may be down in each group."""
    max_surge: IntOrPercent | None = None
    """Under RoleRollingUpdate: extra replicas of this role that each group may have."""
    partition: IntOrPercent | None = None
    """Under RoleRollingUpdate: how many of the first replicas keep their revision."""


def copy_role(role: Role, **changes: object) -> Role:
    """Shares nothing that a hook could edit. Each revision's roles are copied, and `deepcopy` is many times slower."""
    templates = {"entry_template": role.entry_template, "worker_template": role.worker_template}
    return role.model_copy(update={key: _copy_template(each) for key, each in templates.items() if each} | changes)


def _copy_template(template: PodTemplate) -> PodTemplate:
    metadata = template.metadata.model_copy(update={key: dict(value) for key, value in template.metadata})
    return template.model_copy(update={"metadata": metadata, "spec": clone(template.spec)})


class GangPolicy(ApiModel):
    min_role_replicas: Annotated[dict[str, Int32] | None, _cel("self == oldSelf", "minRoleReplicas is immutable")] = (
        None
    )
    """Replicas of each role that must be scheduled together. All of them for a role not listed."""


class TopologyPolicy(ApiModel):
    mode: Literal["hard", "soft"] = "hard"
    highest_tier_allowed: Annotated[StrictInt | None, _schema(minimum=0)] = None
    highest_tier_name: Annotated[str | None, _schema(maxLength=MAX_TIER_NAME)] = None


class NetworkTopology(ApiModel):
    group_policy: TopologyPolicy | None = None
    role_policy: TopologyPolicy | None = None


class GroupTemplate(ApiModel):
    restart_grace_period_seconds: Int64 = 0
    """How long a failing pod may try to recover before the recovery policy applies."""
    gang_policy: Annotated[
        GangPolicy | None,
        _cel("!has(oldSelf.minRoleReplicas) || has(self.minRoleReplicas)", "minRoleReplicas cannot be removed"),
    ] = None
    network_topology: NetworkTopology | None = None
    roles: Annotated[
        list[Role],
        Field(
            json_schema_extra={
                "minItems": 1,
                "maxItems": MAX_ROLES,
                "x-kubernetes-validations": [
                    {
                        "rule": "self.all(a, self.exists_one(b, a.name == b.name))",
                        "message": "role names must be unique",
                    }
                ],
            }
        ),
    ]


class RollingUpdateConfiguration(ApiModel):
    max_unavailable: IntOrPercent = 1
    """Groups that may be down during a rollout. A percentage rounds down."""
    max_surge: IntOrPercent | None = None
    """Extra groups that a rollout may add. A percentage rounds up."""
    partition: IntOrPercent | None = None
    """How many of the first groups keep their revision. A percentage rounds up."""


class RolloutStrategy(ApiModel):
    type: Literal["ServingGroupRollingUpdate", "RoleRollingUpdate"] = "ServingGroupRollingUpdate"
    rolling_update_configuration: RollingUpdateConfiguration | None = None


class PluginScope(ApiModel):
    """The pods that a plugin applies to."""

    roles: list[str] = []
    """Role names. Empty means every role."""
    target: str | None = None
    """All, Entry or Worker."""

    def covers(self, role: str, *, entry: bool | None = None) -> bool:
        """Whether the role is in scope and, when `entry` is given, that kind of pod too."""
        if self.roles and role not in self.roles:
            return False
        return entry is None or (self.target or "All") in ("All", "Entry" if entry else "Worker")


class PluginEntry(ApiModel):
    """One item of `spec.plugins`."""

    name: str
    type: Literal["BuiltIn"] = "BuiltIn"
    config: AnyJson = None
    scope: PluginScope | None = None


class ModelServingSpec(ApiModel):
    replicas: Int32 = 1
    """The number of groups."""
    scheduler_name: str = "volcano"
    recovery_policy: RecoveryPolicy = "RoleRecreate"
    """What is rebuilt when a pod fails or is lost."""
    rollout_strategy: RolloutStrategy | None = None
    revision_history_limit: Annotated[Int32 | None, _schema(minimum=0, format="int32")] = None
    """Unused revisions to keep. 10 when unset."""
    plugins: list[PluginEntry] = []
    """The plugin chain, in order."""
    template: Annotated[
        GroupTemplate, _cel("!has(oldSelf.gangPolicy) || has(self.gangPolicy)", "gangPolicy cannot be removed")
    ]

    @property
    def rolls_by_role(self) -> bool:
        return self.rollout_strategy is not None and self.rollout_strategy.type == "RoleRollingUpdate"

    @property
    def rolling_update(self) -> RollingUpdateConfiguration:
        """The group-level settings, with their defaults when absent."""
        written = self.rollout_strategy and self.rollout_strategy.rolling_update_configuration
        return written or RollingUpdateConfiguration()

    def role(self, name: str) -> Role | None:
        return next((role for role in self.template.roles if role.name == name), None)


class StatusCondition(ApiModel):
    type: Annotated[str, _schema(maxLength=316, pattern=_CONDITION_TYPE)]
    status: Literal["True", "False", "Unknown"]
    reason: Annotated[str, _schema(minLength=1, maxLength=1024, pattern=_CONDITION_REASON)]
    message: Annotated[str, _schema(maxLength=32768)]
    last_transition_time: Annotated[str, _schema(format="date-time")]
    observed_generation: Annotated[Int64 | None, _schema(minimum=0)] = None


class ModelServingStatus(ApiModel):
    observed_generation: Int64 | None = None
    replicas: Int32 | None = None
    available_replicas: Int32 | None = None
    updated_replicas: Int32 | None = None
    current_replicas: Int32 | None = None
    current_revision: str | None = None
    update_revision: str | None = None
    collision_count: Int32 | None = None
    label_selector: str | None = None
    conditions: list[StatusCondition] = []


class Metadata(ApiModel):
    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 0
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Object] = []


class ModelServing(ApiModel):
    """Groups of pods that serve one model."""

    api_version: str = MODEL_SERVING.api_version
    kind: str = MODEL_SERVING.kind
    metadata: Metadata
    spec: ModelServingSpec

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def namespace(self) -> str:
        return self.metadata.namespace
