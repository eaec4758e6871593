"""The LeaderWorkerSet resource. A field that is not modelled here is kept as an extra, so that it can be named."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from kthena import ConfigModel, Kind

LEADER_WORKER_SET = Kind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets")
PLUGIN = "leaderworkerset"
PREFIX = "leaderworkerset.sigs.k8s.io/"
# The operator's pod webhook and its controller act on every pod that has this label, and on no other.
NAME = PREFIX + "name"
EXCLUSIVE_TOPOLOGY = PREFIX + "exclusive-topology"


class _Model(ConfigModel):
    model_config = ConfigDict(extra="allow", validate_by_name=False)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, value: Any) -> Any:
        """To Go, an empty string is no value, and the operator fills in its default."""
        return {key: each for key, each in value.items() if each != ""} if isinstance(value, dict) else value

    def unknown_fields(self, path: str) -> Iterator[str]:
        yield from (f"{path}.{key}" for key, value in (self.model_extra or {}).items() if value not in ({}, []))
        for name, field in type(self).model_fields.items():
            if isinstance(child := getattr(self, name), _Model):
                yield from child.unknown_fields(f"{path}.{field.alias}")


class TemplateMetadata(_Model):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class PodTemplate(_Model):
    metadata: TemplateMetadata = TemplateMetadata()
    # With no workers, theirs may be empty.
    spec: dict[str, Any] = {"containers": []}


class Retention(_Model):
    when_scaled: Literal["Retain", "Delete"] = "Retain"
    when_deleted: Literal["Retain", "Delete"] = "Retain"


class GroupTemplate(_Model):
    leader_template: PodTemplate | None = None
    worker_template: PodTemplate
    size: int = Field(1, ge=1, strict=True)
    restart_policy: Literal["RecreateGroupOnPodRestart", "RecreateGroupAfterStart", "None", "Default"] = (
        "RecreateGroupOnPodRestart"
    )
    sub_group_policy: dict[str, Any] = {}
    volume_claim_templates: list[dict[str, Any]] = []
    persistent_volume_claim_retention_policy: Retention = Retention()


class RollingUpdate(_Model):
    # They are checked as the ModelServing's.
    max_unavailable: Any = 1
    max_surge: Any = 0
    partition: Any = 0


class RolloutStrategy(_Model):
    type: Literal["RollingUpdate"] = "RollingUpdate"
    rolling_update_configuration: RollingUpdate = RollingUpdate()


class NetworkConfig(_Model):
    subdomain_policy: Literal["Shared", "UniquePerReplica"] = "Shared"


class Spec(_Model):
    replicas: int | None = Field(None, ge=0, strict=True)
    leader_worker_template: GroupTemplate
    rollout_strategy: RolloutStrategy = RolloutStrategy()
    startup_policy: Literal["LeaderCreated", "LeaderReady"] = "LeaderCreated"
    network_config: NetworkConfig = NetworkConfig()


class Metadata(_Model):
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Any] = []
    finalizers: list[Any] = []


class LeaderWorkerSet(_Model):
    metadata: Metadata
    spec: Spec
