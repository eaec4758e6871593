"""The example plugins, installed with pip and found through their entry points."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from kthena import Label
from kthena.k8s.kinds import POD
from tests.support.site import POD_GROUP, Site, kthena
from tests.support.specs import plugin, role, serving, template

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parent.parent / "examples" / "plugins"
_PYTHONPATH = os.environ.get("PYTHONPATH")
HOOKS = {
    "free-nodes-first": "deletion_cost",
    "model-cache": "on_pod_create",
    "prometheus-gate": "check_rollout",
    "readable-revisions": "revision_hash",
    "rollback-chat": "on_event",
    "service-registry": "on_pod_drain",
    "warm-up": "on_pod_ready",
    "yunikorn-gang": "podgroup_strategy",
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with a copy of the examples in `source`, installed into `target`."""
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(FOLDER, folder / "source", ignore=shutil.ignore_patterns("build", "*.egg-info", "__pycache__"))
    packages = [each.parent for each in (folder / "source").glob("*/pyproject.toml")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    pip += ["--no-compile", f"--target={folder / 'target'}"]
    halves = [subprocess.Popen([*pip, *packages[start::2]]) for start in (0, 1)]
    assert [half.wait() for half in halves] == [0, 0]
    # From here on, only the installed modules can be imported.
    for module in (folder / "source").glob("*/kthena_*.py"):
        module.unlink()
    return folder


def environment(installed):
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(installed / "target"), _PYTHONPATH]))}


def test_each_loads_from_its_own_distribution_and_uses_only_the_public_api(installed):
    listed = json.loads(kthena("plugins", "-o", "json", env=environment(installed)).stdout)
    found = {each["name"]: each for each in listed if each["distribution"] == f"kthena-{each['name']}"}

    assert found.keys() == HOOKS.keys() == {each.parent.name for each in FOLDER.glob("*/pyproject.toml")}
    for name, hook in HOOKS.items():
        assert (found[name]["error"], hook in found[name]["hooks"]) == (None, True)
        assert f"[{name}]({name}) | `{hook}`" in (FOLDER / "README.md").read_text()
        source = next((FOLDER / name).glob("kthena_*.py")).read_text()
        assert set(re.findall(r"^(?:from|import) (kthena\S*)", source, re.MULTILINE)) == {"kthena"}


@pytest.fixture(scope="module", autouse=True)
def own_tests(installed):
    """Runs beside this module's other tests, which mostly wait."""
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:hypothesispytest"]
    with (
        (installed / "pytest.log").open("w") as log,
        subprocess.Popen(command, cwd=installed / "source", env=environment(installed), stdout=log, stderr=log) as run,
    ):
        yield run


class StandIn(BaseHTTPRequestHandler):
    """An engine, a registry, a chat and a Prometheus server, which looks a value up by the revision's name."""

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.registered.add(self.path.removeprefix("/registry/"))
        self.send_response(204)
        self.end_headers()

    def do_DELETE(self):
        self.server.registered.discard(self.path.removeprefix("/registry/"))
        self.send_response(204)
        self.end_headers()

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status, answer = self.server.engine_status, {}
        if self.path == "/api/v1/query":
            revision = re.fullmatch(r'errors\{revision="(.+)-\w+"\}', parse_qs(body)["query"][0])[1]
            series = [{"value": [0, value]} for value in self.server.errors[revision]]
            status = 200 if self.headers["Authorization"] == "Bearer from-a-file" else 401
            answer = {"data": {"resultType": "vector", "result": series}}
        elif self.path == "/chat":
            status = 200
            self.server.posts.append(json.loads(body)["text"])
        elif status == 200:
            self.server.warmed.append(json.loads(body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def stand_in(sandbox, installed):
    """The server. While it is up, the controller is one that has the examples installed."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.engine_status, server.warmed, server.errors = 503, [], {}
        server.registered, server.posts = set(), []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        (installed / "token").write_text("from-a-file\n")
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "prometheus-gate": {"settings": {"url": url, "token": {"fromFile": "token"}}},
            "service-registry": {"settings": {"url": f"{url}/registry"}},
            "rollback-chat": {"settings": {"url": f"{url}/chat"}},
        }
        (installed / "settings.json").write_text(json.dumps(settings))
        keeper = Site(sandbox)
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PYTHONPATH", environment(installed)["PYTHONPATH"])
                keeper.start_controller(f"--plugin-settings={installed / 'settings.json'}")
            yield server
        finally:
            keeper.close()
            server.shutdown()


def bind(site, pod, node):
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": node}}
    site.api.run(site.api.client.request("POST", f"{POD.path(site.namespace, pod)}/binding", binding))


def test_the_five_hooks_work_together_in_the_controller(stand_in, site):
    chain = [
        plugin("model-cache", hostPath="/mnt/models"),
        plugin("warm-up", port=stand_in.server_port, body={"prompt": "Hi"}),
        plugin("free-nodes-first"),
        plugin("yunikorn-gang", queue="root.inference"),
        plugin("readable-revisions"),
    ]
    engine = template("engine:v0.11.0", resources={"limits": {"nvidia.com/gpu": 2}})
    site.apply(serving(role(pod=engine), replicas=3, schedulerName="yunikorn", plugins=chain))

    site.until(lambda: len(site.pods()) == 3, "the pods")
    pod = site.pods()["llm-0-server-0-0"]
    assert pod["spec"]["volumes"][0]["hostPath"]["path"] == "/mnt/models"
    assert pod["metadata"]["annotations"]["yunikorn.apache.org/task-group-name"] == "server-entry"
    assert pod["metadata"]["labels"][Label.REVISION].startswith("v0-11-0-")
    assert site.list(POD_GROUP) == []

    # The sandbox has no scheduler of that name.
    for name, node in zip(site.pods(), (0, 1, 0), strict=True):
        bind(site, name, f"gpu-node-{node}")
    failure = site.condition("Reconciled", False, "PluginFailed")
    assert "plugin 'warm-up' failed in on_pod_ready" in failure["message"] and "status 503" in failure["message"]
    assert site.status()["availableReplicas"] == 0
    stand_in.engine_status = 200
    site.available()
    assert stand_in.warmed == [{"prompt": "Hi"}] * 3

    site.scale(2)
    site.available()
    assert site.groups() == [0, 2]


def test_a_prometheus_query_gates_each_stage_of_a_progressive_rollout(stand_in, site):
    stand_in.errors = {"good": ["0.001"], "idle": [], "bad": ["0.001", "0.5"]}
    chain = [
        plugin("progressive-rollout", stepPercent=50, drainSeconds=0),
        plugin("prometheus-gate", query='errors{revision="$revision"}', max=0.01),
        plugin("rollback-chat"),
        plugin("readable-revisions"),
    ]

    def deploy(tag):
        site.apply(serving(role(pod=template(f"engine:{tag}")), replicas=2, plugins=chain))

    def images():
        return sorted(image.removeprefix("engine:") for image in site.images().values())

    deploy("first")
    site.available()
    deploy("good")
    site.available()
    site.condition("RolledOut", True)
    assert images() == ["good", "good"]
    proven = site.uids()

    deploy("idle")
    site.until(lambda: "no data yet" in site.condition("RolledOut", "Unknown", "Checking")["message"], "the query")
    assert images() == ["good", "good", "idle"]

    deploy("bad")
    assert "gave 0.5, above the maximum of 0.01" in site.condition("RolledOut", False, "RolledBack")["message"]
    site.until(lambda: site.uids() == proven, "only the proven pods to be left")
    site.until(lambda: stand_in.posts, "the chat post")
    site.settled()
    (post,) = stand_in.posts
    assert re.match(rf"{site.namespace}/llm: revision bad-\w+ was rolled back to good-\w+: .* gave 0.5", post)


def test_a_registry_follows_the_pods_through_a_drain_and_a_loss(stand_in, site):
    def deploy(replicas, settle):
        site.apply(serving(replicas=replicas, plugins=[plugin("service-registry", settleSeconds=settle)]))

    def lists(*uids):
        site.until(lambda: stand_in.registered == set(uids), "the registry to follow")

    deploy(2, settle=0)
    site.available()
    first, second = site.uids().values()
    lists(first, second)

    deploy(1, settle=3)
    lists(first)
    assert "deletionTimestamp" not in site.get(POD, "llm-1-server-0-0")["metadata"]
    deploy(2, settle=0)
    lists(first, second)

    site.replace_pod("llm-0-server-0-0")
    lists(site.uids()["llm-0-server-0-0"], second)


def test_their_own_tests_pass(installed, own_tests):
    exit_code, output = own_tests.wait(120), (installed / "pytest.log").read_text()

    assert exit_code == 0, output
    assert set(re.findall(r"^([-\w]+)/test_.* PASSED", output, re.MULTILINE)) == HOOKS.keys()
