"""Each kubeconfig is given to real kubectl and to our client, and both ask a real API server who they are."""

import asyncio
import base64
import json

import pytest

from kthena.api.problems import UserError
from kthena.client import credentials
from kthena.client.credentials import Credentials
from kthena.sandbox.control_plane import ADMIN, CONTROLLER_USER
from tests.support.kubeconfigs import Kubeconfigs
from tests.support.proxy import Proxy


@pytest.fixture
def files(sandbox, tmp_path, monkeypatch):
    return Kubeconfigs(sandbox, tmp_path, monkeypatch)


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


def test_the_first_current_context_wins_and_empty_and_missing_files_are_skipped(files):
    files.write("empty", "")
    files.write("comment", "# nothing\n")
    files.write("dated", "contexts: [{name: 2026-01-01, context: {}}]")
    files.write("unset", {"current-context": "", "clusters": None})
    files.write("dev", files.config({"token": files.tokens[CONTROLLER_USER]}, name="dev", namespace="team"))
    files.write("prod", json.dumps(files.config(name="prod"), indent="\t"))
    files.search("missing", "", "empty", "comment", "dated", "unset", "dev", "prod", "dev")

    assert (files.agreed_user()["username"], files.agreed_namespace()) == (CONTROLLER_USER, "team")
    assert (files.agreed_user(context="prod")["username"], files.agreed_namespace(context="prod")) == (ADMIN, "default")
    assert files.agreed_user(kubeconfig="prod")["username"] == ADMIN


def test_the_first_entry_of_a_name_wins_whole(files):
    files.write("first", files.config())
    files.write("second", files.config({"as": "somebody"}, {"tls-server-name": "wrong"}, namespace="other"))
    files.search("first", "second")

    assert (files.agreed_user()["username"], files.agreed_namespace()) == (ADMIN, "default")


def test_a_relative_path_starts_at_its_own_files_folder(files):
    config = files.config({"tokenFile": "../secrets/token"}, {"certificate-authority": "ca.crt"})
    files.write("a/config", {key: config[key] for key in ("current-context", "contexts")})
    files.write("b/config", {"clusters": config["clusters"]})
    files.write("b/ca.crt", files.box.plane.certificate.read_text())
    # The folder is the link's, not its target's.
    (files.folder / "c/d").mkdir(parents=True)
    (files.folder / "c/d/config").symlink_to(files.write("target", {"users": config["users"]}))
    files.write("c/secrets/token", files.tokens[CONTROLLER_USER] + "\n")
    files.search("a/config", "b/config", "c/d/config")

    assert files.agreed_user()["username"] == CONTROLLER_USER


def test_impersonation(files):
    extra = {"example.com/scopes": ["view", "edit"], "a b%": ["c"]}
    files.use(
        {"token": files.tokens[ADMIN], "as": "ann", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": extra}
    )

    groups = ["a", "b", "system:authenticated"]
    assert files.agreed_user() == {"username": "ann", "uid": "7", "groups": groups, "extra": extra}


@pytest.mark.parametrize(("file", "user"), [("token", CONTROLLER_USER), ("missing", ADMIN)])
def test_a_token_file_wins_over_a_token_while_it_can_be_read(files, file, user):
    files.write(".kube/token", files.tokens[CONTROLLER_USER])
    files.use({"token": files.tokens[ADMIN], "tokenFile": file})

    assert files.agreed_user()["username"] == user


def test_data_and_files_can_be_mixed(files):
    plane = files.box.plane
    files.use(
        {"client-certificate-data": encoded(plane.client_certificate), "client-key": str(plane.client_key)},
        {"certificate-authority": "", "certificate-authority-data": encoded(plane.certificate)},
    )

    assert files.agreed_user()["username"] == "certificate-holder"


def test_the_tls_server_name_is_checked_even_when_the_server_is_overridden(files):
    files.use(cluster={"tls-server-name": "kubernetes.default"})
    assert files.agreed_user()["username"] == ADMIN

    files.use(cluster={"tls-server-name": "wrong"})
    assert "not wrong" in files.kubectl("auth", "whoami").stderr
    with pytest.raises(UserError, match="not valid for 'wrong'"):
        files.ours()
    with pytest.raises(UserError, match="not valid for 'wrong'"):
        files.ours(server=files.box.plane.server)


@pytest.mark.parametrize("server", ["http://{}/k8s/clusters/c-1/?dropped", "{}"], ids=["a path", "no scheme"])
def test_requests_go_to_the_same_address(files, server):
    proxy = Proxy(files.box)
    proxy.decide = lambda seen: 403
    files.use(cluster={"server": server.format(f"127.0.0.1:{proxy.port}")})
    try:
        files.kubectl("auth", "whoami")
        with pytest.raises(UserError, match="injected"):
            files.ours()
    finally:
        proxy.close()

    theirs, *_, ours = (each for each in proxy.seen if each.method == "POST")
    assert (ours.path, ours.query) == (theirs.path, {})
    assert ours.path.startswith("/k8s/clusters/c-1/apis/" if "k8s" in server else "/apis/")


@pytest.mark.parametrize(
    ("user", "cluster", "theirs", "ours"),
    [
        ({}, {"certificate-authority": "missing"}, "unable to read", r"No such file.*\.kube/missing"),
        ({"client-certificate-data": "YQ=="}, {}, "must be specified", "must be a pair"),
        ({"client-key-data": "sesame!"}, {}, "illegal base64", r"users\.0\.user\.client-key-data: .*base64"),
        ({"token": "sesame", "as-groups": ["a"]}, {}, "without impersonating", "need `as`"),
        ({"token": ["sesame"]}, {}, "cannot unmarshal", r"users\.0\.user\.token: .*string"),
        ({"token": "sesame\nopen"}, {}, "invalid header field", "holds a line break"),
        ({"tokenFile": "missing"}, {}, "no such file", "No such file"),
        ({"auth-provider": {"name": "azure"}}, {}, "has been removed", "'azure' is not supported; use an exec"),
    ],
)
def test_what_kubectl_refuses_is_refused(files, user, cluster, theirs, ours):
    files.use(user, cluster)

    assert theirs in files.kubectl("auth", "whoami").stderr
    with pytest.raises(UserError, match=ours) as refusal:
        files.ours()
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize(
    ("edit", "where", "ours"),
    [
        ({}, {"kubeconfig": "missing"}, "no kubeconfig at missing"),
        ({}, {"context": "other"}, "no context 'other'"),
        ({"current-context": ""}, {}, "no current-context"),
        ({"clusters": []}, {}, "the cluster 'one'"),
    ],
)
def test_a_name_that_leads_nowhere_is_an_error(files, edit, where, ours):
    files.write(".kube/config", files.config() | edit)

    # Not `whoami`, for which kubectl would fall back on a server of its own choice.
    assert files.kubectl("config", "view", "--minify", **where).returncode
    with pytest.raises(UserError, match=ours):
        files.ours(**where)


def test_a_socks_proxy_is_refused_with_a_way_out(files):
    files.use(cluster={"proxy-url": f"socks5://127.0.0.1:{files.box.plane.port}"})

    with pytest.raises(UserError, match="for SOCKS, go through `kubectl proxy`"):
        files.ours()


def test_what_kubectl_refuses_is_taken_where_its_meaning_is_clear(files):
    plane, token = files.box.plane, {"token": files.tokens[ADMIN]}
    both = files.write("both.pem", plane.client_certificate.read_text() + plane.client_key.read_text())
    for user, cluster, name in (
        (token, {"certificate-authority": "missing", "certificate-authority-data": encoded(plane.certificate)}, ADMIN),
        (token, {"insecure-skip-tls-verify": "true"}, ADMIN),
        (token | {"username": "a", "password": 1234}, {}, ADMIN),
        ({"client-certificate": str(both), "auth-provider": {"name": "azure"}}, {}, "certificate-holder"),
    ):
        config = files.config(user, cluster)
        config["users"] += [{"name": each, "user": {"client-key-data": "<key>"}} for each in ("one", "unused")]
        files.write(".kube/config", config)

        assert files.ours()[0]["username"] == name


def test_paths_may_start_at_home_and_the_flag_takes_a_list_that_names_one_context(files):
    files.write("dev", files.config({"token": files.tokens[CONTROLLER_USER]}, name="dev"))
    files.write("prod", files.config(name="prod"))
    files.write("unset", files.config(name="prod") | {"current-context": ""})
    files.search("~/dev")

    assert files.ours()[0]["username"] == files.ours("unset:~/dev")[0]["username"] == CONTROLLER_USER
    assert files.ours("dev:prod", "prod")[0]["username"] == ADMIN
    with pytest.raises(UserError, match="differ in their current-context; pass --context"):
        files.ours("dev:prod")


@pytest.mark.parametrize(("server", "is_sent"), [("http://k8s.test", True), ("k8s.test", False), ("127.0.0.1", True)])
def test_a_token_crosses_a_network_in_plain_text_only_where_the_address_says_so(files, server, is_sent):
    files.use(cluster={"server": server})

    # This makes no request.
    assert bool(asyncio.run(Credentials().access()).authorization) == is_sent


def test_a_running_process_takes_up_a_new_token_but_stays_on_its_cluster(files, monkeypatch):
    monkeypatch.setattr(credentials, "_REREAD_SECONDS", 0)
    running, elsewhere = Credentials(), {"server": files.box.plane.server + "/elsewhere"}

    def access():
        found = asyncio.run(running.access())
        return found.server, found.authorization

    files.search("prod", "dev")
    files.write("dev", files.config({"token": "first"}, name="dev"))
    assert access() == (files.box.plane.server, "Bearer first")

    files.write("dev", files.config({"token": "second"}, name="dev"))
    files.write("prod", files.config({"token": "prod"}, elsewhere, name="prod"))
    assert access() == (files.box.plane.server, "Bearer second")

    no_user = files.config(name="dev") | {"users": []}
    for content in (files.config({"token": "third"}, elsewhere, name="dev"), "half: [written", no_user):
        files.write("dev", content)
        assert access() == (files.box.plane.server, "Bearer second")
