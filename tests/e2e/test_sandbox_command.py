"""`kthena sandbox --real` as a user runs it, and what it leaves of itself."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from kthena.api.problems import UserError
from kthena.client.client import ApiError
from kthena.sandbox.binaries import find_binaries
from kthena.sandbox.processes import free_port, kthena_command
from kthena.sandbox.real.images import add_busybox, write_image
from kthena.sandbox.real.programs import fetched_programs, host_programs
from kthena.testing import wait_for
from tests.e2e.real_site import STAY, pod_of, shell
from tests.support.programs import PROJECT, processes_in, run
from tests.support.specs import role, serving

# What a kubelet or containerd sets or makes when nothing stops it.
KERNEL_SETTINGS = ("vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops")
KERNEL_SETTINGS += ("kernel/keys/root_maxkeys", "kernel/hostname", "net/ipv4/ip_forward")
FOLDERS = ("/var/lib/kubelet", "/var/lib/cni", "/var/log/pods", "/run/containerd", "/opt/containerd", "/etc/cni")
FOLDERS += ("/usr/libexec/kubernetes",)
(FROM_THE_DOCS,) = re.findall(r"```sh\n(kubectl .*?)```", (PROJECT / "docs/sandbox.md").read_text(), re.DOTALL)
WITH_MY_IMAGE = """
kubectl apply -f - > /dev/null
kubectl wait --for=condition=Ready modelserving/llm --timeout=2m > /dev/null
kubectl logs llm-0-server-0-0
"""


def host():
    cgroups = [path for path in Path("/sys/fs/cgroup").glob("**/") if re.search("kubepods|[0-9a-f]{64}$", path.name)]
    return {
        "settings": [Path("/proc/sys", name).read_text() for name in KERNEL_SETTINGS],
        "folders": [
            path for folder in map(Path, FOLDERS) if folder.exists() for path in (folder, *sorted(folder.iterdir()))
        ],
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "interfaces": socket.if_nameindex(),
        "cgroups": cgroups,
    }


def user_namespaces():
    """Of each process that has not ended."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cmdline").read_bytes():
                found[process.name] = os.readlink(process / "ns/user")
    return found


@pytest.fixture
def fetched():
    """So that no command waits for a download."""
    fetched_programs()
    find_binaries()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.usefixtures("fetched")
def test_it_works_from_outside_changes_nothing_and_leaves_nothing(tmp_path, ending):
    def fill(files):
        add_busybox(files, host_programs()["busybox"])

    image = write_image(tmp_path / "mine.tar", "example.com/mine:1", fill, {"Env": ["PATH=/bin"]})
    gpus = {"limits": {"nvidia.com/gpu": 8}}
    manifest = serving(role(pod=pod_of(shell(f"echo mine; {STAY}", image="example.com/mine:1", resources=gpus))))
    (folder := tmp_path / "tmp").mkdir()
    before, env = host(), os.environ | {"TMPDIR": str(folder), "KUBECACHEDIR": str(tmp_path)}
    # Nothing listens there. A user's proxy must not apply between the API server and the kubelet.
    env |= {"HTTPS_PROXY": f"http://127.0.0.1:{free_port()}", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    command = kthena_command("sandbox", "--real", "--image", image.name)

    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as sandbox:
        try:
            exports = "".join(sandbox.stdout.readline() for _ in range(3))
            assert exports.startswith("export KUBECONFIG=")
            script = exports + FROM_THE_DOCS + WITH_MY_IMAGE
            shown = run("sh", "-ec", script, input=json.dumps(manifest), env=env, cwd=PROJECT)
            running = user_namespaces()
            (theirs,) = {running.get(pid) for pid in processes_in(folder)} - {running[str(os.getpid())], None}
            during = host()
            sandbox.send_signal(ending)
            code = sandbox.wait(30)
        finally:
            sandbox.kill()

    assert re.search(r"hello from hello-0-server-0-0\nhello from hello-[01]-server-0-0\nmine\n$", shown)
    assert list(running.values()).count(theirs) > 10
    if ending == signal.SIGKILL:
        wait_for(lambda: theirs not in user_namespaces().values(), "the processes to end", timeout=10)
    else:
        assert code == 0 and not list(folder.iterdir()) and theirs not in user_namespaces().values()
    wait_for(lambda: not processes_in(folder), "every process to end", timeout=10)
    assert before == during == host()


@pytest.mark.usefixtures("fetched")
@pytest.mark.parametrize(("started", "ending"), [("namespaces", signal.SIGINT), ("containerd", signal.SIGTERM)])
def test_a_signal_while_it_starts_leaves_nothing(tmp_path, started, ending):
    with subprocess.Popen(kthena_command("sandbox", "--real"), env=os.environ | {"TMPDIR": str(tmp_path)}) as sandbox:
        try:
            wait_for(lambda: list(tmp_path.glob(f"*/{started}.log")), f"{started} to be started")
            sandbox.send_signal(ending)
            assert sandbox.wait(30) == 0
        finally:
            sandbox.kill()

    wait_for(lambda: not processes_in(tmp_path), "every process to end", timeout=10)
    assert not list(tmp_path.iterdir())


def test_a_pod_can_read_the_hosts_files_but_not_change_them_nor_be_privileged(site, tmp_path):
    (tmp_path / "weights").write_text("42\n")
    if os.geteuid() == 0:
        # As a home folder is for someone who uses sudo.
        os.chown(tmp_path, 1234, 1234)
    volume = {"name": "host", "hostPath": {"path": str(tmp_path)}}
    site.up(serving(role(pod=pod_of(shell(volumeMounts=[{"name": "host", "mountPath": "/host"}]), volumes=[volume]))))

    shown = site.run_in("llm-0-server-0-0", "cat /host/weights; touch /host/new 2>&1 || true")

    assert shown == "42\ntouch: /host/new: Read-only file system\n"
    privileged = pod_of(shell(securityContext={"privileged": True}))
    with pytest.raises(ApiError, match="disallowed by cluster policy"):
        site.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "privileged"}, **privileged})


def test_a_file_that_is_no_image_and_a_pod_with_no_log_are_named(real_sandbox, tmp_path):
    (tmp_path / "notes.tar").write_text("not an archive")

    with pytest.raises(UserError, match=r"notes\.tar: is not an uncompressed tar file"):
        real_sandbox.load_image(tmp_path / "notes.tar")
    with pytest.raises(UserError, match=r"absent\.tar: No such file"):
        real_sandbox.load_image(tmp_path / "absent.tar")
    with pytest.raises(LookupError, match='"nobody" not found'):
        real_sandbox.logs("nobody")


def test_without_the_right_to_make_namespaces_it_says_what_it_needs():
    # The limit is that of a user namespace made for this test, and not the host's.
    denied = 'echo 0 > /proc/sys/user/max_user_namespaces; exec "$@"'
    command = ["unshare", "--map-root-user", "sh", "-c", denied, "sh", *kthena_command("sandbox", "--real")]

    done = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "unshare failed" in done.stderr and "It needs the right to create user namespaces" in done.stderr
