"""A kubeconfig's credential plugin, as real kubectl runs it and as we do."""

import asyncio
import json
import os
import pty
from pathlib import Path

import pytest

from kthena.api.problems import UserError
from kthena.client import exec_plugin
from kthena.client.credentials import Credentials
from kthena.sandbox.control_plane import ADMIN, CONTROLLER_USER
from kthena.testing import wait_for
from tests.support.kubeconfigs import Kubeconfigs

V1, BETA = "client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"
RECORD = 'echo "$KUBERNETES_EXEC_INFO" >> "$HOME/asked"'
HANG = 'sleep 100 & echo $$ $! > "$HOME/pids.new"; mv "$HOME/pids.new" "$HOME/pids"; wait'


@pytest.fixture
def files(sandbox, tmp_path, monkeypatch):
    return Kubeconfigs(sandbox, tmp_path, monkeypatch)


@pytest.fixture
def terminal():
    """Becomes standard input. Gives the end that the user types at."""
    keyboard, device = pty.openpty()
    before = os.dup(0)
    os.dup2(device, 0)
    yield keyboard
    os.dup2(before, 0)
    for each in (keyboard, device, before):
        os.close(each)


def plugin(files, script="", status=None, version=V1, **fields):
    """A user whose plugin is beside the default kubeconfig. It runs `script`, and then prints `status`."""
    status = {"token": files.tokens[CONTROLLER_USER]} if status is None else status
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    files.write(".kube/bin/login", f"#!/bin/sh\n{script}\ncat <<END\n{answer}\nEND\n").chmod(0o755)
    return {"exec": {"apiVersion": version, "command": "bin/login", "interactiveMode": "Never"} | fields}


def asked(files):
    return [json.loads(line) for line in (files.folder / "asked").read_text().splitlines() if line]


def test_a_relative_command_gets_its_arguments_its_env_and_the_cluster(files, monkeypatch, capfd):
    token = files.tokens[CONTROLLER_USER]
    monkeypatch.setenv("INHERITED", token[:3])
    monkeypatch.setenv("OWN", "overridden")
    fields = {"args": [token[3:6]], "env": [{"name": "OWN", "value": token[6:]}], "provideClusterInfo": True}
    user = plugin(files, f"{RECORD}; echo Open this page >&2", {"token": "$INHERITED$1$OWN"}, **fields)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    files.use(user, {"tls-server-name": "kubernetes", "extensions": [extension]})

    assert files.agreed_user()["username"] == CONTROLLER_USER
    theirs, ours = asked(files)
    assert ours == theirs and ours["spec"]["cluster"]["config"] == {"audience": "a"}
    assert capfd.readouterr().err == "Open this page\n"


def test_a_bare_command_is_found_on_our_path_and_may_give_a_certificate(files, monkeypatch):
    plane = files.box.plane
    status = {
        "clientCertificateData": plane.client_certificate.read_text(),
        "clientKeyData": plane.client_key.read_text(),
    }
    own_path = [{"name": "PATH", "value": os.environ["PATH"]}]
    files.use(plugin(files, RECORD, status, BETA, command="login", env=own_path, interactiveMode=None))
    monkeypatch.setenv("PATH", f"{files.folder}/.kube/bin:{os.environ['PATH']}")

    assert files.agreed_user()["username"] == "certificate-holder"
    assert asked(files) == [{"kind": "ExecCredential", "apiVersion": BETA, "spec": {"interactive": False}}] * 2


@pytest.mark.parametrize("user", [ADMIN, "certificate-holder"])
def test_it_is_not_run_beside_a_token_or_a_certificate(files, user):
    plane = files.box.plane
    certificate = {"client-certificate": str(plane.client_certificate), "client-key": str(plane.client_key)}
    files.use(plugin(files, RECORD) | ({"token": files.tokens[ADMIN]} if user == ADMIN else certificate))

    assert files.agreed_user()["username"] == user and not (files.folder / "asked").exists()


@pytest.mark.parametrize(("mode", "user"), [("IfAvailable", ADMIN), ("Always", ADMIN), ("Never", CONTROLLER_USER)])
def test_at_a_terminal_it_reads_what_is_typed_if_its_mode_allows(files, terminal, mode, user):
    status = {"token": f"${{typed:-{files.tokens[CONTROLLER_USER]}}}"}
    files.use(plugin(files, f"{RECORD}; read typed", status, interactiveMode=mode))
    os.write(terminal, f"{files.tokens[ADMIN]}\n".encode() * 2)

    assert json.loads(files.kubectl("auth", "whoami", stdin=0).stdout)["status"]["userInfo"]["username"] == user
    assert files.ours()[0]["username"] == user
    assert [each["spec"]["interactive"] for each in asked(files)] == [mode != "Never"] * 2


@pytest.mark.parametrize(
    ("fields", "theirs", "ours"),
    [
        ({"version": ""}, "apiVersion must be", f"use {V1}"),
        ({"apiVersion": BETA}, "plugin returned version", f"answered in {V1}"),
        ({"command": "no-such-login", "installHint": "Ask Ann."}, "Ask Ann.", "not found.*Ask Ann."),
        ({"script": "exit 3"}, "exit code 3", "exit code 3"),
        ({"script": "echo sesame; exit"}, "decoding stdout", "did not print an ExecCredential with a status, as JSON$"),
        ({"status": {}}, "didn't return a token", "neither a token nor a certificate"),
        ({"status": {"clientKeyData": "a"}}, "not both", "not both"),
    ],
)
def test_what_kubectl_refuses_is_refused(files, fields, theirs, ours):
    files.use(plugin(files, **fields))

    assert theirs in files.kubectl("auth", "whoami").stderr
    with pytest.raises(UserError, match=ours):
        files.ours()


@pytest.mark.parametrize(
    "fields",
    [
        {"interactiveMode": None},
        {"interactiveMode": "Always"},
        {"version": "client.authentication.k8s.io/v1alpha1"},
        {"command": ".kube/bin/login"},
        {"command": "login-elsewhere", "env": [{"name": "PATH", "value": ".kube/bin:/bin:/usr/bin"}]},
    ],
)
def test_a_plugin_that_only_kubectl_refuses_is_run(files, fields):
    files.use(plugin(files, **fields))
    (files.folder / ".kube/bin/login-elsewhere").symlink_to("login")

    assert files.ours()[0]["username"] == CONTROLLER_USER


def wait_until_killed(files):
    def is_running(pid):
        try:
            # An orphan stays as a zombie where no process 1 reaps it.
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    shell, child = (files.folder / "pids").read_text().split()
    wait_for(lambda: not is_running(shell) and not is_running(child), "the plugin and its child to end", 5)


@pytest.mark.parametrize("mode", ["Never", "Always"])
def test_a_time_out_kills_it_and_its_children(files, terminal, monkeypatch, mode):
    monkeypatch.setattr(exec_plugin, "_TIMEOUT_SECONDS" if mode == "Never" else "_INTERACTIVE_TIMEOUT_SECONDS", 0.5)
    files.use(plugin(files, HANG, interactiveMode=mode))

    with pytest.raises(UserError, match=r"gave no answer in 0\.5 s, and was killed"):
        files.ours()
    wait_until_killed(files)


def test_so_does_a_cancelled_command(files):
    async def interrupt():
        loading = asyncio.create_task(Credentials().access())
        await asyncio.to_thread(wait_for, (files.folder / "pids").exists, "the plugin to start", 30, 0.01)
        loading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await loading

    files.use(plugin(files, HANG))

    asyncio.run(interrupt())
    wait_until_killed(files)


@pytest.mark.parametrize("turns", range(2, 7))
def test_so_does_one_that_is_cancelled_while_the_plugin_starts(files, turns):
    async def interrupt():
        running = asyncio.create_task(exec_plugin.output_of("sh", ["-c", HANG]))
        for _ in range(turns):
            await asyncio.sleep(0)
        # asyncio takes several turns of the loop to hand over a process. This holds the loop between two of them.
        wait_for((files.folder / "pids").exists, "the plugin to start", 30, 0.01)
        running.cancel()
        await asyncio.wait([running], timeout=30)
        assert running.cancelled()

    asyncio.run(interrupt())
    wait_until_killed(files)
