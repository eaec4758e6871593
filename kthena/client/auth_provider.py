"""A kubeconfig's `auth-provider`: `oidc` as client-go renews it, and `gcp` through gcloud."""

import base64
import math
import shlex
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote_plus

import aiohttp
import orjson

from kthena.client.exec_plugin import output_of
from kthena.client.kubeconfig import AuthProvider
from kthena.k8s.times import parse_time

PROVIDERS = ("oidc", "gcp")
_EXPIRY_MARGIN_SECONDS = 10
_TIMEOUT = aiohttp.ClientTimeout(total=30)

ProxyFor = Callable[[str], str | None]


@dataclass(frozen=True)
class Token:
    text: str
    renew_at: float
    refresh_token: str = ""


class ProviderTokens:
    """Keeps what was renewed in memory, until the kubeconfig says something new."""

    def __init__(self, proxy_for: ProxyFor) -> None:
        self._proxy_for = proxy_for
        self._held: tuple[AuthProvider, Token] | None = None

    async def current(self, provider: AuthProvider) -> Token:
        token = self._held[1] if self._held and self._held[0] == provider else _written(provider)
        if not token.text or token.renew_at <= time.time():
            if provider.name == "gcp":
                token = await _from_gcloud(provider.config)
            else:
                token = await _from_issuer(provider.config, token.refresh_token, self._proxy_for)
            self._held = provider, token
        return token


def _written(provider: AuthProvider) -> Token:
    config = provider.config
    if provider.name == "gcp":
        return _access_token(config.get("access-token", ""), config.get("expiry"))
    return _id_token(config.get("id-token", ""), config.get("refresh-token", ""))


def _access_token(text: str, expiry: str | None) -> Token:
    return Token(text, (parse_time(expiry) or math.inf) - _EXPIRY_MARGIN_SECONDS)


def _id_token(text: str, refresh_token: str) -> Token:
    expiry = 0.0
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        expiry = float(orjson.loads(base64.urlsafe_b64decode(text.split(".")[1] + "==")).get("exp", math.inf))
    return Token(text, expiry - _EXPIRY_MARGIN_SECONDS, refresh_token)


async def _from_gcloud(config: Mapping[str, str]) -> Token:
    if not config.get("cmd-path"):
        raise ValueError("its gcp access-token is missing or has expired, and it has no cmd-path; use an exec plugin")
    output = await output_of(config["cmd-path"], shlex.split(config.get("cmd-args", "")))
    try:
        credential = orjson.loads(output)["credential"]
        return _access_token(credential["access_token"].strip(), credential["token_expiry"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("its gcp cmd-path did not print a credential, as JSON") from None


async def _from_issuer(config: Mapping[str, str], refresh_token: str, proxy_for: ProxyFor) -> Token:
    issuer, client, secret = (config.get(key, "") for key in ("idp-issuer-url", "client-id", "client-secret"))
    if not (refresh_token and issuer):
        raise ValueError("its oidc id-token is missing or has expired; renewing needs refresh-token and idp-issuer-url")
    basic = base64.b64encode(f"{quote_plus(client)}:{quote_plus(secret)}".encode()).decode()
    grant = {"grant_type": "refresh_token", "refresh_token": refresh_token}
    # Issuers differ on where they want the client named, so Go tries both.
    in_form = grant | {"client_id": client} | ({"client_secret": secret} if secret else {})
    tries: tuple[tuple[dict[str, str], dict[str, str]], ...] = (
        ({"Authorization": f"Basic {basic}"}, grant),
        ({}, in_form),
    )
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=_tls(config)), timeout=_TIMEOUT) as session:
            url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
            async with session.get(url, proxy=proxy_for(url), raise_for_status=True) as response:
                url = str(orjson.loads(await response.read())["token_endpoint"])
            for headers, form in tries:
                async with session.post(
                    url, data=form, headers=headers, proxy=proxy_for(url), allow_redirects=False
                ) as response:
                    if response.status == 200:
                        answer = orjson.loads(await response.read())
                        return _id_token(answer["id_token"].strip(), answer.get("refresh_token") or refresh_token)
        cause = f"the issuer answered {response.status}; log in again"
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or "the issuer gave no answer"
    except (orjson.JSONDecodeError, LookupError, TypeError, AttributeError):
        cause = "the issuer's answer has no token_endpoint or no id_token"
    raise ValueError(f"its oidc id-token could not be renewed: {cause}")


def _tls(config: Mapping[str, str]) -> ssl.SSLContext:
    authority = base64.b64decode(config.get("idp-certificate-authority-data", ""))
    if not authority and (path := config.get("idp-certificate-authority")):
        authority = Path(path).read_bytes()
    context = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") or None)
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
