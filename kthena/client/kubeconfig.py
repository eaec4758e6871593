"""Reads and merges kubeconfig files by the rules of client-go's `tools/clientcmd`.

The Python client's loader merges in the opposite order and ignores impersonation, so it would choose another cluster
and another user than kubectl does. A file that kubectl refuses is still taken where it is clear which cluster and user
it means. No message here quotes a value, which could be a secret.
"""

import base64
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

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
    if os.sep not in command:
        return command
    beside = _from_own_folder(command, info)
    return os.path.abspath(command) if os.path.isfile(command) and not os.path.exists(beside) else beside


def _decoded(text: object) -> object:
    return base64.b64decode("".join(text.split()), validate=True) if isinstance(text, str) else text


def _texts(config: object) -> object:
    return {key: str(each) for key, each in config.items() if each is not None} if isinstance(config, dict) else config


_File = Annotated[str, AfterValidator(_from_own_folder)]
_Data = Annotated[bytes, BeforeValidator(_decoded)]


class _Section(BaseModel):
    # A controller in a pod reads no kubeconfig, and should not pay for building these.
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"), coerce_numbers_to_str=True, frozen=True, defer_build=True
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
    config: Annotated[dict[str, str], BeforeValidator(_texts)] = {}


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


class _Entry(_Named):
    """Its body is read only if it is chosen, so that a fault in another cluster's entry stops nothing."""

    cluster: Any = {}
    user: Any = {}
    context: Any = {}


class _Config(_Section):
    current_context: str = ""
    clusters: list[_Entry] = []
    users: list[_Entry] = []
    contexts: list[_Entry] = []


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
_Body = TypeVar("_Body", bound=_Section)


def search_paths(explicit: str | None) -> list[str]:
    listed = explicit or os.environ.get("KUBECONFIG") or "~/.kube/config"
    paths = [explicit] if explicit and os.path.exists(explicit) else listed.split(os.pathsep)
    return [os.path.expanduser(each) for each in paths if each]


def select(paths: Sequence[str], context: str | None, server: str | None, *, from_flag: bool) -> Selection | None:
    """`None` when nothing names a context or a server. The first file to give a name wins that entry, whole."""
    files = {path: _read(path) for path in paths}
    current = [each.current_context for each in files.values() if each.current_context]
    # kubectl's flag takes no list, so there is no rule that says which is meant.
    if from_flag and not context and len(set(current)) > 1:
        raise CredentialsError("the files in --kubeconfig differ in their current-context; pass --context")
    name = context or next(iter(current), "")
    if not (name or server):
        return None
    chosen = _first(files, "context", name, _Context)
    if name and chosen is None:
        raise CredentialsError(f"there is no context {name!r} in {os.pathsep.join(paths)}")
    names = chosen or _Context()
    cluster = _first(files, "cluster", names.cluster, Cluster) or Cluster()
    user = _first(files, "user", names.user, User) or User()
    if server:
        cluster = cluster.model_copy(update={"server": server})
    if not cluster.server:
        raise CredentialsError(f"context {name!r} names the cluster {names.cluster!r}, for which no server is given")
    if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
        raise CredentialsError(f"cannot use context {name!r}: as-uid, as-groups and as-user-extra need `as`")
    return Selection(name, cluster, user, names.namespace or "default")


def _first(files: Mapping[str, _Config], key: str, name: str, model: type[_Body]) -> _Body | None:
    for path, config in files.items():
        for index, entry in enumerate(getattr(config, f"{key}s")):
            if entry.name == name:
                return _validated(model, getattr(entry, key), path, f"{key}s", index, key)
    return None


def _validated(model: type[_Body], fields: object, path: str, *within: str | int) -> _Body:
    try:
        return model.model_validate(fields, context=Path(path).absolute().parent)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, (*within, *problem["loc"])))
        detail = f"{place}: {problem['msg']}" if place else "it is not a kubeconfig"
        raise CredentialsError(f"cannot use {path}: {detail}") from None


def _read(path: str) -> _Config:
    try:
        document = _parse(Path(path).read_bytes())
    except FileNotFoundError:
        return _Config()
    except OSError as error:
        raise CredentialsError(f"cannot use {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise CredentialsError(f"cannot use {path}: it is not valid YAML") from None
    return _validated(_Config, {} if document is None else document, path)


def _parse(text: bytes) -> object:
    # PyYAML refuses JSON that is indented with tabs.
    with suppress(orjson.JSONDecodeError):
        return orjson.loads(text)
    return next(yaml.load_all(text, _Loader), None)
