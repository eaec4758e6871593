import pytest

from kthena import MODEL_SERVING
from kthena.api import names
from kthena.k8s.kinds import POD
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.volume_claims import CLAIM
from tests.builtin.test_autoscaler_roles import ask, of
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


@pytest.mark.parametrize(
    "rest", [model(workers=0), serving(role("a", 2, 1), replicas=2), serving(role("b"), replicas=2)]
)
def test_a_claim_that_the_spec_no_longer_asks_for_loses_its_ends(rest):
    simulation = running(model(**DELETING))
    before = uids(simulation, CLAIM)

    assert after(simulation, rest, rest | {"spec": rest["spec"] | {"replicas": 1}}) == before
    assert not any(each["metadata"].get("ownerReferences") for each in simulation.server.objects[CLAIM].values())


def test_an_entry_does_not_take_the_lifetime_of_another_that_is_left():
    def of(*chain):
        return serving(role("p"), role("d"), plugins=list(chain), rolloutStrategy=rolling(partition=1))

    kept = plugin("volume-claims", {"roles": ["p"]}, templates=[claim()])
    deleting = plugin("volume-claims", {"roles": ["d"]}, templates=[claim()], **DELETING)
    simulation = running(of(kept, deleting))

    after(simulation, of(deleting))

    owned = [name for name, each in simulation.server.objects[CLAIM].items() if "ownerReferences" in each["metadata"]]
    assert owned == ["weights-llm-0-d-0-0"]


@pytest.mark.parametrize("is_staged", [False, True])
def test_the_extra_group_of_a_stage_that_is_called_off_was_not_scaled_away(is_staged):
    stages = [plugin("progressive-rollout", stepPercent=50)]
    simulation = running(model(also=stages, **DELETING))
    simulation.server.apply(model("v2", also=stages, **DELETING))
    simulation.quiesce()
    before = uids(simulation, CLAIM)

    edit = {"also": stages, "spec": {"rolloutStrategy": rolling(partition=2)}} if is_staged else {}
    assert len(before) == 12 and after(simulation, model("v2", **edit, **DELETING)) == before


@pytest.mark.parametrize("also", [(), (plugin("progressive-rollout", strategy="resourceUtil"),)])
@pytest.mark.parametrize("lower", [{"groups": 1}, {"replicas": 1}])
def test_units_come_back_on_their_claims_after_a_scale_down_that_left_a_gap(lower, also):
    simulation = running(model(also=also, **DELETING))
    for group in (0, 1)[: 1 + ("replicas" in lower)]:
        simulation.server.report(f"llm-{group}-a-0-0", "unready")
    simulation.server.apply(smaller := model(also=also, **lower, **DELETING))
    simulation.quiesce()
    before = after(simulation, smaller)

    newer = model("v2", also=also, **lower, **DELETING)
    assert "weights-llm-0-a-0-0" not in before and after(simulation, newer, stopped(newer), newer) == before


def test_a_rollout_keeps_a_replica_on_its_claim_though_a_lower_ordinal_has_an_older_one():
    simulation = running(model(groups=1))
    simulation.server.report("llm-0-a-0-0", "unready")
    simulation.server.apply(smaller := model(groups=1, replicas=1))
    simulation.quiesce()
    claims, pods = after(simulation, smaller), uids(simulation)

    assert "weights-llm-0-a-0-0" in claims and "llm-0-a-0-0" not in pods
    assert after(simulation, model("v2", groups=1, replicas=1)) == claims
    assert uids(simulation).keys() == pods.keys() and not uids(simulation).items() & pods.items()


def test_a_group_on_an_old_revision_gets_claims_from_the_template_as_it_is_now():
    simulation = running(model(groups=1, size="1Gi"))

    after(simulation, model("v2", size="2Gi", spec={"rolloutStrategy": rolling(partition=2)}))

    assert simulation.server.objects[CLAIM]["weights-llm-1-a-0-0"]["spec"]["resources"]["requests"]["storage"] == "2Gi"


def test_diff_warns_of_claims_that_are_deleted(tmp_path):
    assert "deleted" not in diff(tmp_path, model(), model(groups=1)).out
    warning = "4 claims, such as weights-llm-1-a-0-0, are deleted"
    assert warning in diff(tmp_path, model(**DELETING), model(groups=1, **DELETING)).out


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
    site.up(model(**small, workers=0))
    site.until(lambda: claims() == first, "them to lose it, also the one that no pod uses")
    site.delete(MODEL_SERVING, "llm")
    site.until(lambda: not site.list(POD), "the pods to go")
    site.up(model(**small, whenDeleted="Delete"))
    site.until(lambda: claims().keys() == first.keys() and all(claims().values()), "the claims to be taken back")

    site.delete(MODEL_SERVING, "llm")
    site.until(lambda: not claims(), "the claims to go")


def test_the_odd_replica_of_a_total_returns_to_its_claims_after_a_stop():
    manifest = model(workers=0, also=[of("a")], whenScaled="Delete")
    simulation = running(manifest)
    simulation.server.report("llm-0-a-1-0", "unready")
    ask(simulation, 3, "a")
    before = after(simulation, manifest)

    assert "weights-llm-1-a-1-0" in before and after(simulation, stopped(manifest), manifest) == before
