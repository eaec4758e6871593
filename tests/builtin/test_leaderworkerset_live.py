"""`kthena run --translate leaderworkerset`, on a real API server and under the rights that `manifests` gives."""

from contextlib import closing, suppress

import pytest

from kthena import MODEL_SERVING, POD, Label, find_condition
from kthena.api import names
from kthena.client.client import ApiError
from kthena.k8s.kinds import EVENT
from kthena.k8s.objects import clone
from kthena.sandbox.api import Api
from kthena.sandbox.control_plane import CONTROLLER_USER
from kthena.sandbox.stub_crds import stand_in_crds
from kthena.testing import wait_for
from plugins_builtin.leaderworkerset import LeaderWorkerSets
from plugins_builtin.leaderworkerset.api import LEADER_WORKER_SET as KIND
from tests.support.data import FOLDER, real_crd
from tests.support.plugins import FLAGS
from tests.support.specs import leader_worker_set, role, serving, template

LWS = "leaderworkerset.sigs.k8s.io/"
TRANSLATE = "--translate=leaderworkerset"


def definition():
    if FOLDER:
        return real_crd("leaderworkerset")
    (crd,) = stand_in_crds([KIND])
    paths = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
    crd["spec"]["versions"][0]["subresources"]["scale"] = paths | {"labelSelectorPath": ".status.hpaPodSelector"}
    return crd


def may_be_an_owner(api):
    """OwnerReferencesPermissionEnforcement looks for new kinds only every 30 s."""
    owned = as_upstream_makes_it(limited(metadata={"uid": "any"}))
    with suppress(ApiError):
        return api.run(api.client.create(MODEL_SERVING, "default", owned, dry_run=True))


@pytest.fixture(scope="module")
def translating(sandbox):
    sandbox.install_crds([definition()])
    # So that the garbage collector knows the kind at once.
    sandbox.plane.restart("kube-controller-manager")
    sandbox.start_controller(*FLAGS, TRANSLATE)
    with closing(Api(sandbox.plane.kubeconfig(CONTROLLER_USER))) as api:
        wait_for(lambda: may_be_an_owner(api), "the API server's admission to know the kind", timeout=60, every=0.5)
    yield
    sandbox.start_controller(*FLAGS)


@pytest.fixture
def site(site, translating):
    site.controller_flags = (*FLAGS, TRANSLATE)
    yield site
    for name in site.names(KIND):
        site.delete(KIND, name)


def reported(site, condition_type, status=True, reason=None):
    """The LeaderWorkerSet, once its condition is so for its present generation."""

    def holds():
        found = site.get(KIND)
        condition = find_condition(found, condition_type) or {}
        is_fresh = condition.get("observedGeneration") == found["metadata"]["generation"]
        return is_fresh and condition["status"] == str(status) and reason in (None, condition["reason"]) and found

    return site.until(holds, f"the LeaderWorkerSet's {condition_type}={status}")


def variables(pod):
    return {each["name"] for each in pod["spec"]["containers"][0]["env"]}


def test_it_follows_edits_scale_and_deletion_and_reports_back(site):
    def version(image, **metadata):
        return leader_worker_set(template(image), metadata=metadata)

    site.apply(version("app:v1", annotations={names.PROGRESS_DEADLINE: "900", "argocd.argoproj.io/tracking-id": "x"}))
    source = reported(site, "Available")
    owner, annotations = (site.get()["metadata"][key] for key in ("ownerReferences", "annotations"))
    assert [(each["uid"], each["controller"], each["blockOwnerDeletion"]) for each in owner] == [
        (source["metadata"]["uid"], True, True)
    ]
    assert annotations[names.PROGRESS_DEADLINE] == "900" and "argocd.argoproj.io/tracking-id" not in annotations
    pods = site.list(POD, {LWS + "name": "llm", LWS + "group-index": "0"})
    assert len(pods) == 2 and all("LWS_LEADER_ADDRESS" in variables(each) for each in pods)
    assert {each["spec"]["schedulerName"] for each in pods} == {"default-scheduler"}

    site.patch(KIND, "llm", {"spec": {"replicas": 2}}, "scale")
    status = reported(site, "Available")["status"]
    assert [status[key] for key in ("replicas", "readyReplicas", "updatedReplicas", "observedGeneration")] == [2] * 4
    leaders = site.list(POD, dict(term.split("=") for term in status["hpaPodSelector"].split(",")))
    assert [each["metadata"]["labels"][LWS + "worker-index"] for each in leaders] == ["0", "0"]

    site.annotate("example.com/note", "mine")
    site.apply(version("missing:v2"))
    source = reported(site, "UpdateInProgress")
    assert [find_condition(source, each)["status"] for each in ("Available", "Progressing")] == ["False", "True"]
    site.apply(version("app:v3"))
    reported(site, "Available")
    assert set(site.images().values()) == {"app:v3"}
    annotations = site.get()["metadata"]["annotations"]
    assert annotations["example.com/note"] == "mine" and names.PROGRESS_DEADLINE not in annotations
    assert site.requests_after_touching_pods() == []

    site.scale(5)
    site.until(lambda: site.get()["spec"]["replicas"] == 2, "an edit by hand to be undone")
    uid = site.get()["metadata"]["uid"]
    site.patch(MODEL_SERVING, "llm", {"metadata": {"finalizers": ["example.com/hold"]}})
    site.delete(MODEL_SERVING, "llm")
    assert "readyReplicas" not in reported(site, "Translated", False, "Terminating")["status"]
    site.patch(MODEL_SERVING, "llm", {"metadata": {"finalizers": None}})
    site.until(lambda: (site.get() or {"metadata": {"uid": uid}})["metadata"]["uid"] != uid, "a new ModelServing")

    site.delete(KIND, "llm")
    site.until(lambda: not (site.get() or site.pods()), "the ModelServing and its pods to go")


def test_a_modelserving_that_it_does_not_own_is_left_alone_until_it_goes(site):
    before = site.up(serving())["metadata"]

    site.apply(leader_worker_set())

    assert find_condition(reported(site, "Translated", False, "NameTaken"), "Stalled")["status"] == "True"
    assert site.get()["metadata"] | {"resourceVersion": 0, "managedFields": 0} == before | {
        "resourceVersion": 0,
        "managedFields": 0,
    }
    site.until(lambda: [each for each in site.list(EVENT) if each["reason"] == "NameTaken"], "an event")
    site.delete(MODEL_SERVING, "llm")
    reported(site, "Available")

    pods, uid = site.uids(), site.get()["metadata"]["uid"]
    site.delete(KIND, "llm", propagationPolicy="Orphan")
    site.until(lambda: not site.get(KIND), "the LeaderWorkerSet to go")
    site.apply(leader_worker_set())
    reported(site, "Available")
    assert (site.uids(), site.get()["metadata"]["uid"]) == (pods, uid)


def test_a_bad_edit_is_reported_and_costs_no_pod_and_what_is_left_out_is_named(site):
    site.apply(leader_worker_set(subGroupPolicy={"subGroupSize": 2}))
    translated = find_condition(reported(site, "Available"), "Translated")
    assert translated["reason"] == "PartlyTranslated" and "subGroupPolicy: is not carried" in translated["message"]
    before = site.uids()

    site.apply(leader_worker_set(size=0))
    assert "size: must be greater" in find_condition(reported(site, "Stalled"), "Translated")["message"]
    site.apply(leader_worker_set(spec={"rolloutStrategy": {"rollingUpdateConfiguration": {"maxUnavailable": "x"}}}))
    assert "maxUnavailable" in find_condition(reported(site, "Stalled"), "Stalled")["message"]

    assert site.uids() == before


def test_someone_who_keeps_undoing_the_modelserving_meets_the_brake(site):
    site.apply(leader_worker_set())
    reported(site, "Available")

    def undo():
        site.patch(MODEL_SERVING, "llm", {"spec": {"recoveryPolicy": "None"}})
        return find_condition(site.get(KIND), "Translated")["reason"] == "RepeatedWrites"

    site.until(undo, "the brake")
    assert site.count("update", MODEL_SERVING) < 40


def as_upstream_makes_it(source):
    """With the empty fields and the spelling of Go's types."""
    pod = clone(source["spec"]["leaderWorkerTemplate"]["workerTemplate"]) | {"metadata": {}}
    pod["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "500m"}}
    made = serving(role("default", workers=1, pod=pod), plugins=[{"name": "lws-standard-labels", "type": "BuiltIn"}])
    owner = {key: source[key] for key in ("apiVersion", "kind")} | {"name": "llm", "uid": source["metadata"].get("uid")}
    made["metadata"]["ownerReferences"] = [owner | {"controller": True, "blockOwnerDeletion": True}]
    return made


def limited(image="app:v1", **fields):
    return leader_worker_set(template(image, resources={"limits": {"cpu": "0.5"}}), **fields)


@pytest.mark.slow
def test_what_upstreams_translator_made_keeps_its_pods_until_the_template_changes(site):
    site.box.start_controller(*FLAGS)
    if FOLDER:
        site.use_crd(real_crd("kthena-modelserving"))
    surging = {"rolloutStrategy": {"rollingUpdateConfiguration": {"maxSurge": 1}}, "startupPolicy": "LeaderReady"}
    site.up(as_upstream_makes_it(site.apply(limited(spec=surging))))
    before = site.uids()
    assert "LeaderWorkerSet" not in site.kthena("run", "--dry-run").stdout and not site.get(KIND).get("status")
    assert "/llm: would update its ModelServing" in site.kthena("run", "--dry-run", TRANSLATE).stdout

    site.start_controller()
    message = find_condition(reported(site, "Available"), "Translated")["message"]
    assert "the pods stay as upstream's translator made them" in message
    assert ("has no field spec.rolloutStrategy.rollingUpdateConfiguration.maxSurge" in message) == bool(FOLDER)
    site.apply(limited(spec=surging | {"replicas": 2}, restartPolicy="None"))
    reported(site, "Available")
    spec = site.get()["spec"]
    assert [each["name"] for each in spec["plugins"]] == ["lws-standard-labels", "start-order"]
    assert (spec["schedulerName"], spec["recoveryPolicy"]) == ("volcano", "None")
    assert before.items() < site.uids().items() and site.count("update", MODEL_SERVING) < 6

    site.apply(limited("app:v2", spec=surging | {"replicas": 2}))
    reported(site, "Available")
    assert all("LWS_GROUP_SIZE" in variables(each) for each in site.pods().values())
    assert {each["metadata"]["labels"][Label.ROLE] for each in site.pods().values()} == {"default"}
    assert site.get()["spec"]["schedulerName"] == "default-scheduler"


def test_an_edit_is_not_lost_whenever_it_is_made_and_ours_are_never_mistaken_for_upstreams():
    def after(source, current):
        made = LeaderWorkerSets().translate(source, True, current)
        return {"metadata": {"annotations": made.annotations}, "spec": made.spec}

    def is_kept(serving):
        return serving["spec"]["schedulerName"] == "volcano"

    theirs = as_upstream_makes_it(limited())
    kept = after(limited(), theirs)
    with_args = limited()
    with_args["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["containers"][0]["args"] = ["-v"]
    stripped = after(limited(), None)
    stripped["spec"] |= {"plugins": [], "schedulerName": "volcano"}
    by_hand = clone(kept)
    by_hand["spec"]["template"]["roles"][0]["workerTemplate"]["spec"]["containers"][0]["image"] = "app:v2"

    assert is_kept(kept) and is_kept(after(limited(), kept))
    edited = [(limited("app:v2"), theirs), (limited(size=3), theirs), (with_args, kept), (limited(), stripped)]
    assert not any(is_kept(after(*each)) for each in (*edited, (limited(), by_hand)))


def test_a_take_over_relies_on_a_surge_only_once_the_crd_has_stored_it():
    def budget(spec):
        return spec["rolloutStrategy"]["rollingUpdateConfiguration"]

    def after(spec):
        return LeaderWorkerSets().translate(source, True, {"metadata": {}, "spec": spec}).spec

    source = limited(spec={"rolloutStrategy": {"rollingUpdateConfiguration": {"maxUnavailable": 0, "maxSurge": 1}}})

    first = after(as_upstream_makes_it(source)["spec"])

    assert budget(after(first)) == budget(source["spec"])
    del budget(first)["maxSurge"]
    assert budget(after(first)) == {"maxUnavailable": 1, "maxSurge": 1}
