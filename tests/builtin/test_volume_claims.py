import pytest

from kthena import MODEL_SERVING
from kthena.api import names
from kthena.k8s.kinds import POD
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.volume_claims import CLAIM
from tests.simulation.scenarios import each_state, running, uids
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template
from tests.unit.command_line import diff

DELETING = {"whenScaled": "Delete", "whenDeleted": "Delete"}


def claim(name="weights", size="500Gi"):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return {"metadata": {"name": name}, "spec": spec}


def model(tag="v1", groups=2, replicas=2, workers=1, size="500Gi", also=(), spec=None, **config):
    pod = template(tag, volumeMounts=[{"name": "weights", "mountPath": "/weights"}])
    chain = [plugin("volume-claims", **{"templates": [claim(size=size)]} | config), *also]
    return serving(role("a", replicas, workers, pod), replicas=groups, **{"plugins": chain} | (spec or {}))


def stopped(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"annotations": {names.STOP: "true"}}}


def after(simulation, *manifests):
    for manifest in manifests:
        simulation.server.apply(manifest)
        for _ in each_state(simulation, restarting=True):
            pass
    return uids(simulation, CLAIM)


def test_each_pod_in_scope_mounts_a_claim_of_its_own_from_each_template():
    chain = [plugin("volume-claims", {"target": "Worker"}, templates=[claim(), claim("cache")])]
    pod = template(pod={"volumes": [{"name": "cache", "emptyDir": {}}]})

    rendered = check_contract(serving(role("a", 1, 1, pod), plugins=chain))

    entry, worker = (each["spec"]["volumes"] for each in rendered.pods)
    wanted = {name: f"{name}-llm-0-a-0-1" for name in ("weights", "cache")}
    assert {each["name"]: each["persistentVolumeClaim"]["claimName"] for each in worker} == wanted
    assert entry == pod["spec"]["volumes"]
    assert {each["metadata"]["name"] for each in rendered.of_kind(CLAIM.kind)} == set(wanted.values())


@pytest.mark.parametrize(
    "edits",
    [
        [model("v2", **DELETING)],
        [model("v2", spec={"rolloutStrategy": BY_ROLE}, **DELETING)],
        [model("v2", workers=0, **DELETING)],
        [model("v2", spec={"rolloutStrategy": rolling(maxSurge=1, maxUnavailable=0)}, **DELETING)],
        [model("v2", also=[plugin("progressive-rollout")], **DELETING)],
        [model("v2", also=[plugin("progressive-rollout", strategy="resourceUtil")], **DELETING)],
        [stopped(model(**DELETING)), model(**DELETING)],
        [model(groups=1, also=[plugin("typo")], **DELETING)],
        [serving(role("a", 2, 1), replicas=2)],
        [model(), model(groups=0)],
    ],
    ids=[
        "rollout",
        "by-role",
        "fewer-workers",
        "surge",
        "stages",
        "room-first",
        "stop",
        "invalid",
        "removal",
        "retain",
    ],
)
def test_claims_outlive_all_but_a_lowered_count_with_delete(edits):
    simulation = running(model(**DELETING))
    before = uids(simulation, CLAIM)

    assert len(before) == 8 and before.items() <= after(simulation, *edits).items()


@pytest.mark.parametrize("policy", ["RoleRecreate", "ServingGroupRecreate"])
def test_a_rebuild_comes_back_on_the_same_claims(policy):
    simulation = running(manifest := model(spec={"recoveryPolicy": policy}, **DELETING))
    before, pods = uids(simulation, CLAIM), uids(simulation)

    simulation.server.remove(POD, "llm-0-a-0-1")

    assert after(simulation, manifest) == before and uids(simulation)["llm-0-a-0-0"] != pods["llm-0-a-0-0"]


@pytest.mark.parametrize("also", [(), (plugin("routed"),), (plugin("progressive-rollout"),)])
@pytest.mark.parametrize("lower", [{"groups": 1}, {"replicas": 1}])
def test_when_scaled_deletes_the_claims_of_what_was_scaled_away(lower, also):
    simulation = running(model(also=also))

    left = after(simulation, model(also=also, whenScaled="Delete", **lower))

    assert len(left) == 4 and set(left) == {f"weights-{pod}" for pod in simulation.server.pods}


def test_a_scale_down_that_is_taken_back_in_time_keeps_the_claims():
    simulation = running(model(**DELETING))
    before = uids(simulation, CLAIM)
    simulation.server.apply(model(groups=1, replicas=1, **DELETING))
    simulation.quiesce()

    assert after(simulation, model(**DELETING)) == before


def test_editing_a_template_reaches_only_new_claims_and_replaces_no_pod():
    simulation = running(model(groups=1, replicas=1, workers=0))
    pods = uids(simulation)

    after(simulation, model(groups=2, replicas=2, workers=0, size="1Ti"))

    claims = simulation.server.objects[CLAIM]
    sizes = {name: each["spec"]["resources"]["requests"]["storage"] for name, each in claims.items()}
    assert sizes.pop("weights-llm-0-a-0-0") == "500Gi" and list(sizes.values()) == ["1Ti"] * 3
    assert pods.items() <= uids(simulation).items()


def test_diff_warns_of_empty_claims_only_where_pods_get_new_names(tmp_path):
    surge = {"rolloutStrategy": rolling(maxSurge=1, maxUnavailable=0)}

    assert "empty claims" not in diff(tmp_path, model(), model("v2")).out
    assert "4 pods, such as llm-2-a-0-0, start on empty claims" in diff(tmp_path, model(), model("v2", spec=surge)).out


@pytest.mark.parametrize(
    ("templates", "message"),
    [
        ([], "config.templates"),
        ([claim(), claim()], "two templates are named 'weights'"),
        ([claim("Weights")], r"templates\[0\].metadata.name: must be a name"),
        ([claim(size="lots")], r"templates\[0\].spec.resources.requests.storage"),
    ],
)
def test_bad_config_is_named(templates, message):
    with pytest.raises(Rejected, match=message):
        render(model(templates=templates))


def test_retained_claims_are_reused_by_a_successor_and_go_with_it_only_on_delete(site):
    def claims():
        return {each["metadata"]["uid"]: each["metadata"].get("ownerReferences") for each in site.list(CLAIM)}

    small = {"groups": 1, "replicas": 1}
    site.up(model(**small))
    first = claims()
    assert list(first.values()) == [None, None]

    site.delete(MODEL_SERVING, "llm", propagationPolicy="Orphan")
    site.until(lambda: site.get() is None, "the ModelServing to go")
    site.up(model(**small))
    assert site.requests_after_touching_pods() == []
    assert claims() == first

    site.up(model(**small, whenDeleted="Delete"))
    site.until(lambda: all(claims().values()), "the claims to get their owner")
    site.up(model(**small))
    site.until(lambda: claims() == first, "them to lose it")
    site.delete(MODEL_SERVING, "llm")
    site.until(lambda: not site.list(POD), "the pods to go")
    site.up(model(**small, whenDeleted="Delete"))
    site.until(lambda: claims().keys() == first.keys() and all(claims().values()), "the claims to be taken back")

    site.delete(MODEL_SERVING, "llm")
    site.until(lambda: not claims(), "the claims to go")
