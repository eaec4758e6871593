"""Brings one ModelServing into each state, with the real controller, and notes what other tools would see."""

import json
import re
import subprocess
import urllib.request
from typing import NamedTuple

from kthena import MODEL_SERVING
from kthena.api import names
from kthena.sandbox.processes import free_port
from tests.support.chart import helm_binary
from tests.support.specs import plugin, role, rolling, serving, template

GPU = {"limits": {"nvidia.com/gpu": 1}}


class State(NamedTuple):
    shown: tuple[str, bool | str, str]
    """The condition that says it has been reached."""
    spec: dict
    first: dict | None = None
    """A spec that is brought up before."""


def model(image="app:v1", *, replicas=1, behaviour=None, **fields):
    return serving(role(pod=template(image, behaviour=behaviour)), replicas=replicas, **fields)


def staged(image="app:v1", *more_roles, replicas=1, **config):
    stages = plugin("progressive-rollout", stepPercent=50, **config)
    return serving(role(pod=template(image)), *more_roles, replicas=replicas, plugins=[stages])


def working(word):
    return "Reconciling", True, word


def resting(word):
    return "Reconciling", False, word


def stalled(reason):
    return "Stalled", True, reason


STOP, PAUSE, HURRY = {names.STOP: "true"}, {names.PAUSE: "true"}, {names.PROGRESS_DEADLINE: "1"}
ONE, TWO, STUCK = model(), model(replicas=2), model(behaviour="stuck")
STATES = {
    "ready": State(resting("Settled"), ONE),
    "starting": State(working("Starting"), serving(role(pod=template("unready", resources=GPU)))),
    "unrouted": State(working("Retrying"), model(plugins=[plugin("gateway-route", gateways=[{"name": "none"}])])),
    "hindered": State(working("Retrying"), model(annotations={names.PROGRESS_DEADLINE: "soon"})),
    "rolling": State(working("RollingOut"), model("unready", replicas=2), TWO),
    "canary": State(
        ("RolledOut", "Unknown", "Pausing"), staged("app:v2", replicas=2, pauseSeconds=3600), staged(replicas=2)
    ),
    "shrinking": State(working("ScalingDown"), model(behaviour="stuck", replicas=0), STUCK),
    "zero": State(resting("Settled"), model(replicas=0), ONE),
    "partitioned": State(
        resting("Partitioned"), model("app:v2", replicas=2, rolloutStrategy=rolling(partition=1)), TWO
    ),
    "paused": State(resting("Paused"), model(annotations=PAUSE)),
    "paused-rollout": State(working("Paused"), model("app:v2", annotations=PAUSE), ONE),
    "stopping": State(working("Stopping"), model(behaviour="stuck", annotations=STOP), STUCK),
    "stopped": State(resting("Stopped"), model(annotations=STOP), ONE),
    "rolled-back": State(stalled("RolledBack"), staged("missing", stageTimeoutSeconds=1), staged()),
    "role-rolled-back": State(
        stalled("RolledBack"), staged("app:v1", role("extra", pod=template("missing")), stageTimeoutSeconds=1), staged()
    ),
    "overdue": State(stalled("ProgressDeadlineExceeded"), model("missing", replicas=2, annotations=HURRY), TWO),
    "invalid": State(stalled("InvalidPlugin"), model(plugins=[plugin("stamp", vaule="x")]), ONE),
}


class Recording(NamedTuple):
    objects: dict[str, dict]
    """By state. The controller has not seen `new`, nor the last edit of `edited`."""
    metrics: str
    kstatus: dict[str, str]


def record(site, folder):
    port = free_port()
    site.start_controller(f"--metrics-port={port}", f"--namespace={site.namespace}")
    _reach(site)
    metrics = site.until(lambda: "\nkthena_idle_devices" in (page := _scrape(port)) and page, "a pod to hold its GPU")
    site.stop_controller()
    site.apply(_named(ONE, "new"))
    site.scale(3, "edited")
    objects = {each["metadata"]["name"]: each for each in site.list(MODEL_SERVING)}
    return Recording(objects, metrics, _ask_helm(site, objects, folder))


def _scrape(port):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        return page.read().decode()


def _named(manifest, name):
    return manifest | {"metadata": manifest["metadata"] | {"name": name}}


def _reach(site):
    first = {name: state.first for name, state in STATES.items() if state.first} | {"edited": ONE}
    for name, manifest in first.items():
        site.apply(_named(manifest, name))
    for name in first:
        site.condition(*resting("Settled"), name)
    for name, state in STATES.items():
        site.apply(_named(state.spec, name))
    # For the count of rebuilds.
    site.replace_pod("edited-0-server-0-0")
    # Their conditions are the same while the old pod stops, but their counts are not.
    site.until(lambda: all(site.status(name)["updatedReplicas"] for name in ("rolling", "overdue")), "the new groups")
    site.condition("PodsHealthy", False, "ImagePullBackOff", "overdue")
    for name, state in STATES.items():
        site.condition(*state.shown, name)
    site.condition(*resting("Settled"), "edited")


def _ask_helm(site, objects, folder):
    """Helm 4 waits with kstatus, and names each object that is not Current when its time is up."""
    (folder / "Chart.yaml").write_text("{apiVersion: v2, name: models, version: 1.0.0}")
    (folder / "templates").mkdir()
    for name in objects:
        stub = {"apiVersion": MODEL_SERVING.api_version, "kind": MODEL_SERVING.kind, "metadata": {"name": name}}
        (folder / "templates" / f"{name}.yaml").write_text(json.dumps(stub))
    command = [helm_binary(), "upgrade", "--install", "models", folder, "--take-ownership", "--wait=watcher"]
    command += ["--kubeconfig", site.box.kubeconfig, "-n", site.namespace]
    # On a busy machine the time may be up before Helm has read them all.
    for seconds in (1, 4, 16):
        said = subprocess.run([*command, f"--timeout={seconds}s"], capture_output=True, text=True).stderr
        found = dict(re.findall(r"ModelServing/[\w-]+/([\w-]+) not ready\. status: (\w+)", said))
        if found and "Unknown" not in found.values():
            return dict.fromkeys(objects, "Current") | found
    raise AssertionError(said)
