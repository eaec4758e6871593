import pytest

from kthena import MODEL_SERVING, Label, Plugin, container, hookimpl
from kthena.api import names
from kthena.client.client import ApiError
from kthena.controller.brake import FREE_REPEATS
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.k8s.objects import merge_patch
from kthena.plugins.registry import Registry
from kthena.state.in_place import ImageUpdate
from kthena.testing import check_contract
from tests.simulation import cluster
from tests.simulation.cluster import KEY, FaultyClient, is_ready
from tests.simulation.oracle import is_labelled
from tests.simulation.scenarios import condition, each_state, passes, refuse, running, uids
from tests.support.site import image
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template
from tests.unit.command_line import diff

SIDECAR = {"name": "side", "image": "side:v1", "restartPolicy": "Always"}
INIT = {"name": "fetch", "image": "fetch:v1"}


def model(tag="v1", *also, init=(SIDECAR, INIT), groups=3, container=None, **spec):
    pod = template(f"app:{tag}", pod={"initContainers": list(init)}, **container or {})
    roles = role("prefill"), role("decode", workers=1, pod=pod)
    return serving(*roles, replicas=groups, plugins=[plugin("in-place-update"), *also], **spec)


def staged(strategy, **more):
    return plugin("progressive-rollout", strategy=strategy, stepPercent=30, **more)


def decode_images(simulation):
    return {image(pod) for name, pod in simulation.server.pods.items() if "decode" in name}


def serving_decodes(simulation):
    return sum(is_ready(pod) and is_labelled(pod) for name, pod in simulation.server.pods.items() if "decode" in name)


@pytest.mark.parametrize("restarting", [False, True])
@pytest.mark.parametrize(
    ("also", "spec", "fewest"),
    [
        ((), {}, 2),
        ((), {"recoveryPolicy": "ServingGroupRecreate", "group": {"restartGracePeriodSeconds": 0}}, 2),
        ((plugin("role-rollout", maxUnavailableGroups=1),), {"rolloutStrategy": BY_ROLE}, 2),
        ((staged("resourceUtil"),), {}, 2),
        ((plugin("kueue", queue="a"), plugin("warm")), {}, 2),
    ],
    ids=["groups", "group-recreate", "roles", "stages", "kueue-and-hook"],
)
def test_every_pod_stays_within_the_budget(also, spec, fewest, restarting):
    simulation = running(model("v1", plugin("routed"), *also, **spec))
    before = uids(simulation)

    simulation.server.apply(model("v2", plugin("routed"), *also, **spec))

    assert min(serving_decodes(simulation) for _ in each_state(simulation, restarting=restarting)) == fewest
    assert uids(simulation) == before and decode_images(simulation) == {"app:v2"}
    assert simulation.status["currentRevision"] == simulation.status["updateRevision"]
    assert serving_decodes(simulation) == 3


@pytest.mark.parametrize(
    ("change", "is_in_place"),
    [
        ({"init": [SIDECAR | {"image": "side:v2"}, INIT]}, True),
        ({"init": [SIDECAR, INIT | {"image": "fetch:v2"}]}, False),
        ({"tag": "v2", "container": {"args": ["--more"]}}, False),
        # Its default pull policy differs, and a pod's cannot be changed.
        ({"tag": "latest"}, False),
    ],
    ids=["sidecar", "init-container", "arguments", "pull-policy"],
)
def test_only_the_images_of_long_running_containers_count_and_diff_agrees(change, is_in_place, tmp_path):
    simulation = running(model())
    before = uids(simulation)

    simulation.server.apply(model(**change))
    simulation.settle()

    assert (uids(simulation) == before) == is_in_place
    assert (
        f"decode: 6 pods {'updated in place' if is_in_place else 'replaced'}"
        in diff(tmp_path, model(), model(**change)).out
    )


@pytest.mark.parametrize(
    ("also", "spec"),
    [((), {"rolloutStrategy": rolling(maxUnavailable=0, maxSurge=1)}), ((staged("availability"),), {})],
    ids=["surge", "stages"],
)
def test_a_strategy_that_loses_no_capacity_still_loses_none(also, spec):
    simulation = running(model("v1", plugin("routed"), *also, **spec))

    simulation.server.apply(model("v2", plugin("routed"), *also, **spec))

    assert min(serving_decodes(simulation) for _ in each_state(simulation)) == 3
    assert decode_images(simulation) == {"app:v2"}


def test_a_replica_drains_first_is_updated_whole_and_is_warmed_again():
    chain = plugin("routed", drainSeconds=10), plugin("warm")
    simulation = running(model("v1", *chain, groups=1))
    simulation.server.apply(model("v2", *chain, groups=1))
    simulation.run()
    assert (serving_decodes(simulation), decode_images(simulation)) == (0, {"app:v1"})

    simulation.server.now += 11
    simulation.hooks = "hang"
    simulation.quiesce()
    assert decode_images(simulation) == {"app:v2"}
    simulation.run()
    assert serving_decodes(simulation) == 0

    simulation.hooks = "pass"
    simulation.settle()
    assert serving_decodes(simulation) == 1


def test_a_pod_that_is_not_updated_in_time_is_replaced():
    simulation = running(model(groups=1))
    before = uids(simulation)
    simulation.server.apply(model("v2", groups=1))
    simulation.quiesce()

    simulation.server.now += 599
    assert not [write for write in simulation.quiesce() if " Pod " in write]
    simulation.server.now += 3
    simulation.quiesce()
    simulation.settle()

    assert {name for name, _ in uids(simulation).items() - before.items()} == {"llm-0-decode-0-0", "llm-0-decode-0-1"}
    assert decode_images(simulation) == {"app:v2"} and simulation.status["availableReplicas"] == 1
    assert simulation.reconciler.tracked[KEY].rebuilds == {"UpdateTimedOut": 1}


class Pins(Plugin):
    """Sets the image from its config, and can copy it into a variable."""

    image: str = ""
    tells: bool = False

    @hookimpl
    def on_pod_create(self, pod):
        main = container(pod)
        main["image"] = self.image or main["image"]
        main["env"] += [{"name": "IMAGE", "value": main["image"]}] * self.tells


@pytest.mark.parametrize(
    ("old", "new", "tag", "is_in_place"),
    [({"image": "app:v1"}, {"image": "app:v2"}, "v1", True), ({"tells": True}, {"tells": True}, "v2", False)],
    ids=["a-plugin-changes-the-image", "a-plugin-derives-from-it"],
)
def test_pods_are_compared_after_plugins(monkeypatch, old, new, tag, is_in_place):
    monkeypatch.setattr(cluster, "REGISTRY", Registry({"pins": Pins}))
    simulation = running(model("v1", plugin("pins", **old)))
    before = uids(simulation)

    simulation.server.apply(model(tag, plugin("pins", **new)))
    simulation.settle()

    assert decode_images(simulation) == {"app:v2"} and (uids(simulation) == before) == is_in_place


def test_a_stage_that_fails_is_rolled_back():
    chain = plugin("routed"), staged("resourceUtil", stageTimeoutSeconds=60)
    simulation = running(model("v1", *chain))
    before = uids(simulation)

    simulation.server.apply(model("bad", *chain))
    simulation.settle()

    assert condition(simulation, "RolledOut")["reason"] == "RolledBack"
    assert uids(simulation) == before and decode_images(simulation) == {"app:v1"} and serving_decodes(simulation) == 3


def test_a_partition_holds_and_a_restart_still_replaces():
    simulation = running(model(rolloutStrategy=rolling(partition=2)))
    before = uids(simulation)

    simulation.server.apply(model("v2", rolloutStrategy=rolling(partition=2)))
    simulation.settle()
    assert uids(simulation) == before and simulation.status["updatedReplicas"] == 1

    simulation.server.now += 60
    stamp = simulation.server.put(MODEL_SERVING, simulation.server.objects[MODEL_SERVING][KEY[1]])
    asked = {names.RESTARTED_AT: stamp["metadata"]["creationTimestamp"]}
    simulation.server.apply(model("v3", annotations=asked))
    simulation.settle()
    assert not uids(simulation).items() & before.items() and decode_images(simulation) == {"app:v3"}


def test_a_real_server_takes_the_update_and_nothing_is_deleted(site):
    check_contract(model())
    site.up(model())
    before, history = site.uids(), site.history()

    site.up(model("v2", init=[SIDECAR | {"image": "side:v2"}, INIT]))

    assert site.uids() == before and history.fewest_ready(3) == 2
    pod = site.get(POD, "llm-0-decode-0-1")
    assert [each["image"] for each in pod["spec"]["initContainers"]] == ["side:v2", "fetch:v1"]
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 1
    assert [each["reason"] for each in site.events() if each["type"] == "Warning"] == []
    assert site.requests_after_touching_pods() == []


@pytest.mark.parametrize("next_tag", ["v1", "v3"])
@pytest.mark.parametrize("spec", [{}, {"rolloutStrategy": BY_ROLE}])
def test_an_edit_while_the_old_containers_are_stopping_waits_and_keeps_the_pods(next_tag, spec):
    simulation = running(model(**spec))
    before = uids(simulation)
    simulation.server.apply(model("v2", **spec))
    simulation.quiesce()

    simulation.server.apply(model(next_tag, **spec))
    simulation.quiesce()
    assert "app:v2" in decode_images(simulation)

    simulation.settle()
    assert uids(simulation) == before and decode_images(simulation) == {f"app:{next_tag}"}


def test_an_unchanged_role_may_crash_while_its_group_is_updated():
    simulation = running(model(groups=1))
    before = uids(simulation)
    simulation.server.apply(model("v2", groups=1))
    simulation.quiesce()

    simulation.server.report("llm-0-prefill-0-0", "exited")
    simulation.quiesce()

    assert not any("deletionTimestamp" in pod["metadata"] for pod in simulation.server.pods.values())
    assert uids(simulation) == before


def test_a_restart_that_the_controller_has_yet_to_see_is_not_taken_for_the_updates():
    simulation, name = running(model(groups=1)), "llm-0-decode-0-0"
    before = uids(simulation)
    pod = simulation.server.pods[name]
    restarted = pod["status"]["containerStatuses"][0] | {"restartCount": 1, "containerID": "containerd://second"}
    simulation.server.put(POD, pod | {"status": pod["status"] | {"containerStatuses": [restarted]}})
    simulation.server.apply(model("v2", groups=1))

    for _ in ("the dry run", "the updates"):
        simulation.caches.deliver({MODEL_SERVING, CONTROLLER_REVISION, CONFIG_MAP})
        simulation.reconcile()
    assert [image(simulation.server.pods[each]) for each in (name, "llm-0-decode-0-1")] == ["app:v1", "app:v2"]

    simulation.quiesce()
    assert ImageUpdate.of(simulation.server.pods[name]).restarts == {restarted["name"]: 2}
    assert simulation.status["availableReplicas"] == 0 and condition(simulation, "Reconciled")["status"] == "True"
    simulation.settle()
    assert uids(simulation) == before and simulation.status["availableReplicas"] == 1


def test_a_pod_that_someone_keeps_changing_is_named(monkeypatch):
    simulation, update = running(model(groups=1)), FaultyClient.update

    async def overtaken(self, kind, namespace, body, **options):
        if (name := body["metadata"]["name"]) == "llm-0-decode-0-0":
            simulation.server.put(POD, simulation.server.pods[name])
        return await update(self, kind, namespace, body, **options)

    monkeypatch.setattr(FaultyClient, "update", overtaken)
    simulation.server.apply(model("v2", groups=1))
    passes(simulation, 5)

    assert "llm-0-decode-0-0: someone keeps changing the pod" in condition(simulation, "Reconciled")["message"]


@pytest.mark.parametrize("statuses", [[409], [500, 409]])
def test_one_conflict_is_not_reported(monkeypatch, statuses):
    simulation, update, left = running(model(groups=1)), FaultyClient.update, list(statuses)

    async def refused(self, kind, namespace, body, **options):
        if body["metadata"]["name"] == "llm-0-decode-0-0" and left:
            raise ApiError(left.pop(0), "not now")
        return await update(self, kind, namespace, body, **options)

    monkeypatch.setattr(FaultyClient, "update", refused)
    simulation.server.apply(model("v2", groups=1))

    for _ in range(8):
        passes(simulation, 1)
        assert "UpdateRefused" not in str(simulation.status)
    assert not left


def test_a_pod_that_cannot_be_taken_out_of_traffic_keeps_its_image_and_so_do_its_workers(monkeypatch):
    simulation = running(model("v1", plugin("routed", drainSeconds=0), groups=1))
    refuse(monkeypatch, "patch", POD)

    simulation.server.apply(model("v2", plugin("routed", drainSeconds=0), groups=1))
    simulation.run()

    assert decode_images(simulation) == {"app:v1"} and condition(simulation, "Reconciled")["reason"] == "UpdateRefused"


def admit_with(simulation, name, change):
    """A webhook that edits the metadata of one pod on each write."""
    put = simulation.server.put

    def edited(kind, obj):
        return put(kind, merge_patch(obj, {"metadata": change()}) if obj["metadata"]["name"] == name else obj)

    simulation.server.put = edited
    edited(POD, simulation.server.pods[name])


def test_a_label_that_keeps_being_removed_does_not_hold_the_update():
    simulation = running(model(groups=1))
    before = uids(simulation)
    admit_with(simulation, "llm-0-decode-0-1", lambda: {"labels": {Label.ROLE_ID: None}})

    simulation.server.apply(model("v2", groups=1))
    simulation.run()

    assert decode_images(simulation) == {"app:v2"} and uids(simulation) == before


def test_an_update_that_keeps_being_undone_is_slowed_down():
    simulation, name = running(model(groups=1)), "llm-0-decode-0-1"
    labels = simulation.server.pods[name]["metadata"]["labels"]
    admit_with(simulation, name, lambda: {"labels": labels, "annotations": {"seen": str(simulation.server.version)}})

    simulation.server.apply(model("v2", groups=1))

    assert passes(simulation, 60).count(f"update Pod {name}") == FREE_REPEATS + 1


def test_a_real_server_keeps_what_others_have_put_on_a_pod(site):
    site.up(model(groups=1))
    theirs = {"labels": {"team": "a"}, "annotations": {"note": "b"}}
    site.patch(POD, "llm-0-decode-0-0", {"metadata": theirs, "spec": {"activeDeadlineSeconds": 9000}})
    managers = {each["manager"] for each in site.get(POD, "llm-0-decode-0-0")["metadata"]["managedFields"]}

    site.up(model("v2", groups=1))

    pod = site.get(POD, "llm-0-decode-0-0")
    assert image(pod) == "app:v2" and pod["spec"]["activeDeadlineSeconds"] == 9000
    assert all(theirs[key].items() <= pod["metadata"][key].items() for key in theirs)
    assert {each["manager"] for each in pod["metadata"]["managedFields"]} == managers


def test_a_restart_count_that_a_reboot_has_reset_is_no_unfinished_update():
    simulation = running(model(groups=1))
    simulation.server.apply(model("v2", groups=1))
    simulation.settle()
    simulation.server.now += 86400

    pod = simulation.server.pods["llm-0-decode-0-0"]
    pod["status"]["containerStatuses"][0] |= {"restartCount": 0, "containerID": "containerd://after-the-reboot"}
    simulation.server.put(POD, pod)

    assert simulation.quiesce() == [] and simulation.status["availableReplicas"] == 1
