"""The product as people get it: built, installed in a fresh environment, and run outside the checkout."""

import os
import pty
import signal
import subprocess
import sys
import venv
from contextlib import suppress

import pytest
import rattler
import yaml

from kthena.api.problems import UserError
from kthena.sandbox.binaries import find_binaries
from kthena.sandbox.control_plane import CONTROLLER_USER
from kthena.sandbox.processes import Process, kthena_command
from kthena.testing import wait_for
from tests.support.programs import build_wheel, copy_source, processes_in, run
from tests.support.specs import role, serving, template


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = copy_source(tmp_path_factory.mktemp("source"))
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m."],
    ):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def fresh(source, tmp_path_factory):
    """The `bin` of a new environment that has the wheel and its dependencies, and nothing else."""
    folder = tmp_path_factory.mktemp("fresh")
    venv.create(folder / "venv", symlinks=True)
    pip_install(folder / "venv" / "bin", build_wheel(source, folder))
    return folder / "venv" / "bin"


def pip_install(environment, *arguments):
    run(sys.executable, "-m", "pip", "--python", environment / "python", "install", "--no-compile", *arguments)


@pytest.mark.slow
def test_a_new_plugin_beside_the_wheel_shapes_pods_under_the_stock_controller(fresh, site, tmp_path):
    run(fresh / "kthena", "new-plugin", "chatty", cwd=tmp_path)
    pip_install(fresh, tmp_path / "chatty")
    site.stop_controller()
    command = [fresh / "kthena", "run", "--kubeconfig", site.box.plane.kubeconfig(CONTROLLER_USER)]
    site.cleanup.callback(Process("fresh", command, tmp_path).stop)
    manifest = yaml.safe_load((tmp_path / "chatty" / "example.yaml").read_text())

    site.up(manifest)

    level = manifest["spec"]["plugins"][0]["config"]["logLevel"]
    shaped = [
        pod["spec"]["containers"][0]["env"][-1]["value"] for pod in site.pods(manifest["metadata"]["name"]).values()
    ]
    assert shaped and set(shaped) == {level}
    assert len(list(fresh.parent.glob("lib/*/site-packages/kthena/py.typed"))) == 1


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel_when_piped_and_from_a_git_url_on_a_terminal(fresh, source, tmp_path):
    with subprocess.Popen([fresh / "kthena", "demo"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as piped:
        pip_install(fresh, "--no-deps", "--target", tmp_path / "from-git", f"git+{source.as_uri()}")
        pod = template("app[bold]:v1")
        (tmp_path / "own.yaml").write_text(yaml.safe_dump(serving(role(workers=1, pod=pod), replicas=2, name="mine")))
        from_git = os.environ | {"PYTHONPATH": str(tmp_path / "from-git"), "TERM": "xterm", "COLUMNS": "150"}
        screen, code = on_a_terminal([fresh / "python", "-m", "kthena", "demo", "own.yaml"], cwd=tmp_path, env=from_git)
        lines = piped.stdout.read()

    assert piped.returncode == 0 and "\x1b" not in lines, lines
    for claim in (
        "Rebuilt 2 of 9 pods",
        "Rolled out: 9 pods",
        "traffic went 0% ->",
        "rolled back",
        "All of it happened",
    ):
        assert claim in lines, lines
    assert code == 0 and "\x1b[" in screen, screen
    assert "mine-1-server-0-1" in screen and "app[bold]:v1-next" in screen and "All of it happened" in screen


def on_a_terminal(command, **options):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, **options) as process, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        # Linux reports the other end's closing as an error.
        with suppress(OSError):
            while chunk := terminal.read(65536):
                shown += chunk
    return shown.decode(), process.returncode


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_sandbox_leaves_nothing_behind_after_ctrl_c_or_sigterm(tmp_path):
    folders = {signal.SIGINT: tmp_path / "interrupted", signal.SIGTERM: tmp_path / "terminated"}
    boxes = {}
    for each, folder in folders.items():
        folder.mkdir()
        env = os.environ | {"TMPDIR": str(folder)}
        boxes[each] = subprocess.Popen(kthena_command("sandbox"), env=env, stdout=subprocess.PIPE, text=True)
    try:
        # One while it is still starting, and one when it is ready.
        wait_for(lambda: list(folders[signal.SIGTERM].glob("*/kube-apiserver.log")), "the API server to be started")
        boxes[signal.SIGTERM].send_signal(signal.SIGTERM)
        assert boxes[signal.SIGINT].stdout.readline().startswith("export KUBECONFIG=")
        assert len(processes_in(folders[signal.SIGINT])) >= 5
        boxes[signal.SIGINT].send_signal(signal.SIGINT)

        assert [box.wait(30) for box in boxes.values()] == [0, 0]
    finally:
        for box in boxes.values():
            box.kill()
            box.communicate()
    wait_for(lambda: not any(map(processes_in, folders.values())), "every process to end", timeout=5)
    assert [list(folder.iterdir()) for folder in folders.values()] == [[], []]


def test_programs_in_kubebuilder_assets_come_first(monkeypatch, tmp_path):
    (tmp_path / "etcd").touch()
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(tmp_path))

    found = find_binaries()

    assert found["etcd"] == tmp_path / "etcd" and found["kube-apiserver"].is_file()


def test_a_platform_without_the_binaries_is_told_what_to_do(monkeypatch, tmp_path):
    async def unsolvable(*_, **__):
        raise rattler.exceptions.SolverError("no candidates")

    monkeypatch.setattr(rattler, "solve", unsolvable)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)

    advice = r"has no kubernetes-server 1\.34.* for .* Run this on Linux.* set KUBEBUILDER_ASSETS"
    with pytest.raises(UserError, match=advice):
        find_binaries()
