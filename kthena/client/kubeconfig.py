"""Reads and merges kubeconfig files by the rules of client-go's `tools/clientcmd`.

The Python client's loader merges in the opposite order and ignores impersonation, so it would choose another cluster
and another user than kubectl does. No message here quotes a value, which could be a secret.
"""

import base64
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import orjson
import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)


class CredentialsError(Exception):
    """The configuration cannot be read, or its exec plugin failed."""


def _from_own_folder(path: str, info: ValidationInfo) -> str:
    return path and os.path.normpath(os.path.join(str(info.context), path))


def _command(command: str, info: ValidationInfo) -> str:
    return _from_own_folder(command, info) if os.sep in command else command


def _decoded(text: object) -> object:
    return base64.b64decode("".join(text.splitlines()), validate=True) if isinstance(text, str) else text


_File = Annotated[str, AfterValidator(_from_own_folder)]
_Data = Annotated[bytes, BeforeValidator(_decoded)]


class _Section(BaseModel):
    # A controller in a pod reads no kubeconfig, and should not pay for building these.
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), strict=True, frozen=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: object) -> object:
        return {key: each for key, each in fields.items() if each is not None} if isinstance(fields, dict) else fields


class _Named(_Section):
    name: str = ""


class _Extension(_Named):
    extension: Any = None


class Cluster(_Section):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: _File = ""
    certificate_authority_data: _Data = b""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[_Extension] = []


class _Variable(_Named):
    value: str = ""


class Exec(_Section):
    command: Annotated[str, AfterValidator(_command)] = ""
    args: list[str] = []
    env: list[_Variable] = []
    api_version: str = Field("", alias="apiVersion")
    install_hint: str = Field("", alias="installHint")
    provide_cluster_info: bool = Field(False, alias="provideClusterInfo")
    interactive_mode: str = Field("", alias="interactiveMode")


class AuthProvider(_Named):
    config: dict[str, str] = {}


class User(_Section):
    client_certificate: _File = ""
    client_certificate_data: _Data = b""
    client_key: _File = ""
    client_key_data: _Data = b""
    token: str = ""
    token_file: _File = Field("", alias="tokenFile")
    username: str = ""
    password: str = ""
    as_user: str = Field("", alias="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}
    auth_provider: AuthProvider | None = None
    exec: Exec | None = None


class _Context(_Section):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _NamedCluster(_Named):
    cluster: Cluster = Field(default_factory=Cluster)


class _NamedUser(_Named):
    user: User = Field(default_factory=User)


class _NamedContext(_Named):
    context: _Context = Field(default_factory=_Context)


class _Config(_Section):
    kind: Literal["Config", ""] = ""
    current_context: str = ""
    clusters: list[_NamedCluster] = []
    users: list[_NamedUser] = []
    contexts: list[_NamedContext] = []


@dataclass(frozen=True)
class Selection:
    """A context, with what it names."""

    context: str
    cluster: Cluster
    user: User
    namespace: str


class _Loader(yaml.SafeLoader):
    """Go leaves a date as text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Entry = TypeVar("_Entry", bound=_Named)


def search_paths(explicit: str | None) -> list[str]:
    if explicit:
        return [os.path.expanduser(explicit)]
    listed = os.environ.get("KUBECONFIG")
    return [each for each in listed.split(os.pathsep) if each] if listed else [os.path.expanduser("~/.kube/config")]


def select(paths: Sequence[str], context: str | None, server: str | None) -> Selection | None:
    """`None` when nothing names a context or a server. The first file to give a name wins that entry, whole."""
    files = [_read(path) for path in paths]
    name = context or next((each.current_context for each in files if each.current_context), "")
    if not (name or server):
        return None
    chosen = _first([entry for each in files for entry in each.contexts], name)
    if name and chosen is None:
        raise CredentialsError(f"there is no context {name!r} in {os.pathsep.join(paths)}")
    names = chosen.context if chosen else _Context()
    named_cluster = _first([entry for each in files for entry in each.clusters], names.cluster)
    named_user = _first([entry for each in files for entry in each.users], names.user)
    cluster, user = named_cluster.cluster if named_cluster else Cluster(), named_user.user if named_user else User()
    if server:
        cluster = cluster.model_copy(update={"server": server, "tls_server_name": ""})
    if not cluster.server:
        raise CredentialsError(f"context {name!r} names the cluster {names.cluster!r}, for which no server is given")
    if names.user and named_user is None and cluster.server.startswith("https:"):
        raise CredentialsError(f"context {name!r} names the user {names.user!r}, which no kubeconfig defines")
    if conflict := _conflict(cluster, user):
        raise CredentialsError(f"cannot use context {name!r}: {conflict}")
    return Selection(name, cluster, user, names.namespace or "default")


def _first(entries: Sequence[_Entry], name: str) -> _Entry | None:
    return next((each for each in entries if each.name == name), None)


def _read(path: str) -> _Config:
    try:
        document = _parse(Path(path).read_bytes())
        config = _Config.model_validate({} if document is None else document, context=Path(path).absolute().parent)
    except FileNotFoundError:
        return _Config()
    except OSError as error:
        raise CredentialsError(f"cannot use {path}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        detail = f"{place}: {problem['msg']}" if place else "it is not a kubeconfig"
        raise CredentialsError(f"cannot use {path}: {detail}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise CredentialsError(f"cannot use {path}: it is not valid YAML") from None
    for section in ("clusters", "users", "contexts"):
        names = [each.name for each in getattr(config, section)]
        if len(set(names)) < len(names):
            raise CredentialsError(f"cannot use {path}: {max(names, key=names.count)!r} is twice in its {section}")
    return config


def _parse(text: bytes) -> object:
    # PyYAML refuses JSON that is indented with tabs.
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    return next(yaml.load_all(text, _Loader), None)


def _conflict(cluster: Cluster, user: User) -> str | None:
    """What kubectl refuses, where choosing one reading would be a guess at who the user is."""
    for field, path, data in (
        ("certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data),
        ("client-certificate", user.client_certificate, user.client_certificate_data),
        ("client-key", user.client_key, user.client_key_data),
    ):
        if path and data:
            return f"it has both {field} and {field}-data"
    if (user.client_certificate or user.client_certificate_data) and not (user.client_key or user.client_key_data):
        return "its client certificate needs client-key or client-key-data"
    if (user.token or user.token_file) and (user.username or user.password):
        return "it has both a token and a username or password"
    if user.exec and user.auth_provider:
        return "it has both exec and auth-provider"
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        return "as-uid, as-groups and as-user-extra need `as`"
    return None
