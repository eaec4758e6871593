"""How the client proves who it is to a real API server, and how it checks who the server is."""

import asyncio
import base64
import json
import shutil
import sys
from datetime import UTC, datetime

import pytest

from kthena.client import credentials
from kthena.client.client import ApiError, Client
from kthena.client.credentials import Credentials, CredentialsError
from kthena.controller.certificates import generate
from kthena.sandbox.control_plane import ADMIN, CONTROLLER_USER
from tests.support.kubeconfigs import REVIEW
from tests.support.proxy import Proxy, Tunnel
from tests.support.site import kthena


async def who_am_i(client):
    answer = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", REVIEW)
    return answer["status"]["userInfo"]["username"]


def users(kubeconfig, *steps):
    """Who the server takes one client for, at first and after each step."""

    async def ask():
        async with Client(Credentials(kubeconfig and str(kubeconfig))) as client:
            found = [await who_am_i(client)]
            for step in steps:
                step()
                found.append(await who_am_i(client))
            return found

    return asyncio.run(ask())


def edited(sandbox, path, user=None, **cluster):
    config = json.loads(sandbox.kubeconfig.read_text())
    config["users"][0]["user"] = user or config["users"][0]["user"]
    merged = config["clusters"][0]["cluster"] | {key.replace("_", "-"): value for key, value in cluster.items()}
    config["clusters"][0]["cluster"] = {key: value for key, value in merged.items() if value}
    (path / "kubeconfig").write_text(json.dumps(config))
    return path / "kubeconfig"


def exec_plugin(tmp_path):
    """It prints the file `answer`, and fails when there is none."""
    script = "import sys; print(open(sys.argv[1]).read())"
    arguments = ["-c", script, str(tmp_path / "answer")]
    protocol = {"apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never"}
    return {"exec": protocol | {"command": sys.executable, "args": arguments}}


def answer(tmp_path, **status):
    credential = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}
    (tmp_path / "answer").write_text(json.dumps(credential))


def test_an_in_cluster_token_is_read_again_when_it_rotates(sandbox, tmp_path, monkeypatch):
    tokens = sandbox.plane.tokens
    shutil.copy(sandbox.plane.certificate, tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text("somewhere")
    (tmp_path / "token").write_text(tokens[CONTROLLER_USER])
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(credentials, "_REREAD_SECONDS", 0)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(sandbox.plane.port))

    assert users(None, lambda: (tmp_path / "token").write_text(tokens[ADMIN])) == [CONTROLLER_USER, ADMIN]


def test_an_exec_plugin_is_run_again_only_when_its_token_has_expired(sandbox, tmp_path):
    tokens, kubeconfig = sandbox.plane.tokens, edited(sandbox, tmp_path, exec_plugin(tmp_path))
    written = kubeconfig.read_text()
    answer(tmp_path, token=tokens[CONTROLLER_USER], expirationTimestamp="2000-01-01T00:00:00Z")

    def renew():
        answer(tmp_path, token=tokens[ADMIN], expirationTimestamp="2999-01-01T00:00:00Z")

    assert users(kubeconfig, renew, (tmp_path / "answer").unlink) == [CONTROLLER_USER, ADMIN, ADMIN]
    assert kubeconfig.read_text() == written


def test_a_failing_exec_plugin_is_an_error_and_never_an_anonymous_request(sandbox, tmp_path, capfd):
    kubeconfig = edited(sandbox, tmp_path, exec_plugin(tmp_path))
    with pytest.raises(CredentialsError, match=r"the credential plugin .* failed with exit code 1"):
        users(kubeconfig)
    assert "No such file" in capfd.readouterr().err

    answer(tmp_path, token=sandbox.plane.tokens[ADMIN], expirationTimestamp="2000-01-01T00:00:00Z")
    with pytest.raises(ApiError, match="the credential plugin"):
        users(kubeconfig, (tmp_path / "answer").unlink)


def test_a_401_loads_the_credentials_again_once(site, tmp_path):
    proxy, token = Proxy(site.box), tmp_path / "token"
    site.cleanup.callback(proxy.close)
    token.write_text("revoked")
    kubeconfig = proxy.kubeconfig(credentials={"tokenFile": str(token)})
    with pytest.raises(ApiError, match="Unauthorized"):
        users(kubeconfig)
    assert len(proxy.seen) == 2

    def rotate(seen):
        token.write_text(site.box.plane.tokens[ADMIN])

    proxy.decide = rotate
    assert users(kubeconfig) == [ADMIN]


@pytest.mark.parametrize("source", ["data", "files", "exec"])
def test_a_client_certificate(sandbox, tmp_path, source):
    files = {"client-certificate": sandbox.plane.client_certificate, "client-key": sandbox.plane.client_key}
    certificate, key = (path.read_text() for path in files.values())
    answer(tmp_path, clientCertificateData=certificate, clientKeyData=key)
    user = {
        "data": {f"{name}-data": base64.b64encode(path.read_bytes()).decode() for name, path in files.items()},
        "files": {name: str(path) for name, path in files.items()},
        "exec": exec_plugin(tmp_path),
    }[source]

    assert users(edited(sandbox, tmp_path, user)) == ["certificate-holder"]


def test_a_proxy_from_the_kubeconfig(site, tmp_path):
    tunnel = Tunnel(site.box)
    site.cleanup.callback(tunnel.close)

    assert users(edited(site.box, tmp_path, proxy_url=tunnel.url)) == [ADMIN]
    assert tunnel.asked == [["CONNECT", f"127.0.0.1:{site.box.plane.port}"]]


@pytest.mark.parametrize(
    ("host", "no_proxy", "proxied"), [("k8s.test", "", True), ("k8s.test", ".test", False), ("127.0.0.1", "", False)]
)
def test_a_proxy_from_the_environment_is_chosen_as_kubectl_does(
    sandbox, tmp_path, monkeypatch, host, no_proxy, proxied
):
    for name, value in (("https_proxy", "http://127.0.0.1:1"), ("no_proxy", no_proxy)):
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)

    access = asyncio.run(Credentials(str(edited(sandbox, tmp_path, server=f"https://{host}:6443"))).access())

    assert access.proxy == ("http://127.0.0.1:1" if proxied else None)


def test_the_server_is_verified_unless_the_kubeconfig_says_not_to(sandbox, tmp_path):
    (tmp_path / "other.crt").write_bytes(generate("other", datetime.now(UTC))[0])
    for cluster in (
        {"certificate_authority": None},
        {"certificate_authority": str(tmp_path / "other.crt")},
        {"tls_server_name": "other"},
    ):
        with pytest.raises(ApiError, match="certificate verify failed"):
            users(edited(sandbox, tmp_path, **cluster))

    assert users(edited(sandbox, tmp_path, certificate_authority=None, insecure_skip_tls_verify=True)) == [ADMIN]


def test_a_bad_kubeconfig_is_a_short_message_that_quotes_no_token(tmp_path):
    (tmp_path / "broken").write_text("users: [{user: {token: sesame\n")

    results = [kthena("run", "--kubeconfig", tmp_path / name) for name in ("broken", "absent")]

    assert [(each.returncode, len(each.stderr.splitlines())) for each in results] == [(1, 1)] * 2
    assert "not valid YAML" in results[0].stderr and "sesame" not in results[0].stderr
    assert "no kubeconfig at" in results[1].stderr
