"""Revisions and rollouts on a real API server."""

import json

import pytest

from kthena import Label
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.sandbox.processes import Process, kthena_command
from tests.support.site import POD_GROUP
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

REPLICA = (Label.GROUP_NAME, Label.ROLE_ID)


def version(image, *, workers=0, behaviour=None, **spec):
    return serving(role(workers=workers, pod=template(image, behaviour=behaviour)), **spec)


def stamps(site):
    return {
        name: next((each["value"] for each in pod["spec"]["containers"][0]["env"] if each["name"] == "STAMP"), None)
        for name, pod in site.pods().items()
    }


def revisions(site):
    return {each["metadata"]["name"]: each for each in site.list(CONTROLLER_REVISION)}


def test_groups_roll_within_max_unavailable_and_each_pod_is_made_once(site):
    site.up(version("app:v1", workers=1, replicas=4))
    history = site.history()

    site.up(version("app:v2", workers=1, replicas=4, rolloutStrategy=rolling(maxUnavailable="50%")))

    assert set(site.images().values()) == {"app:v2"} and site.groups() == [0, 1, 2, 3]
    assert (history.fewest_ready(2), history.most_existing()) == (2, 4)
    assert list(history.created().values()) == [1] * 8
    assert not any(each["verb"] == "deletecollection" for each in site.requests())


def test_a_bad_template_stops_the_rollout_and_the_fix_replaces_the_broken_groups_first(site):
    spec = {"replicas": 4, "rolloutStrategy": rolling(maxUnavailable=2)}
    site.up(version("app:v1", **spec))
    history = site.history()

    site.apply(version("missing:v2", **spec))
    site.condition("PodsHealthy", False, "ImagePullBackOff")
    site.settled()

    assert list(site.images().values()) == ["app:v1", "app:v1", "missing:v2", "missing:v2"]
    assert site.condition("UpdateInProgress", True) and site.condition("Ready", True)
    site.up(version("app:v3", **spec))
    assert history.fewest_ready(1) == 2 and set(site.images().values()) == {"app:v3"}


def test_a_revert_in_mid_rollout_reuses_the_revision_and_spares_the_pods_already_on_it(site):
    first = site.up(version("app:v1", replicas=3))["status"]["updateRevision"]
    before, stored = site.uids(), revisions(site)[f"llm-{first}"]
    site.apply(version("unready:v2", replicas=3))
    site.until(lambda: "unready:v2" in site.images().values())

    assert site.up(version("app:v1", replicas=3))["status"]["updateRevision"] == first

    assert [site.uids()[name] == uid for name, uid in before.items()] == [True, True, False]
    reused = revisions(site)[f"llm-{first}"]
    assert (reused["metadata"]["uid"], reused["data"]) == (stored["metadata"]["uid"], stored["data"])
    assert (stored["revision"], reused["revision"], reused["data"]["formatVersion"]) == (1, 3, 1)


def test_a_revision_can_be_patched_whatever_text_and_numbers_it_holds(site):
    script = template(args=["a && b > /dev/null < \u2028 é \b"])
    numbers = plugin("stamp", numbers=[0.5, 1e-6, 1e-7, 1.5e20, 1e21, 3.0])
    site.up(serving(role(pod=script), plugins=[numbers]))
    (name,) = revisions(site)

    for style in ("merge-patch", "strategic-merge-patch"):
        patch, path = {"metadata": {"labels": {"style": style}}}, CONTROLLER_REVISION.path(site.namespace, name)
        site.api.run(site.api.client.request("PATCH", path, patch, None, f"application/{style}+json"))
        assert revisions(site)[name]["metadata"]["labels"]["style"] == style


def test_history_keeps_what_is_in_use_and_the_limit(site):
    spec = {"replicas": 2, "revisionHistoryLimit": 1, "rolloutStrategy": rolling(partition=1)}
    site.up(version("app:v1", **spec))

    for number in range(2, 6):
        site.apply(version(f"app:v{number}", **spec))
        site.until(lambda: site.images().get("llm-1-server-0-0") == f"app:v{number}")  # noqa: B023

    site.until(lambda: sorted(each["revision"] for each in revisions(site).values()) == [1, 4, 5], "the pruning")


def test_another_spelling_hasher_or_live_field_restarts_nothing(site):
    def spelled(cpu, port, **extra):
        return template(resources={"requests": {"cpu": cpu}}, ports=[{"containerPort": 80, **port}], **extra)

    site.up(serving(role("a", pod=spelled(1, {})), role("b"), plugins=[plugin("stamp")]))
    before = site.uids()

    chain = [plugin("same-hash"), plugin("stamp", value="default", note="edited"), plugin("volcano-gang")]
    site.up(serving(role("b"), role("a", pod=spelled("1000m", {"protocol": "TCP"}, args=[])), plugins=chain))
    site.settled()

    assert site.uids() == before and len(revisions(site)) == 1


def test_a_hash_collision_hides_no_edit(site):
    site.up(version("app:v1", plugins=[plugin("same-hash")]))

    status = site.up(version("app:v2", plugins=[plugin("same-hash")]))["status"]

    assert list(revisions(site)) == ["llm-same", "llm-same-1"] and status["collisionCount"] == 1
    assert set(site.images().values()) == {"app:v2"}


def test_a_plugin_edit_under_role_rolling_replaces_only_the_roles_in_its_scope(site):
    def with_stamp(value):
        chain = [plugin("stamp", {"roles": ["decode"]}, value=value)]
        return serving(role("prefill"), role("decode"), plugins=chain, rolloutStrategy=BY_ROLE)

    site.up(with_stamp("old"))
    prefill = site.uids()["llm-0-prefill-0-0"]

    site.up(with_stamp("new"))

    assert stamps(site) == {"llm-0-decode-0-0": "new", "llm-0-prefill-0-0": None}
    assert site.uids()["llm-0-prefill-0-0"] == prefill


def test_a_role_is_replaced_when_another_roles_arrival_changes_its_pods_and_not_when_its_image_does(site):
    def split(*roles):
        quick = plugin("gateway-route", gateways=[{"name": "gw"}], drainSeconds=0)
        return serving(*roles, role("decode"), plugins=[plugin("endpoint-picker"), quick], rolloutStrategy=BY_ROLE)

    def sidecars():
        return [each["name"] for each in site.get(POD, "llm-0-decode-0-0")["spec"].get("initContainers", ())]

    site.up(split())
    assert sidecars() == []

    site.up(split(role("prefill")))

    assert sidecars() == ["llm-d-routing-sidecar"]
    decode = site.uids()["llm-0-decode-0-0"]
    site.up(split(role("prefill", pod=template("app:v2"))))
    site.settled()
    assert site.images()["llm-0-prefill-0-0"] == "app:v2" and site.uids()["llm-0-decode-0-0"] == decode


def test_upgrading_a_plugin_restarts_no_role_even_if_it_now_tells_two_revisions_apart(site, tmp_path):
    spec = {"plugins": [plugin("upgradable", folder=str(tmp_path))], "rolloutStrategy": BY_ROLE}
    site.up(serving(role("decode"), **spec))
    decode = site.uids()
    site.up(serving(role("decode"), role("prefill"), **spec))
    before = site.uids()
    assert decode.items() < before.items()

    site.stop_controller()
    (tmp_path / "upgraded").touch()
    site.start_controller()
    site.settled()

    assert site.uids() == before and site.status()["updatedReplicas"] == 1
    site.replace_pod("llm-0-prefill-0-0")
    assert "ROLES" in [each["name"] for each in site.get(POD, "llm-0-prefill-0-0")["spec"]["containers"][0]["env"]]
    assert decode.items() < site.uids().items()


def test_roles_roll_by_their_own_budget_partition_and_surge_and_can_be_added_and_removed(site):
    site.up(serving(role("a", 4), role("b", 2), role("gone"), rolloutStrategy=BY_ROLE))
    history, new = site.history(), template("app:v2")

    edited = (role("a", 4, pod=new, maxUnavailable=2, partition=1), role("b", 2, pod=new, maxUnavailable=0, maxSurge=1))
    site.apply(serving(*edited, role("added", pod=new), rolloutStrategy=BY_ROLE))

    names_left = [f"llm-0-{each}-0" for each in ("a-0", "a-1", "a-2", "a-3", "added-0", "b-0", "b-1")]
    expected = dict.fromkeys(names_left, "app:v2") | {"llm-0-a-0-0": "app:v1"}
    site.until(lambda: site.images() == expected and site.status()["availableReplicas"] == 1, "the rollout")
    assert (history.fewest_ready(1, key=REPLICA, role="a"), history.most_existing(key=REPLICA, role="a")) == (2, 4)
    assert (history.fewest_ready(1, key=REPLICA, role="b"), history.most_existing(key=REPLICA, role="b")) == (2, 3)
    site.until(lambda: site.get(POD_GROUP, "llm-0")["spec"]["minMember"] == 7, "the gang")


def test_surge_keeps_every_group_serving_and_ends_with_the_same_ordinals(site):
    site.up(version("app:v1", replicas=4))
    history = site.history()

    site.apply(version("app:v2", replicas=4, rolloutStrategy=rolling(maxUnavailable=0, maxSurge=1, partition="50%")))
    half = {f"llm-{group}-server-0-0": "app:v1" if group < 2 else "app:v2" for group in range(4)}
    site.until(lambda: site.images() == half and site.status()["availableReplicas"] == 4, "the first half")
    site.up(version("app:v2", replicas=4, rolloutStrategy=rolling(maxUnavailable=0, maxSurge="25%")))

    assert site.groups() == [0, 1, 2, 3] and set(site.images().values()) == {"app:v2"}
    assert (history.fewest_ready(1), history.most_existing()) == (4, 5)
    surge = [pod for pods in history.states() for pod in pods if pod["metadata"]["name"] == "llm-4-server-0-0"]
    assert {pod["spec"]["containers"][0]["image"] for pod in surge} == {"app:v2"}


def test_a_protected_group_comes_back_as_it_was(site):
    site.up(version("app:v1", workers=1, replicas=2, plugins=[plugin("stamp", value="old")]))
    edit = {"plugins": [plugin("stamp", value="new")], "rolloutStrategy": rolling(partition=1)}
    site.apply(version("app:v2", workers=2, replicas=2, recoveryPolicy="ServingGroupRecreate", **edit))
    site.until(lambda: "llm-1-server-0-2" in site.pods() and site.status()["availableReplicas"] == 2)
    before = site.uids()

    site.delete(POD, "llm-0-server-0-1")

    site.until(lambda: len(site.uids().items() - before.items()) == 2 and site.status()["availableReplicas"] == 2)
    site.settled()
    assert list(site.images().values()) == ["app:v1"] * 2 + ["app:v2"] * 3
    assert list(stamps(site).values()) == ["old"] * 2 + ["new"] * 3
    assert [each["spec"]["minMember"] for each in site.list(POD_GROUP)] == [2, 3]
    assert (site.status()["updatedReplicas"], site.status()["currentReplicas"]) == (1, 1)


@pytest.mark.parametrize("restart", [False, True], ids=["one-controller", "restarted"])
def test_protected_groups_keep_their_revision_through_a_stop_and_start(site, restart):
    spec = {"replicas": 3, "rolloutStrategy": rolling(partition=2)}
    site.up(version("app:v1", **spec))
    site.apply(version("app:v2", **spec))
    split = ["app:v1", "app:v1", "app:v2"]
    site.until(lambda: list(site.images().values()) == split and site.status()["availableReplicas"] == 3)

    site.annotate(names.STOP, "true")
    site.until(lambda: not site.pods(), "the stop")
    site.settled()
    if restart:
        site.start_controller()
    history = site.history()
    site.annotate(names.STOP, None)

    site.until(lambda: site.status()["availableReplicas"] == 3, "the start")
    site.settled()
    assert list(site.images().values()) == split and list(history.created().values()) == [1] * 3


def test_an_old_entry_pod_never_gets_a_new_worker(site):
    site.up(version("app:v1", replicas=2))
    history = site.history()

    site.up(version("app:v1", workers=1, replicas=2))

    for pods in history.states():
        labels = [pod["metadata"]["labels"] for pod in pods]
        assert len({(each[Label.GROUP_NAME], each[Label.REVISION]) for each in labels}) == len(
            {each[Label.GROUP_NAME] for each in labels}
        )
    assert len(site.pods()) == 4 and history.fewest_ready(1) == 1


def test_a_template_that_the_server_refuses_deletes_nothing(site):
    site.up(version("app:v1", replicas=2))
    before = site.uids()

    site.apply(serving(role(pod=template("app:v2", comand=["serve"])), replicas=2))

    assert "comand" in site.condition("Ready", False, "PodRefused")["message"]
    assert site.event("PodRefused")["type"] == "Warning"
    site.settled()
    assert site.uids() == before
    site.up(version("app:v2", replicas=2))


def test_a_full_quota_does_not_hold_a_rollout_back(site):
    site.up(version("app:v1"))
    site.limit_pods(1)

    site.up(version("app:v2"))

    assert set(site.images().values()) == {"app:v2"}


def test_while_a_quota_refuses_the_revision_groups_heal_and_the_status_follows_the_pods(site):
    site.up(version("app:v1", replicas=2))
    site.limit_revisions(1)
    before = site.uids()

    site.apply(version("app:v2", replicas=2))

    assert "exceeded quota" in site.condition("Reconciled", False, "CreateRefused")["message"]
    site.replace_pod("llm-0-server-0-0")
    site.settled()
    assert set(site.images().values()) == {"app:v1"} and site.uids()["llm-1-server-0-0"] == before["llm-1-server-0-0"]
    for ready in (False, True):
        for pod in before:
            site.set_ready(pod, ready)
        site.condition("Ready", ready)
        site.until(lambda: site.status()["availableReplicas"] == 2 * ready, "the count")  # noqa: B023
    assert site.condition("Reconciled", False, "CreateRefused") and site.status()["updatedReplicas"] == 0

    site.limit_revisions(2)
    site.available()
    assert set(site.images().values()) == {"app:v2"} and site.condition("Reconciled", True)


def test_while_the_chain_is_broken_nothing_rolls_and_groups_heal_from_their_revision(site):
    site.up(version("app:v1", replicas=2, plugins=[plugin("stamp", value="kept")]))
    before = site.uids()

    site.apply(version("app:v2", replicas=2, plugins=[plugin("stmp"), plugin("stamp", vaule="x")]))

    message = site.condition("Reconciled", False, "InvalidPlugin")["message"]
    assert "spec.plugins[0].name" in message and "did you mean 'stamp'?" in message
    assert "spec.plugins[1].config.vaule" in message and "did you mean 'value'?" in message
    site.until(lambda: len(site.events("InvalidPlugin")) == 2, "a warning for each")
    assert all(each["type"] == "Warning" and each["message"] in message for each in site.events("InvalidPlugin"))
    site.delete(POD, "llm-0-server-0-0")
    site.until(lambda: len(site.uids().items() - before.items()) == 1, "the repair")
    site.settled()
    assert set(site.images().values()) == {"app:v1"} and set(stamps(site).values()) == {"kept"}
    assert site.uids()["llm-1-server-0-0"] == before["llm-1-server-0-0"]


def test_losing_the_record_or_the_revision_restarts_nothing(site):
    site.up(version("app:v1", workers=1, replicas=2))
    before, (revision,) = site.uids(), revisions(site)

    site.patch(CONFIG_MAP, names.record_name("llm"), {"data": {"record": "{damaged"}})
    site.settled()
    site.delete(CONFIG_MAP, names.record_name("llm"))
    site.delete(CONTROLLER_REVISION, revision)
    site.settled()

    assert site.uids() == before and list(revisions(site)) == [revision] and len(site.record().groups) == 2


def test_history_undo_restart_and_status_commands(site):
    def two_roles(image, replicas):
        return serving(role("prefill", pod=template(image)), role("decode"), replicas=replicas)

    site.up(two_roles("app:v1", 1))
    site.up(two_roles("app:v2", 2))
    entries = json.loads(site.kthena("rollout", "history", "llm", "-o", "json").stdout)
    assert [(each["number"], each["spec"], each["pods"]) for each in entries] == [(1, False, 0), (2, True, 4)]
    assert "there is no revision 7; stored: 1, 2" in site.kthena("rollout", "undo", "llm", "--to-revision", "7").stderr

    site.kthena("rollout", "undo", "llm")
    assert site.kthena("rollout", "status", "llm").stdout.endswith("llm is rolled out\n")
    assert list(site.images().values()) == ["app:v1"] * 4

    before, history = site.uids(), site.history()
    site.kthena("rollout", "restart", "llm", "--role", "decode")
    assert site.kthena("rollout", "status", "llm").returncode == 0
    assert sorted(history.created()) == ["llm-0-decode-0-0", "llm-1-decode-0-0"] and history.fewest_ready(2) == 1
    restarted = site.uids()
    assert len(restarted.items() & before.items()) == 2
    site.annotate(names.role_restarted_at("decode"), None)
    site.settled()
    assert site.uids() == restarted

    site.set_status("llm-1-decode-0-0", site.waiting("llm-1-decode-0-0", "ErrImagePull"))
    site.condition("PodsHealthy", False)
    tree = site.kthena("status", "llm").stdout
    for part in ("WorkloadsReady", "DecodeRoleReady", "llm-1", "decode-0", "ImagePullBackOff", entries[0]["revision"]):
        assert part in tree, tree


def test_status_watch_shows_each_change(site, tmp_path):
    site.up(version("app:v1"))
    command = kthena_command("status", "llm", "--watch", "--kubeconfig", site.box.kubeconfig, "-n", site.namespace)
    watcher = Process("watcher", command, tmp_path)
    site.cleanup.callback(watcher.stop)
    watcher.wait_until(lambda: "app:v1" in watcher.output())

    site.apply(version("missing:v2"))

    site.until(lambda: "cannot pull the image missing:v2" in watcher.output(), "the cause to be shown")


def test_five_kills_during_a_rollout_break_no_budget_and_make_each_pod_once(site):
    site.up(version("app:v1", workers=1, replicas=16))
    history = site.history()
    site.apply(version("app:v2", workers=1, replicas=16))

    for kill in range(5):
        # Alternately in the middle of a deletion and of a creation.
        verb = ("delete", "create")[kill % 2]
        done = site.count(verb, POD)
        site.until(lambda: site.count(verb, POD) > done, f"a {verb}", every=0.002)  # noqa: B023
        site.stop_controller(kill=True)
        assert "app:v1" in site.images().values(), "the rollout ended before the last kill"
        site.start_controller(wait=False)

    site.available()
    assert history.fewest_ready(2) == 15 and history.most_existing() == 16
    assert list(history.created().values()) == [1] * 32
