"""Where the API server is and how to prove who we are: a kubeconfig, or the pod's service account."""

import asyncio
import base64
import copy
import os
import ssl
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import quote, urlsplit

from kthena.client.auth_provider import PROVIDERS, ProviderTokens
from kthena.client.exec_plugin import Identity, run_plugin
from kthena.client.kubeconfig import Cluster, CredentialsError, Selection, User, search_paths, select

__all__ = ["Access", "Credentials", "CredentialsError"]

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# Token files rotate without notice. client-go reads them again as often.
_REREAD_SECONDS = 60


@dataclass(frozen=True)
class Access:
    server: str
    namespace: str
    tls: ssl.SSLContext
    authorization: str | None
    impersonation: tuple[tuple[str, str], ...]
    """Headers, of which several may have one name."""
    server_name: str | None
    proxy: str | None
    renew_at: float


class Credentials:
    """Looks where kubectl does: the given path, `KUBECONFIG`, `~/.kube/config`, and then the service account."""

    def __init__(self, kubeconfig: str | None = None, context: str | None = None, server: str | None = None) -> None:
        self._kubeconfig, self._context, self._server = kubeconfig, context, server
        self._selection: Selection | None = None
        self._access: Access | None = None
        self._lock = asyncio.Lock()
        self._tls: tuple[object, ssl.SSLContext] | None = None
        self._tokens = ProviderTokens(_proxy_from_environment)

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
                try:
                    self._access = await self._load()
                except (OSError, ValueError) as error:
                    context = self._selection and self._selection.context
                    what = f"context {context!r}" if context else "the credentials"
                    raise CredentialsError(f"cannot use {what}: {error}") from error
            return self._access

    async def _load(self) -> Access:
        selection = self._selection = self._select_again(self._selection) if self._selection else self._select()
        cluster, user, server = selection.cluster, selection.user, _address(selection.cluster.server)
        is_tls, proxy = server.startswith("https:"), cluster.proxy_url or _proxy_from_environment(server)
        if proxy and urlsplit(proxy).scheme not in ("http", "https"):
            raise ValueError("only http:// and https:// proxies are supported; for SOCKS, go through `kubectl proxy`")
        authority = _contents(cluster.certificate_authority, cluster.certificate_authority_data) if is_tls else b""
        # Credentials cross a network in plain text only where the address itself says http://.
        may_identify = "://" in cluster.server or (_is_loopback(server) and not proxy)
        identity = await _identity(user if may_identify else User(), cluster, authority, self._tokens)
        impersonation = _impersonation(user)
        if not all(map(str.isprintable, [identity.authorization or "", *(value for _, value in impersonation)])):
            raise ValueError("its token or an `as` field holds a line break or another control character")
        return Access(
            server=server,
            namespace=selection.namespace,
            tls=self._tls_context(authority, identity, verify=not cluster.insecure_skip_tls_verify),
            authorization=identity.authorization,
            impersonation=impersonation,
            server_name=cluster.tls_server_name if is_tls and cluster.tls_server_name else None,
            proxy=proxy,
            renew_at=identity.renew_at,
        )

    def _select(self) -> Selection:
        paths = search_paths(self._kubeconfig)
        found = any(map(os.path.exists, paths))
        if found or not self._kubeconfig:
            # In a pod, another server alone is no reason to leave the service account.
            in_pod = bool(os.environ.get("KUBERNETES_SERVICE_HOST")) and (SERVICE_ACCOUNT / "token").is_file()
            selection = select(paths, self._context, self._server, from_flag=bool(self._kubeconfig))
            if selection and (selection.context or not in_pod):
                return selection
            if in_pod:
                return _service_account(self._server)
        listed = os.pathsep.join(paths)
        if found:
            raise CredentialsError(f"no current-context is set in {listed}; pass --context")
        raise CredentialsError(f"no kubeconfig at {listed}; pass --kubeconfig, or start one with `kthena sandbox`")

    def _select_again(self, first: Selection) -> Selection:
        """Takes up rotated credentials. `kubectl config use-context` must not move a running process elsewhere."""
        with suppress(CredentialsError):
            paths = search_paths(self._kubeconfig)
            now = select(paths, first.context, self._server, from_flag=False) if first.context else None
            # A file that is half written may have no user yet.
            if now and now.cluster.server == first.cluster.server and now.user.model_fields_set:
                return now
        return first

    def _tls_context(self, authority: bytes, identity: Identity, *, verify: bool) -> ssl.SSLContext:
        # A new context means new connections, so keep the old one while the files say the same.
        contents = (verify, authority, identity.certificate, identity.key)
        if self._tls is None or self._tls[0] != contents:
            context = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") or None)
            # Python 3.13 asks more of a certificate than many clusters' authorities give, or kubectl asks.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            # Go also trusts an intermediate authority without its root.
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            if not verify:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            if identity.certificate:
                _load_certificate(context, identity)
            self._tls = contents, context
        return self._tls[1]


def _service_account(server: str | None) -> Selection:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    server = server or (f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}")
    cluster = Cluster.model_construct(server=server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    user = User.model_construct(token_file=str(SERVICE_ACCOUNT / "token"))
    return Selection("", cluster, user, (SERVICE_ACCOUNT / "namespace").read_text().strip())


def _address(server: str) -> str:
    """A path is kept, as the prefix of every request's."""
    url = urlsplit(server if "://" in server else f"http://{server}")
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("the server must be an http:// or https:// address")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}"


def _is_loopback(server: str) -> bool:
    host = urlsplit(server).hostname or ""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _contents(path: str, data: bytes) -> bytes:
    return Path(path).read_bytes() if path and not data else data


async def _identity(user: User, cluster: Cluster, authority: bytes, tokens: ProviderTokens) -> Identity:
    certificate = _contents(user.client_certificate, user.client_certificate_data)
    key = certificate and _contents(user.client_key, user.client_key_data)
    authorization, renew_at, provider = _authorization(user), time.time() + _REREAD_SECONDS, user.auth_provider
    if provider and provider.name in PROVIDERS and not authorization:
        token = await tokens.current(provider)
        return Identity(f"Bearer {token.text}", certificate, key, min(renew_at, token.renew_at))
    if not (authorization or certificate):
        if user.exec:
            return await run_plugin(user.exec, cluster, authority)
        if provider:
            raise ValueError(f"the auth-provider {provider.name!r} is not supported; use an exec plugin")
    return Identity(authorization, certificate, key, renew_at)


def _authorization(user: User) -> str | None:
    token = user.token.strip()
    if user.token_file:
        # The file wins, while it can be read.
        with suppress(*([OSError] if token else [])):
            token = Path(user.token_file).read_text().strip() or token
        if not token:
            raise ValueError(f"{user.token_file} is empty")
    if user.username and not token:
        return "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    return f"Bearer {token}" if token else None


def _impersonation(user: User) -> tuple[tuple[str, str], ...]:
    headers = [("User", user.as_user), ("Uid", user.as_uid)]
    headers = [(name, value) for name, value in headers if value] + [("Group", each) for each in user.as_groups]
    headers += [(f"Extra-{quote(key, safe='')}", each) for key, values in user.as_user_extra.items() for each in values]
    return tuple((f"Impersonate-{name}", value) for name, value in headers)


def _load_certificate(context: ssl.SSLContext, identity: Identity) -> None:
    # Python's ssl module loads keys from files alone. The folder is private to this user.
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "client.pem")).write_bytes(identity.certificate + b"\n" + identity.key)
        try:
            # With no password at all, OpenSSL would prompt for an encrypted key's.
            context.load_cert_chain(path, password="")
        except ssl.SSLError:
            raise ValueError("the client certificate and key must be a pair, in PEM and not encrypted") from None


def _proxy_from_environment(server: str) -> str | None:
    """As Go chooses it: never for loopback, and `NO_PROXY` may hold ranges, as it does for a cluster's Services."""
    url, proxies = urlsplit(server), urllib.request.getproxies_environment()
    if _is_loopback(server) or urllib.request.proxy_bypass_environment(url.netloc, proxies):  # type: ignore[attr-defined]
        return None
    for exempt in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(url.hostname or "") in ip_network(exempt.strip(), strict=False):
                return None
    proxy = proxies.get(url.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")
