"""Config types that routing plugins share."""

from typing import Annotated

from pydantic import Field, StrictInt

from kthena import ConfigModel, Drain
from plugins_builtin.routing.kinds import GATEWAY
from plugins_builtin.routing.names import MAX_NAME
from plugins_builtin.routing.objects import Object

DEFAULT_PORT = 8000
DEFAULT_DRAIN_SECONDS = Drain().seconds
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
Port = Annotated[StrictInt, Field(ge=1, le=65535)]
Seconds = Annotated[float, Field(ge=0, le=86400, strict=True)]
Name = Annotated[str, Field(max_length=253, pattern=f"^{DNS_NAME}$")]


class ParentReference(ConfigModel):
    """A Gateway, or one of its listeners."""

    name: Name
    namespace: Annotated[str, Field(max_length=MAX_NAME, pattern=f"^{_DNS_LABEL}$")] | None = None
    """The ModelServing's when unset."""
    section_name: Name | None = None
    """The name of one listener."""
    port: Port | None = None
    """The port of the listeners to attach to."""
    group: str = GATEWAY.group
    kind: str = GATEWAY.kind

    def to_json(self) -> Object:
        return self.model_dump(by_alias=True, exclude_none=True)
