"""The plugin's config and the operator's settings. Whatever parses here can be turned into objects."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictInt, model_validator

from kthena import ConfigModel, Context, Live, Quantity
from plugins_builtin.endpoint_picker.template import Template
from plugins_builtin.routing.config import DEFAULT_PORT, DNS_NAME, Name, Port
from plugins_builtin.routing.roles import SplitsRoles

_MODEL_URI = re.compile(rf"(hf|s3|oci)://[^\s/]\S*|pvc://{DNS_NAME}(/[^\s/]\S*|/)?")


def _model_uri(uri: str) -> str:
    if not _MODEL_URI.fullmatch(uri) or ".." in uri.split("/"):
        raise ValueError("must be hf://owner/model, s3://bucket/path, pvc://claim/path or oci://image")
    return uri


class ConfigMapKey(ConfigModel):
    name: Name
    """In the ModelServing's namespace. One that starts with `config-scheduler-` may be in the controller's instead."""
    key: str = "epp"
    """The key under `data`."""


class PickerConfig(ConfigModel):
    """Where the picker's EndpointPickerConfig comes from."""

    inline: Annotated[dict[str, Any], Field(min_length=1)] | Annotated[str, Field(min_length=1)] | None = None
    """The config itself, as a mapping or as text."""
    ref: ConfigMapKey | None = None
    """A ConfigMap that holds its text."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.inline is None) == (self.ref is None):
            raise ValueError("must have either inline or ref, and not both")
        return self


class PoolReference(ConfigModel):
    name: Name
    """An InferencePool in the ModelServing's namespace."""


class Sidecar(ConfigModel):
    """The proxy in front of each decode engine, which calls the prefill pod that the picker chose."""

    image: str = "ghcr.io/llm-d/llm-d-router-disagg-sidecar:v0.10.0"
    """Its image. The tag decides which flags it gets."""
    port: Port = DEFAULT_PORT
    """Where it listens. Prefill engines listen on the same port."""
    engine_port: Port = 8001
    """Where the decode engine listens."""
    connector: str = "nixlv2"
    """The protocol that the engines transfer the KV cache with."""
    resources: dict[Literal["requests", "limits"], dict[str, Quantity]] = {}
    """Its container's resources. A quota may demand them, and so does the Guaranteed class."""
    pool: Name | None = None
    """The InferencePool whose members it may call. When unset, one over all of this ModelServing's pods."""
    pool_group: Literal["inference.networking.k8s.io", "inference.networking.x-k8s.io"] = "inference.networking.k8s.io"
    """The API group in which it looks for that pool."""

    @model_validator(mode="after")
    def _has_two_ports(self) -> Self:
        if self.port == self.engine_port:
            raise ValueError("port and enginePort must differ")
        return self


class PickerSettings(ConfigModel):
    auth_delegator: bool = False
    """Binds each picker's account to `system:auth-delegator`, for its /metrics. Needs `allowClusterScoped`."""
    existing_accounts: tuple[Annotated[str, Field(pattern="^[^/]+/[^/]+$")], ...] = ()
    """Accounts, as `namespace/name` with `*` for any text, that a ModelServing may have the plugin's Roles bound to."""
    copy_account_annotations: bool = False
    """Copies the annotations of the model pods' account, such as a cloud identity, to the picker's."""
    cluster_assigns_users: bool = False
    """Names no user in the picker's pod, for a cluster that gives each pod one, as OpenShift does."""

    def allows(self, ctx: Context, account: str) -> bool:
        return any(fnmatchcase(f"{ctx.model_serving.namespace}/{account}", each) for each in self.existing_accounts)


class Options(SplitsRoles):
    replicas: Live[Annotated[StrictInt, Field(ge=0, lt=2**31)] | None] = None
    """Pods of each picker; one leads and the rest stand by. When unset it starts at 1 and is left to others."""
    config: Live[PickerConfig | None] = None
    """The picker's own config. When unset, a default for one role or for prefill and decode."""
    template: Live[Template] = Field(default_factory=Template)
    """A pod template, merged over the picker's default pod."""
    pool_ref: Live[PoolReference | None] = None
    """An existing InferencePool to route to. No picker is then made."""
    model: Live[Annotated[str, AfterValidator(_model_uri)] | None] = None
    """Adds the tokenizer sidecar, with the files of this model: an hf://, s3://, pvc:// or oci:// address."""
    port: Live[Port | None] = None
    """The entry pods' port. When unset, the sidecar's, else the route's, else 8000."""
    sidecar: Sidecar = Field(default_factory=Sidecar)
    """The routing sidecar on decode entry pods."""

    def target_port(self, ctx: Context) -> int:
        """The port of the pods that `ctx` describes."""
        if self.split(ctx.model_serving):
            return self.sidecar.port
        return self.port or next((route.port for route in ctx.routes() if route.port), DEFAULT_PORT)


def options_in(ctx: Context) -> Options | None:
    return next((plugin for plugin in ctx.plugins.values() if isinstance(plugin, Options)), None)
