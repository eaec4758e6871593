"""`kthena diff --live`, against what the real kubectl and the controller then do."""

import json
import subprocess

import pytest

from kthena import MODEL_SERVING, Label
from kthena.api import names
from kthena.api.models import ModelServingSpec
from kthena.k8s.objects import clone
from kthena.manifests.apply import LAST_APPLIED, applied
from kthena.state.devices import requested_devices
from kthena.state.pods import view_pod
from plugins_builtin.autoscaler.role_scale import ROLE_SCALE
from tests.support.site import image
from tests.support.specs import plugin, role, rolling, serving, template
from tests.unit.command_line import kthena

GPU, RBAC = "nvidia.com/gpu", "rbac.authorization.k8s.io"


def model(name, tag="v1", replicas=2, **spec):
    pod = template(f"app:{tag}", resources={"limits": {GPU: 1}})
    manifest = serving(role(pod=pod), name=name, replicas=replicas, schedulerName="default-scheduler", **spec)
    manifest["spec"] = {key: value for key, value in manifest["spec"].items() if value is not None}
    return manifest


@pytest.fixture
def kubectl(site, tmp_path):
    def run(*arguments, items=()):
        where = [f"--kubeconfig={site.box.kubeconfig}", f"--cache-dir={tmp_path / '.cache'}", f"-n={site.namespace}"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(items)})
        done = subprocess.run([site.box.kubectl, *where, *arguments], input=listed, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def reader(site, name, resources):
    """The flags for an account that may only get and list, and only in its namespace."""
    rules = [{"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list"]}]
    named, version = {"metadata": {"name": name}}, {"apiVersion": f"{RBAC}/v1"}
    site.apply({"apiVersion": "v1", "kind": "ServiceAccount", **named})
    site.apply({**version, "kind": "Role", **named, "rules": rules})
    binding = {"roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name}}
    site.apply(
        {**version, "kind": "RoleBinding", **named, **binding, "subjects": [{"kind": "ServiceAccount", "name": name}]}
    )
    path = f"/api/v1/namespaces/{site.namespace}/serviceaccounts/{name}/token"
    token = site.api.run(site.api.client.request("POST", path, {"spec": {}}))["status"]["token"]
    kubeconfig = site.box.plane.kubeconfig(name=f"{site.namespace}-{name}", credentials={"token": token})
    return f"--kubeconfig={kubeconfig}", f"--namespace={site.namespace}"


def test_the_preview_is_what_then_happens_and_needs_no_right_to_write(site, kubectl, tmp_path):
    staged = {"plugins": [plugin("progressive-rollout", stepPercent=50)]}
    by_role = {"replicas": 1, "plugins": [plugin("autoscaler", {"roles": ["server"]}, maxReplicas=4)]}
    route = plugin("gateway-route", gateways=[{"name": "edge"}], drainSeconds=0)
    surging = {"replicas": None, "rolloutStrategy": rolling(maxUnavailable=0, maxSurge=1), "plugins": [route]}
    shared = {"replicas": 1, "plugins": [plugin("preset") | {"config": {"name": "shared"}}]}
    site.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shared"}, "data": {"plugins": "[]"}})
    flags, too_few = reader(site, "reader", ["*"]), reader(site, "blind", ["modelservings", "configmaps"])
    first = [
        model("scaled", **surging),
        model("role", **by_role),
        model("back", **staged),
        model("midway"),
        model("unpinned"),
        model("orphaned", replicas=1),
    ]
    kubectl("apply", "-f-", items=first)
    for each in first:
        site.available(each["metadata"]["name"])

    site.scale(2, "scaled")
    site.patch(ROLE_SCALE, "role-server", {"spec": {"replicas": 3}}, "scale")
    site.delete(MODEL_SERVING, "orphaned", propagationPolicy="Orphan")
    kubectl("apply", "-f-", items=[model("back", "missing", **staged), model("midway", "unready")])
    site.until(lambda: "app:missing" in site.images("back").values(), name="back")
    site.annotate(names.ROLLOUT_REQUEST, f"abort {site.record('back').update} now", "back")
    site.condition("RolledOut", False, "RolledBack", "back")

    def running(name):
        views = [(image(pod), view_pod(pod)) for pod in site.pods(name).values()]
        return sorted((tag, pod.ready) for tag, pod in views if pod.node)

    states = {"scaled": 2, "role": 3, "back": 2}
    for name, count in states.items():
        site.until(lambda: running(name) == [("app:v1", True)] * count, name=name)  # noqa: B023
    site.until(lambda: running("midway") == [("app:unready", False), ("app:v1", True)], name="midway")
    site.until(lambda: site.get(name="orphaned") is None, "its pods to be orphaned")

    def diff(manifests, *more):
        return kthena("diff", "--live", "-", *more, stdin={"kind": "List", "items": manifests})

    # Files that the cluster has already pass the gate, whatever has happened since they were applied.
    same = [first[0], first[1], model("back", "missing", **staged), model("midway", "unready")]
    result = diff(same, *flags, "--fail-on=replace", "-ojson")
    assert result.code == 0, result.err
    restarts = {name: (each["roles"][0]["replaced"], each["underWay"]) for name, each in result.json.items()}
    assert restarts == {"scaled": (0, False), "role": (0, False), "back": (0, False), "midway": (1, True)}
    assert "RolledBack" in result.json["back"]["notes"][0] and "not ready" in result.json["midway"]["notes"][0]
    assert "cannot list resource" in diff(same[1:], *too_few).errors[0]
    assert diff([model("scaled", replicas=-1)], *flags).errors == ["<stdin>:1: spec.replicas: must be 0 or more"]

    edited = [
        model("scaled", "v2", **surging),
        model("role", "v2", **by_role),
        model("back", "v2", **staged),
        model("midway", "v2"),
        # The last apply set a count, so this one takes it away.
        model("unpinned", replicas=None),
        model("orphaned", replicas=1),
        model("fresh", **shared),
    ]
    (folder := tmp_path / "models").mkdir()
    for each in edited:
        (folder / f"{each['metadata']['name']}.json").write_text(json.dumps(each))
    result = kthena("diff", "--live", folder, *flags, "--fail-on=outage", "-ojson")
    assert (result.code, result.err.count("--fail-on")) == (3, 1) and "/role has an outage" in result.err
    assert [name for name, each in result.json.items() if each["model"] == "added"] == ["fresh", "orphaned"]
    changes = [line.split() for line in result.json["scaled"]["roles"][0]["diff"][2:] if line[0] in "+-"]
    assert changes == [["-", "image:", "app:v1"], ["+", "image:", "app:v2"]]

    history = site.history()
    kubectl("apply", "-f", folder)
    for name in result.json:
        wanted = site.available(name)["spec"]["replicas"] * (3 if name == "role" else 1)
        site.until(lambda: len(site.pods(name)) == wanted, name=name)  # noqa: B023
    states = history.states()
    assert {name: predicted(each) for name, each in result.json.items()} == {
        name: observed([[pod for pod in pods if pod["metadata"]["labels"][Label.NAME] == name] for pods in states])
        for name in result.json
    }


def predicted(result):
    (pods,) = result["roles"]
    return {
        "deleted": pods["replaced"] + pods["removed"],
        "created": pods["replaced"] + pods["added"],
        "groups": (result["fewestServing"], result["mostExisting"]),
        "devices": result["devices"][GPU],
    }


def observed(states):
    """From one model's pods after each change."""
    first, last = ({pod["metadata"]["uid"] for pod in pods} for pods in (states[0], states[-1]))
    devices = [sum(requested_devices(pod)[GPU] for pod in pods) for pods in states]
    views = [list(map(view_pod, pods)) for pods in states]
    serving = (len({pod.group for pod in pods if pod.ready}) for pods in views)
    return {
        "deleted": len(first - last),
        "created": len(last - first),
        "groups": (min(serving), max(len({pod.group for pod in pods}) for pods in views)),
        "devices": {"now": devices[0], "peak": max(devices), "after": devices[-1]},
    }


@pytest.mark.parametrize("how", [(), ("--server-side", "--force-conflicts")], ids=["client-side", "server-side"])
def test_a_file_is_applied_as_kubectl_applies_it(site, kubectl, how):
    stop = {names.STOP: "true"}
    old = model("llm", annotations=stop | {"dropped": "yes"}, rolloutStrategy=rolling(maxSurge=1, partition=1))
    old["spec"]["plugins"] = [plugin("pod-deletion-cost")]
    new = model("llm", "v2", replicas=None, annotations=stop, rolloutStrategy=rolling(maxSurge=2))
    kubectl("apply", *how, "-f-", items=[old])
    site.scale(5)
    site.annotate(names.PAUSE, "true")
    live = site.get()
    kubectl("apply", *how, "-f-", items=[new])

    def written(obj):
        obj = clone(obj)
        obj["metadata"]["annotations"].pop(LAST_APPLIED, None)
        # The server fills in its defaults.
        spec = ModelServingSpec.model_validate(obj["spec"])
        return obj["metadata"]["annotations"], spec

    assert written(applied(live, new)) == written(site.get())
    assert site.get()["spec"]["replicas"] == (5 if how else 1)
