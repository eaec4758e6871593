"""The author's template for the picker's pod: what it may hold, and how it is merged over the default."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Annotated, Any

from pydantic import ConfigDict, Field, StrictInt, StrictStr, WithJsonSchema, field_validator

from kthena import ConfigModel, Problem, overlay
from plugins_builtin.routing.objects import PREFIX, Object

MAIN = "main"
TOKENIZER = "tokenizer"


class _Partial(ConfigModel):
    """Checks the fields that the plugin reads. The API server judges the rest."""

    model_config = ConfigDict(extra="allow", validate_by_name=False)


class _Named(_Partial):
    name: StrictStr


class _Mount(_Named):
    mount_path: StrictStr


class _Port(_Partial):
    name: StrictStr | None = None
    container_port: StrictInt


class _Container(_Named):
    command: list[StrictStr] | None = None
    args: list[StrictStr] | None = None
    env: list[_Named] | None = None
    ports: list[_Port] | None = None
    volume_mounts: list[_Mount] | None = None
    security_context: dict[str, Any] | None = None


class PodSpec(_Partial):
    containers: list[_Container] | None = None
    init_containers: list[_Container] | None = None
    volumes: list[_Named] | None = None
    image_pull_secrets: list[_Named] | None = None
    security_context: dict[str, Any] | None = None
    termination_grace_period_seconds: StrictInt | None = None
    service_account_name: StrictStr | None = None
    service_account: StrictStr | None = None


class Metadata(ConfigModel):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    @field_validator("labels")
    @classmethod
    def _are_not_the_controllers(cls, labels: dict[str, str]) -> dict[str, str]:
        if reserved := [key for key in labels if key.startswith(PREFIX)]:
            raise ValueError(f"cannot set {reserved[0]}, which marks model pods")
        return labels


class Template(ConfigModel):
    metadata: Metadata = Field(default_factory=Metadata)
    """Labels and annotations for the picker's pod."""
    spec: Annotated[PodSpec, WithJsonSchema({"type": "object"})] = Field(default_factory=PodSpec)
    """A pod spec. Its containers are `main` and, with a model, `tokenizer` and `storage-initializer`."""

    @property
    def account(self) -> str | None:
        return account_of(self.pod_spec())

    def pod_spec(self) -> Object:
        """A copy, for the caller to change."""
        return self.spec.model_dump(by_alias=True, exclude_none=True)

    def container(self, name: str) -> Object | None:
        return next((each for _, each in containers_by_path(self.pod_spec()) if each["name"] == name), None)

    def privilege_problems(self) -> Iterator[Problem]:
        """The picker's pod passes through no other plugin, so it must not be a way around the operator's policies."""
        for path in _privileges(self.pod_spec()):
            yield Problem(f"config.template.spec.{path}", "is not allowed: the picker's pod gets no access to its node")


def account_of(spec: Object) -> str | None:
    # The API server still honours the deprecated spelling.
    return spec.get("serviceAccountName") or spec.get("serviceAccount") or None


def containers_by_path(spec: Object) -> Iterator[tuple[str, Object]]:
    for key in ("initContainers", "containers"):
        for index, container in enumerate(spec.get(key, ())):
            yield f"{key}[{index}]", container


def _privileges(spec: Object) -> Iterator[str]:
    yield from (key for key in ("hostNetwork", "hostPID", "hostIPC") if spec.get(key))
    yield from (f"volumes[{at}].hostPath" for at, volume in enumerate(spec.get("volumes", ())) if "hostPath" in volume)
    yield from _loosened("securityContext", spec.get("securityContext", {}))
    for path, container in containers_by_path(spec):
        yield from _loosened(f"{path}.securityContext", container.get("securityContext", {}))
        ports = enumerate(container.get("ports", ()))
        yield from (f"{path}.ports[{at}].hostPort" for at, port in ports if port.get("hostPort"))


def _loosened(path: str, security: Object) -> Iterator[str]:
    def inner(key: str, field: str) -> Any:
        return security[key].get(field) if isinstance(security.get(key), dict) else None

    found = {
        "privileged": security.get("privileged"),
        "allowPrivilegeEscalation": security.get("allowPrivilegeEscalation"),
        "procMount": security.get("procMount") == "Unmasked",
        "capabilities.add": inner("capabilities", "add"),
        "seccompProfile.type": inner("seccompProfile", "type") == "Unconfined",
        "appArmorProfile.type": inner("appArmorProfile", "type") == "Unconfined",
        "seLinuxOptions.type": inner("seLinuxOptions", "type"),
        "windowsOptions.hostProcess": inner("windowsOptions", "hostProcess"),
    }
    return (f"{path}.{key}" for key, loosens in found.items() if loosens)


def merge(default: Object, written: Object) -> Object:
    # A mount that the author points at another volume must not inherit the default's `subPath` or `readOnly`.
    own = {
        (each["name"], mount["mountPath"]): mount
        for _, each in containers_by_path(written)
        for mount in each.get("volumeMounts", ())
    }
    base = deepcopy(default)
    for _, each in containers_by_path(base):
        if mounts := each.get("volumeMounts"):
            each["volumeMounts"] = [own.get((each["name"], mount["mountPath"]), mount) for mount in mounts]
    spec: Object = overlay(base, written)
    return spec
