from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kthena import ConfigModel, Context, Kind, Live, Plugin, Pod, Problem, Quantity, RoleContext, hookimpl, retain
from plugins_builtin._name_types import DnsLabel
from plugins_builtin._templates import items, pod_specs

CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")


class Storage(ConfigModel):
    storage: Quantity


class Resources(ConfigModel):
    requests: Storage
    limits: Storage | None = None


class ClaimSpec(ConfigModel):
    """As in a PersistentVolumeClaim."""

    access_modes: tuple[Literal["ReadWriteOnce", "ReadWriteOncePod", "ReadOnlyMany", "ReadWriteMany"], ...] = Field(
        min_length=1
    )
    resources: Resources
    storage_class_name: str | None = None
    volume_attributes_class_name: str | None = None
    volume_mode: Literal["Filesystem", "Block"] | None = None
    selector: dict[str, Any] | None = None
    data_source: dict[str, str] | None = None
    data_source_ref: dict[str, str] | None = None


# What is excluded from a dump is no part of a revision. A pod depends only on the templates' names.
class Metadata(ConfigModel):
    name: DnsLabel
    """The name of the pod's volume, which containers mount."""
    labels: dict[str, str] = Field({}, exclude=True)
    annotations: dict[str, str] = Field({}, exclude=True)


class Template(ConfigModel):
    api_version: Literal["v1"] = "v1"
    kind: Literal["PersistentVolumeClaim"] = "PersistentVolumeClaim"
    metadata: Metadata
    spec: ClaimSpec = Field(exclude=True)

    def claim_name(self, pod: str) -> str:
        return f"{self.metadata.name}-{pod}"


class VolumeClaims(Plugin):
    """Gives each pod a PersistentVolumeClaim from each template, which outlives the pod, as a StatefulSet does."""

    writes = (CLAIM,)

    templates: tuple[Template, ...] = Field(min_length=1)
    """As a StatefulSet's `volumeClaimTemplates`."""
    when_scaled: Live[Literal["Retain", "Delete"]] = "Retain"
    """What becomes of the claims of a group or role replica that a lowered count removes."""
    when_deleted: Live[Literal["Retain", "Delete"]] = "Retain"
    """What becomes of the claims when the ModelServing is deleted."""

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [each.metadata.name for each in self.templates]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two templates are named {twice!r}")
        return self

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        specs = [each for each in pod_specs(ctx) if ctx.scope.covers(each.role, entry=each.is_entry)]
        mounted = {
            str(mount.get("name"))
            for each in specs
            for _, container in each.containers()
            for mount in (*items(container, "volumeMounts", dict), *items(container, "volumeDevices", dict))
        }
        for index, template in enumerate(self.templates if specs else ()):
            if (name := template.metadata.name) not in mounted:
                message = f"no container mounts {name!r}, so its claims stay unused; add it to volumeMounts"
                yield Problem(f"config.templates[{index}].metadata.name", message, warning=True)

    @hookimpl
    def on_pod_create(self, pod: Pod) -> None:
        claims = {each.metadata.name: each.claim_name(pod["metadata"]["name"]) for each in self.templates}
        # As in a StatefulSet, a claim takes the place of the template's volume of the same name.
        others = [each for each in pod["spec"].get("volumes") or () if each.get("name") not in claims]
        ours = [{"name": name, "persistentVolumeClaim": {"claimName": claim}} for name, claim in claims.items()]
        pod["spec"]["volumes"] = others + ours

    @hookimpl
    def role_companions(self, ctx: RoleContext) -> Iterator[dict[str, Any]]:
        ends: list[Literal["Scaled", "Deleted"]] = []
        ends += ["Scaled"] if self.when_scaled == "Delete" else []
        ends += ["Deleted"] if self.when_deleted == "Delete" else []
        for worker in range(ctx.role.worker_replicas + 1):
            for each in self.templates if ctx.scope.covers(ctx.role_name, entry=worker == 0) else ():
                metadata = {
                    "name": each.claim_name(f"{ctx.group_name}-{ctx.role_id}-{worker}"),
                    "labels": dict(each.metadata.labels),
                    "annotations": dict(each.metadata.annotations),
                }
                spec = each.spec.model_dump(mode="json", by_alias=True, exclude_none=True)
                claim = {"apiVersion": CLAIM.api_version, "kind": CLAIM.kind, "metadata": metadata, "spec": spec}
                yield retain(claim, until=ends)
