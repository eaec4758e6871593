"""A drop-in: upstream's manifests come up as they do upstream, and what its controller left is taken over."""

import json

import pytest
import yaml

from kthena import MODEL_SERVING, Label
from kthena.api import names
from kthena.api.crd import crd
from kthena.k8s.kinds import CONTROLLER_REVISION, POD
from kthena.k8s.objects import clone
from kthena.sandbox.control_plane import CONTROLLER_USER
from kthena.sandbox.pod_status import running_status
from tests.support.data import files, needs_data, real_crd
from tests.support.plugins import FLAGS
from tests.support.site import POD_GROUP, SERVICE, Site, kthena
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

HASHES = (Label.REVISION, Label.ROLE_TEMPLATE_HASH)
pytestmark = pytest.mark.slow


def recorded():
    return {path.stem: json.loads(path.read_text()) for path in files("recorded/*.json")}


@pytest.fixture
def new_site(site):
    def another():
        other = Site(site.box)
        site.cleanup.callback(other.close)
        return other

    return another


@needs_data
@pytest.mark.parametrize("theirs", [False, True], ids=["our-crd", "upstream-crd"])
def test_every_public_manifest_comes_up_unedited(site, new_site, theirs):
    site.use_crd(real_crd("kthena-modelserving") if theirs else crd())
    site.use_crd(real_crd("volcano-podgroup"))
    manifests = [yaml.safe_load(path.read_text()) for path in files("public-manifests/*.yaml")]

    assert len(manifests) == 7
    # One at a time: single-GPU pods would spread over the nodes that another manifest needs whole.
    for manifest in manifests:
        place = new_site()
        place.apply(manifest)
        name, spec = manifest["metadata"]["name"], manifest["spec"]
        place.available(name)
        place.condition("Reconciled", True, name=name)
        per_group = sum(each["replicas"] * (1 + each["workerReplicas"]) for each in spec["template"]["roles"])
        assert len(place.pods(name)) == spec["replicas"] * per_group
        assert len(place.list(POD_GROUP)) == spec["replicas"]
        place.close()


def essentials(obj, namespace):
    """An object less what the server, the hashes, our bookkeeping, log tails and minResources account for."""
    obj = json.loads(json.dumps(obj).replace(f".{namespace}", ".default"))
    metadata, spec = obj["metadata"], obj["spec"]
    for key in ("nodeName", "minResources"):
        spec.pop(key, None)
    for container in (*spec.get("initContainers", ()), *spec.get("containers", ())):
        del container["terminationMessagePolicy"]
        # Only where a value refers to one of our variables is the order not upstream's.
        if "$(ENTRY_ADDRESS)" in str(container["env"]):
            container["env"].sort(key=lambda each: each["name"])
    (owner,) = metadata["ownerReferences"]
    return {
        "labels": {key: key in HASHES or value for key, value in metadata["labels"].items()},
        "annotations": {k: v for k, v in metadata.get("annotations", {}).items() if k != names.APPLIED_FIELDS},
        "owner": owner | {"uid": ""},
        "spec": spec,
    }


@needs_data
@pytest.mark.parametrize("old_volcano", [False, True])
def test_the_recorded_specs_give_the_objects_that_upstream_made(site, new_site, old_volcano):
    site.use_crd(real_crd("volcano-podgroup-1.13" if old_volcano else "volcano-podgroup"))
    states = {key: state for key, state in recorded().items() if key.endswith("old-volcano") == old_volcano}
    for runtime in {pod["spec"].get("runtimeClassName") for state in states.values() for pod in state["pods"]} - {None}:
        site.api.apply(
            {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": runtime}, "handler": "any"}
        )

    for key, state in states.items():
        place, written = new_site(), state["modelserving"]
        name = written["metadata"]["name"]
        manifest = {**written, "metadata": {"name": name, "annotations": written["metadata"].get("annotations", {})}}
        del manifest["status"]
        if key == "partitioned-midway":
            place.up(json.loads(json.dumps(manifest).replace("app:v2", "app:v1")))
        place.apply(manifest)
        counts = ("replicas", "availableReplicas", "updatedReplicas", "currentReplicas", "labelSelector")
        expected = {field: written["status"].get(field, 0) for field in counts}
        place.seen(name)
        place.until(lambda: expected.items() <= place.status(name).items(), key, name)  # noqa: B023

        for kind in (POD, SERVICE, POD_GROUP):
            ours, theirs = (
                {each["metadata"]["name"]: essentials(each, place.namespace) for each in objects}
                for objects in (place.list(kind), state[kind.plural])
            )
            assert ours == theirs, key
        place.close()


def restore(site, state):
    """Puts a state that upstream's controller left into the cluster."""

    def create(obj, **metadata):
        kept = {key: value for key, value in obj["metadata"].items() if key in ("name", "labels", "annotations")}
        body = {key: value for key, value in obj.items() if key != "status"}
        return site.api.create(body | {"metadata": kept | metadata}, site.namespace)

    written = state["modelserving"]
    name, uid = written["metadata"]["name"], create(written)["metadata"]["uid"]
    site.patch(MODEL_SERVING, name, {"status": written["status"] | {"observedGeneration": 1}}, "status")
    for obj in (each for key in ("controllerrevisions", "podgroups", "services", "pods") for each in state[key]):
        owners = [owner | {"uid": uid} for owner in obj["metadata"]["ownerReferences"]]
        if obj["kind"] == "Pod":
            obj = obj | {"spec": obj["spec"] | {"nodeName": "gpu-node-0"}}
        created = create(obj, ownerReferences=owners)
        if obj["kind"] == "Pod":
            site.set_status(created["metadata"]["name"], running_status(created))
    return name


def take_over(site, places):
    """Checks that a dry run writes nothing, and that the controller then restarts nothing."""
    before = [place.uids(name) for place, name in places]
    asked = len(site.box.controller_requests())
    kubeconfig = site.box.plane.kubeconfig(CONTROLLER_USER)
    dry_run = kthena("run", "--dry-run", "--kubeconfig", kubeconfig, *FLAGS)
    assert {each["verb"] for each in site.box.controller_requests()[asked:]} <= {"get", "list", "watch"}
    assert dry_run.returncode == 0 and "Pod " not in dry_run.stdout and "warning" not in dry_run.stdout, dry_run
    site.start_controller()
    for place, name in places:
        assert f"{place.namespace}/{name}: would create ConfigMap {name}-kthena-record" in dry_run.stdout
        place.seen(name)
        place.condition("Reconciled", True, name=name)
    site.up(serving())
    assert [place.uids(name) for place, name in places] == before


@needs_data
def test_recorded_states_are_taken_over_under_upstreams_crd_and_go_on_healing_and_scaling(site, new_site):
    site.stop_controller()
    site.use_crd(real_crd("kthena-modelserving"))
    site.use_crd(real_crd("volcano-podgroup"))
    states = recorded()
    for runtime in {pod["spec"].get("runtimeClassName") for state in states.values() for pod in state["pods"]} - {None}:
        site.api.apply(
            {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": runtime}, "handler": "any"}
        )
    places = [(place := new_site(), restore(place, state)) for state in states.values()]
    boosted = new_site()

    take_over(site, [*places, (boosted, restore(boosted, boosted_state()))])

    check_that_it_scales(boosted)
    for (place, name), state in zip(places, states.values(), strict=True):
        was, status = state["modelserving"]["status"], place.status(name)
        for field in ("updateRevision", "currentRevision", "replicas", "availableReplicas", "updatedReplicas"):
            assert status[field] == was[field], (name, field)
        victim, uids = state["pods"][0], place.uids(name)
        lost = victim["metadata"]["name"]
        place.delete(POD, lost)
        place.scale(was["replicas"] + 1, name)
        place.until(lambda: place.uids(name).get(lost, uids[lost]) != uids[lost], name=name)  # noqa: B023
        place.until(lambda: place.status(name)["replicas"] == was["replicas"] + 1, name=name)  # noqa: B023
        healed = place.get(POD, lost)
        assert healed["metadata"]["labels"] == victim["metadata"]["labels"]
        assert healed["spec"]["containers"][0]["image"] == victim["spec"]["containers"][0]["image"]
        place.close()


def upstream_state(manifest, pods, revisions, **status):
    """`pods` maps (group, role) to (revision, image), and `revisions` maps a label to its roles."""
    owner = {"apiVersion": MODEL_SERVING.api_version, "kind": "ModelServing", "name": "llm", "controller": True}

    def child(name, labels):
        return {"name": name, "labels": {Label.NAME: "llm", **labels}, "ownerReferences": [owner]}

    def pod(group, role_name, revision, image):
        labels = {Label.GROUP_NAME: f"llm-{group}", Label.ROLE: role_name, Label.ROLE_ID: f"{role_name}-0"}
        labels |= {Label.ENTRY: "true", Label.REVISION: revision, Label.ROLE_TEMPLATE_HASH: f"h{image[-1]}"}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": child(f"llm-{group}-{role_name}-0-0", labels),
        } | template(image)

    groups = len({group for group, _ in pods})
    return {
        "modelserving": manifest | {"status": {"replicas": groups, "availableReplicas": groups, **status}},
        "pods": [pod(*place, *made_from) for place, made_from in pods.items()],
        "controllerrevisions": [
            {"apiVersion": "apps/v1", "kind": "ControllerRevision", "revision": 1, "data": {"data": roles}}
            | {"metadata": child(f"llm-{label}", {Label.REVISION: label})}
            for label, roles in revisions.items()
        ],
        "podgroups": [],
        "services": [],
    }


def boosted_state():
    """A prefill/decode model with what ModelBooster adds: empty worker templates, and Go's empty structs."""
    pod = template(resources={}, pod={"affinity": {}})
    roles = [role(name, pod=pod, workerTemplate={"spec": {"containers": []}}) for name in ("prefill", "decode")]
    group = {"gangPolicy": {"minRoleReplicas": {"prefill": 1, "decode": 1}}, "restartGracePeriodSeconds": 60}
    pods = {(0, each["name"]): ("aaa", "app:v1") for each in roles}
    status = {"updateRevision": "aaa", "currentRevision": "aaa", "updatedReplicas": 1}
    return upstream_state(serving(*roles, group=group), pods, {"aaa": roles}, **status)


def check_that_it_scales(place):
    before = place.uids()
    place.scale(2)
    place.patch(MODEL_SERVING, "llm", [{"op": "replace", "path": "/spec/template/roles/1/replicas", "value": 2}])
    place.available()
    assert len(place.pods()) == 6 and before.items() <= place.uids().items()
    place.until(lambda: set(place.names(SERVICE)) == set(place.uids()), "a Service for each entry pod")
    place.close()


def test_gaps_mixed_labels_and_missing_revisions_are_taken_over_and_later_edits_roll(site, new_site):
    old, new = (role(pod=template(image, resources={})) for image in ("app:v1", "app:v2"))
    plain = role(pod=template("app:v2"))
    gapped_spec = serving(plain, replicas=3, plugins=[plugin("stamp")])
    roles = (role("prefill"), role("decode", pod=template("app:v2")))
    states = [
        upstream_state(
            gapped_spec,
            {(group, "server"): ("bbb", "app:v2") for group in (2, 3, 4)},
            {"bbb": [new]},
            updateRevision="bbb",
            currentRevision="bbb",
            updatedReplicas=3,
        ),
        upstream_state(
            serving(plain, replicas=4, rolloutStrategy=rolling(partition=2)),
            {(group, "server"): ("aaa", "app:v1") if group < 2 else ("bbb", "app:v2") for group in (0, 1, 3, 4)},
            {"aaa": [old], "bbb": [new]},
            updateRevision="bbb",
            currentRevision="aaa",
            updatedReplicas=2,
        ),
        upstream_state(
            serving(*roles, rolloutStrategy=BY_ROLE),
            {(0, "prefill"): ("aaa", "app:v1"), (0, "decode"): ("bbb", "app:v2")},
            {},
            updateRevision="bbb",
            currentRevision="bbb",
            updatedReplicas=1,
        ),
        boosted_state(),
    ]
    site.stop_controller()
    places = [(place := new_site(), restore(place, state)) for state in states]
    gapped, partitioned, mixed, boosted = (place for place, _ in places)
    stored = clone([each["data"] for each in partitioned.list(CONTROLLER_REVISION)])

    take_over(site, places)

    check_that_it_scales(boosted)
    assert [each["data"] for each in partitioned.list(CONTROLLER_REVISION)] == stored
    lost = partitioned.uids()["llm-1-server-0-0"]
    partitioned.delete(POD, "llm-1-server-0-0")
    partitioned.until(lambda: partitioned.uids().get("llm-1-server-0-0", lost) != lost)
    assert list(partitioned.images().values()) == ["app:v1", "app:v1", "app:v2", "app:v2"]
    assert partitioned.groups() == [0, 1, 3, 4]

    before = gapped.uids()
    gapped.patch(MODEL_SERVING, "llm", {"spec": {"plugins": [plugin("stamp", value="edited")]}})
    gapped.available()
    assert gapped.groups() == [2, 3, 4] and not before.items() & gapped.uids().items()

    before = mixed.uids()
    edit = {"op": "replace", "path": "/spec/template/roles/1/entryTemplate/spec/containers/0/image", "value": "app:v3"}
    mixed.patch(MODEL_SERVING, "llm", [edit])
    mixed.available()
    assert mixed.images() == {"llm-0-decode-0-0": "app:v3", "llm-0-prefill-0-0": "app:v1"}
    assert mixed.uids()["llm-0-prefill-0-0"] == before["llm-0-prefill-0-0"]
