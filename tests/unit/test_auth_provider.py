"""`auth-provider`, against an issuer on loopback and a stand-in for gcloud. No API server is asked."""

import asyncio
import base64
import json
import ssl
import time
from datetime import UTC, datetime

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kthena.client.credentials import Credentials, CredentialsError
from kthena.controller.certificates import generate


def jwt(seconds, name="a"):
    claims = json.dumps({} if seconds is None else {"exp": time.time() + seconds})
    return f"{name}.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.c"


def using(folder, name, config):
    kubeconfig = {
        "current-context": "one",
        "contexts": [{"name": "one", "context": {"cluster": "one", "user": "one"}}],
        "clusters": [{"name": "one", "cluster": {"server": "https://127.0.0.1"}}],
        "users": [{"name": "one", "user": {"auth-provider": {"name": name, "config": config}}}],
    }
    (folder / "config").write_text(json.dumps(kubeconfig))
    return Credentials(str(folder / "config"))


def renewed(folder, *, trusted=True, wants_form=False, first="r0"):
    """The names of three tokens in a row. The issuer takes each refresh token once, and its first token is short."""
    certificate, key = generate("localhost", datetime.now(UTC))
    (folder / "issuer.pem").write_bytes(certificate + key)
    tls, spent = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(folder / "issuer.pem")

    async def discovery(request):
        return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})

    async def token(request):
        form = await request.post()
        in_header = request.headers.get("Authorization") == f"Basic {base64.b64encode(b'id:sesame').decode()}"
        is_client = form.get("client_secret") == "sesame" if wants_form else in_header
        if not is_client or (form["grant_type"], form["refresh_token"]) != ("refresh_token", f"r{len(spent)}"):
            return web.Response(status=400)
        spent.append(form["refresh_token"])
        issued = jwt(600 if spent[1:] else 1, f"t{len(spent)}")
        return web.json_response({"id_token": issued, "refresh_token": f"r{len(spent)}"})

    async def main():
        app = web.Application()
        app.add_routes([web.get("/.well-known/openid-configuration", discovery), web.post("/token", token)])
        server = Server(app, host="127.0.0.1")
        await server.start_server(ssl=tls)
        config = {"id-token": jwt(-1), "refresh-token": first, "client-id": "id", "client-secret": "sesame"}
        config["idp-issuer-url"] = f"https://localhost:{server.port}/"
        config["idp-certificate-authority-data"] = base64.b64encode(certificate).decode() if trusted else None
        credentials, seen = using(folder, "oidc", config), [None]
        try:
            for _ in range(3):
                seen.append(await credentials.access(refused=seen[-1]))
        finally:
            await server.close()
        return [each.authorization.partition(".")[0] for each in seen[1:]]

    return asyncio.run(main())


@pytest.mark.parametrize("wants_form", [False, True])
def test_an_expired_id_token_is_renewed_with_the_latest_refresh_token(tmp_path, wants_form):
    assert renewed(tmp_path, wants_form=wants_form) == ["Bearer t1", "Bearer t2", "Bearer t2"]


@pytest.mark.parametrize(("case", "cause"), [({"trusted": False}, "verify failed"), ({"first": "x"}, "answered 400")])
def test_a_failed_renewal_is_an_error(tmp_path, case, cause):
    with pytest.raises(CredentialsError, match=f"could not be renewed: .*{cause}") as refusal:
        renewed(tmp_path, **case)
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize("seconds", [600, None])
def test_an_id_token_is_sent_until_it_expires(tmp_path, seconds):
    token = jwt(seconds)

    assert asyncio.run(using(tmp_path, "oidc", {"id-token": token}).access()).authorization == f"Bearer {token}"
    with pytest.raises(CredentialsError, match="renewing needs refresh-token"):
        asyncio.run(using(tmp_path, "oidc", {"id-token": jwt(-1)}).access())


@pytest.mark.parametrize(("expiry", "sent"), [("2999-01-01T00:00:00Z", "old"), ("2000-01-01T00:00:00Z", "new")])
def test_gcloud_is_asked_once_its_token_has_expired(tmp_path, expiry, sent):
    answer = json.dumps({"credential": {"access_token": "new", "token_expiry": "2999-01-01T00:00:00Z"}})
    config = {"access-token": "old", "expiry": expiry, "cmd-path": "echo", "cmd-args": f"'{answer}'"}

    assert asyncio.run(using(tmp_path, "gcp", config).access()).authorization == f"Bearer {sent}"
