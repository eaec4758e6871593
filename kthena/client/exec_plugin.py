"""Runs a kubeconfig's credential plugin, by the protocol of client-go's `plugin/pkg/client/auth/exec`."""

import asyncio
import base64
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import orjson

from kthena.client.kubeconfig import Cluster, CredentialsError, Exec
from kthena.k8s.objects import Object
from kthena.k8s.times import parse_time

_TIMEOUT_SECONDS = 60
# A person may have to log in.
_INTERACTIVE_TIMEOUT_SECONDS = 300
_EXPIRY_MARGIN_SECONDS = 10
_GROUP = "client.authentication.k8s.io"


@dataclass(frozen=True)
class Identity:
    authorization: str | None
    certificate: bytes
    key: bytes
    renew_at: float


class _PluginError(Exception):
    """Its message continues "the credential plugin X"."""


async def run_plugin(plugin: Exec, cluster: Cluster, authority: bytes) -> Identity:
    try:
        if not plugin.api_version:
            raise _PluginError(f"has no apiVersion; use {_GROUP}/v1")
        spec: Object = {"interactive": plugin.interactive_mode != "Never" and os.isatty(0)}
        if plugin.provide_cluster_info:
            spec["cluster"] = _cluster_info(cluster, authority)
        info = orjson.dumps({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}).decode()
        env = os.environ | {each.name: each.value for each in plugin.env} | {"KUBERNETES_EXEC_INFO": info}
        return _identity(await _output(plugin, env, interactive=spec["interactive"]), plugin.api_version)
    except _PluginError as error:
        raise CredentialsError(f"the credential plugin {plugin.command!r} {error}") from None


async def output_of(command: str, arguments: list[str]) -> bytes:
    """For a helper that does not speak the plugins' protocol."""
    try:
        return await _output(Exec.model_construct(command=command, args=arguments), dict(os.environ), interactive=False)
    except _PluginError as error:
        raise CredentialsError(f"the credential helper {command!r} {error}") from None


def _cluster_info(cluster: Cluster, authority: bytes) -> Object:
    optional = {
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": base64.b64encode(authority).decode(),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    config = next((each.extension for each in cluster.extensions if each.name == f"{_GROUP}/exec"), None)
    return {"server": cluster.server, "config": config} | {key: value for key, value in optional.items() if value}


async def _output(plugin: Exec, env: dict[str, str], *, interactive: bool) -> bytes:
    """Standard error is ours, so that a login prompt can be seen."""
    # kubectl looks only on its own PATH, so that goes before one that the plugin's `env` sets.
    if (program := shutil.which(plugin.command) or shutil.which(plugin.command, path=env.get("PATH"))) is None:
        raise _PluginError(f"was not found, or is not executable. {plugin.install_hint}".strip())
    # A session of its own can be killed whole, but could not prompt on the terminal or get its Ctrl-C.
    detached = os.name == "posix" and not (interactive or _has_terminal())
    stdin, seconds = (None, _INTERACTIVE_TIMEOUT_SECONDS) if interactive else (subprocess.DEVNULL, _TIMEOUT_SECONDS)
    starting = asyncio.create_task(
        asyncio.create_subprocess_exec(
            program, *plugin.args, stdin=stdin, stdout=subprocess.PIPE, env=env, start_new_session=detached
        )
    )
    try:
        # If its start were cancelled, asyncio would kill the process alone and leave its children.
        process = await asyncio.shield(starting)
    except asyncio.CancelledError:
        with suppress(OSError, ValueError):
            await _kill(await starting, detached=detached)
        raise
    except (OSError, ValueError) as error:
        raise _PluginError(f"could not be started: {error}") from None
    try:
        output, _ = await asyncio.wait_for(process.communicate(), seconds)
    except (TimeoutError, asyncio.CancelledError) as error:
        await _kill(process, detached=detached)
        if isinstance(error, TimeoutError):
            raise _PluginError(f"gave no answer in {seconds} s, and was killed") from None
        raise
    if process.returncode:
        raise _PluginError(f"failed with exit code {process.returncode}")
    return output


def _has_terminal() -> bool:
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0):
        return True
    return False


async def _kill(process: asyncio.subprocess.Process, *, detached: bool) -> None:
    if detached:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    elif process.returncode is None:
        children = _descendants(process.pid)
        with suppress(OSError):
            process.kill()
        for pid in children:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    # A daemon that it left behind may keep the pipe open.
    with suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), 1)


def _descendants(pid: int) -> list[int]:
    try:
        listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [each for child in map(int, listed.split()) for each in (child, *_descendants(child))]


def _identity(output: bytes, api_version: str) -> Identity:
    try:
        answer = orjson.loads(output)
        status = answer["status"]
        token, certificate, key = (
            (status.get(field) or "").encode() for field in ("token", "clientCertificateData", "clientKeyData")
        )
        expiry = parse_time(status.get("expirationTimestamp"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _PluginError("did not print an ExecCredential with a status, as JSON") from None
    if answer.get("apiVersion", api_version) != api_version:
        raise _PluginError(f"answered in {answer['apiVersion']}, but the kubeconfig says {api_version}")
    if not (token or certificate or key):
        raise _PluginError("gave neither a token nor a certificate")
    if bool(certificate) != bool(key):
        raise _PluginError("gave a certificate or a key, but not both")
    if expiry is None:
        renew_at = float("inf")
    else:
        renew_at = expiry - min(_EXPIRY_MARGIN_SECONDS, max(0.0, expiry - time.time()) / 2)
    return Identity(f"Bearer {token.decode().strip()}" if token else None, certificate, key, renew_at)
