"""`kthena sandbox` with simulated nodes, driven by kubectl as its page says."""

import json
import os
import subprocess

import pytest

from kthena.sandbox.nodes import BEHAVIOUR
from kthena.sandbox.processes import kthena_command
from kthena.testing import wait_for
from tests.support.specs import plugin, role, serving, template

# One worker runs them all, so that they share the sandbox.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("command")]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    env = os.environ | {"KUBECACHEDIR": str(tmp_path_factory.mktemp("kubectl"))}

    def kubectl(arguments, manifest=None, *, check=True):
        command = ["sh", "-ec", f"{exports}kubectl {arguments}"]
        done = subprocess.run(command, input=json.dumps(manifest), env=env, capture_output=True, text=True)
        assert (done.returncode == 0) == check, done.stderr
        return done.stdout if check else done.stderr

    with subprocess.Popen(kthena_command("sandbox"), stdout=subprocess.PIPE, text=True) as sandbox:
        try:
            exports = sandbox.stdout.readline() + sandbox.stdout.readline()
            assert exports.startswith("export KUBECONFIG=")
            yield kubectl
        finally:
            sandbox.terminate()


@pytest.fixture(scope="module", autouse=True)
def stranded(kubectl):
    """A pod whose node is then deleted. It is made first, since Kubernetes takes a minute to collect it."""
    up(kubectl, serving(name="stranded"))
    found = pod(kubectl, "stranded-0-server-0-0")
    kubectl(f"delete node {found['spec']['nodeName']}")
    return found


def up(kubectl, manifest):
    kubectl("apply -f -", manifest)
    kubectl(f"wait --for=condition=Ready modelserving/{manifest['metadata']['name']} --timeout=60s")


def pod(kubectl, name):
    return json.loads(kubectl(f"get pod {name} --ignore-not-found -o json") or "{}")


def replacement(kubectl, old, timeout=30):
    def new():
        found = pod(kubectl, old["metadata"]["name"])
        return found and found["metadata"]["uid"] != old["metadata"]["uid"] and found["spec"].get("nodeName") and found

    return wait_for(new, "a new pod", timeout, every=0.5)


def test_a_server_dry_run_refuses_a_misspelt_plugin(kubectl):
    refusal = kubectl("apply --dry-run=server -f -", serving(plugins=[plugin("gpu-shapeing")]), check=False)

    assert "did you mean 'gpu-shaping'" in refusal
    assert "created (server dry run)" in kubectl("apply --dry-run=server -f -", serving())


def test_an_annotation_crashes_a_pod_and_it_is_rebuilt(kubectl):
    up(kubectl, serving(name="rebuilt"))
    before = pod(kubectl, "rebuilt-0-server-0-0")

    kubectl(f"annotate pod rebuilt-0-server-0-0 {BEHAVIOUR}=crash")

    assert replacement(kubectl, before)
    assert "container main exited with code 1" in wait_for(
        lambda: kubectl("get events --field-selector reason=PodFailed")
    )


def test_without_the_annotation_the_container_restarts(kubectl):
    up(kubectl, serving(name="kept", recoveryPolicy="None"))

    for restarts in (1, 2):
        kubectl(f"annotate pod kept-0-server-0-0 {BEHAVIOUR}=crash")
        kubectl("wait --for=condition=PodsHealthy=False modelserving/kept")
        kubectl(f"annotate pod kept-0-server-0-0 {BEHAVIOUR}-")
        kubectl("wait --for=condition=Ready modelserving/kept")
        assert pod(kubectl, "kept-0-server-0-0")["status"]["containerStatuses"][0]["restartCount"] == restarts


def test_in_a_template_the_annotation_crashes_every_pod(kubectl):
    kubectl("apply -f -", serving(role(pod=template(behaviour="crash")), name="looping"))

    first = wait_for(lambda: pod(kubectl, "looping-0-server-0-0"), every=0.2)

    assert replacement(kubectl, replacement(kubectl, first))
    kubectl("delete modelserving looping")


def test_a_pod_on_a_deleted_node_is_collected_and_comes_back_elsewhere(kubectl, stranded):
    assert replacement(kubectl, stranded, timeout=120)["spec"]["nodeName"] != stranded["spec"]["nodeName"]
