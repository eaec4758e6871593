"""Where the API server is and how to prove who we are: a kubeconfig, or the pod's service account."""

import asyncio
import base64
import copy
import os
import ssl
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kthena.k8s.times import parse_time

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Token files rotate without notice. client-go reads them again as often.
_REREAD_SECONDS = 60
_EXEC_TIMEOUT_SECONDS = 60
_EXPIRY_MARGIN_SECONDS = 10


class CredentialsError(Exception):
    """The configuration cannot be read, or its exec plugin failed."""


@dataclass(frozen=True)
class Access:
    server: str
    namespace: str
    tls: ssl.SSLContext
    authorization: str | None
    server_name: str | None
    proxy: str | None
    renew_at: float


class Credentials:
    """Looks where kubectl does: the given path, `KUBECONFIG`, `~/.kube/config`, and then the service account."""

    def __init__(self, kubeconfig: str | None = None, context: str | None = None, server: str | None = None) -> None:
        self._kubeconfig, self._context, self._server = kubeconfig, context, server
        self._access: Access | None = None
        self._lock = asyncio.Lock()
        self._tls: tuple[object, ssl.SSLContext] | None = None

    def for_another_loop(self) -> "Credentials":
        other = copy.copy(self)
        other._lock = asyncio.Lock()
        return other

    async def access(self, *, refused: Access | None = None) -> Access:
        """The present credentials. They are loaded again when they expire, or when the server has `refused` them."""
        access = self._access
        if access is not None and access is not refused and time.time() < access.renew_at:
            return access
        async with self._lock:
            if self._access is None or self._access is access:
                self._access = await self._load()
            return self._access

    async def _load(self) -> Access:
        from kubernetes.aio.client import Configuration

        config: Any = Configuration()
        config.proxy = None
        paths = self._kubeconfig or os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")
        found = _any_exists(paths)
        if not found and (self._kubeconfig or "KUBERNETES_SERVICE_HOST" not in os.environ):
            raise CredentialsError(f"no kubeconfig at {paths}; pass --kubeconfig, or start one with `kthena sandbox`")
        try:
            namespace, renew_at = await self._from_kubeconfig(paths, config) if found else _from_service_account(config)
            tls = self._tls_context(config)
        except CredentialsError:
            raise
        except Exception as error:
            # A parser's message may quote the file, and with it a token.
            detail = "it is not valid YAML" if hasattr(error, "problem_mark") else error
            raise CredentialsError(f"cannot use {paths if found else 'the service account'}: {detail}") from error
        token = config.api_key.get("BearerToken")
        server = (self._server or config.host).rstrip("/")
        proxy = config.proxy or _proxy_from_environment(server)
        return Access(server, namespace, tls, token and token.strip(), config.tls_server_name, proxy, renew_at)

    async def _from_kubeconfig(self, paths: str, config: Any) -> tuple[str, float]:
        from kubernetes.aio.config import kube_config

        library: Any = kube_config
        loader = library.KubeConfigLoader(library.KubeConfigMerger(paths).config, self._context, config_base_path=None)
        renew_at = time.time() + _REREAD_SECONDS
        # The library only logs a failing exec plugin and goes on without credentials, so that step is taken here.
        if loader._user is not None and "exec" in loader._user:
            renew_at = await _run_exec_plugin(loader._user, library)
        await loader.load_and_set(config)
        return loader.current_context["context"].get("namespace") or "default", renew_at

    def _tls_context(self, config: Any) -> ssl.SSLContext:
        # A new context means new connections, so keep the old one while the files say the same.
        files = (config.ssl_ca_cert, config.cert_file, config.key_file)
        contents = (config.verify_ssl, *(path and Path(path).read_bytes() for path in files))
        if self._tls is None or self._tls[0] != contents:
            context = ssl.create_default_context(cafile=config.ssl_ca_cert)
            # Python 3.13 asks more of a certificate than many clusters' authorities give, or kubectl asks.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if not config.verify_ssl:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            if config.cert_file:
                context.load_cert_chain(config.cert_file, config.key_file)
            self._tls = contents, context
        return self._tls[1]


def _proxy_from_environment(server: str) -> str | None:
    """As Go chooses it: never for loopback, and `NO_PROXY` may hold ranges, as it does for a cluster's Services."""
    url, proxies = urlsplit(server), urllib.request.getproxies_environment()
    if url.hostname == "localhost" or urllib.request.proxy_bypass_environment(url.netloc, proxies):  # type: ignore[attr-defined]
        return None
    for exempt in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with suppress(ValueError):
            if ip_address(url.hostname or "") in ip_network(exempt.strip(), strict=False):
                return None
    proxy = proxies.get(url.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _any_exists(paths: str) -> bool:
    return any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep) if path)


def _from_service_account(config: Any) -> tuple[str, float]:
    from kubernetes.aio.config import incluster_config

    library: Any = incluster_config
    library.InClusterConfigLoader(str(SERVICE_ACCOUNT / "token"), str(SERVICE_ACCOUNT / "ca.crt"), False).load_and_set(
        config
    )
    return (SERVICE_ACCOUNT / "namespace").read_text().strip(), time.time() + _REREAD_SECONDS


async def _run_exec_plugin(user: Any, library: Any) -> float:
    """Puts the plugin's answer in the place of the `exec` section, and gives the time to ask again."""
    command = user["exec"]["command"]
    try:
        status = await asyncio.wait_for(library.ExecProvider(user["exec"]).run(), _EXEC_TIMEOUT_SECONDS)
    except Exception as error:
        raise CredentialsError(f"the credential plugin {command!r} failed: {str(error) or 'it timed out'}") from error
    answer = {"token": status["token"]} if status.get("token") else {}
    for theirs, ours in (("clientCertificateData", "client-certificate-data"), ("clientKeyData", "client-key-data")):
        if status.get(theirs):
            answer[ours] = base64.b64encode(status[theirs].encode()).decode()
    if not answer:
        raise CredentialsError(f"the credential plugin {command!r} gave neither a token nor a certificate")
    del user.value["exec"]
    user.value.update(answer)
    expiry = parse_time(status.get("expirationTimestamp"))
    if expiry is None:
        return float("inf")
    return expiry - min(_EXPIRY_MARGIN_SECONDS, max(0.0, expiry - time.time()) / 2)
