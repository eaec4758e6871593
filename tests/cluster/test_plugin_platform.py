"""What the core does for plugins, on a real API server: failures, ready hooks, companions, conditions and stop."""

import json

import pytest

from kthena import Label, find_condition
from kthena.api import names
from kthena.k8s.kinds import POD
from kthena.plugins.operator_settings import OperatorChoices
from kthena.plugins.registry import Registry
from tests.support.plugins import CLASSES, CONFIG_MAP, DEPLOYMENT, JOB, PRIORITY_CLASS, SECRET
from tests.support.site import POD_GROUP, SERVICE, Site
from tests.support.specs import plugin, role, rolling, serving, template


def calls(folder):
    return (folder / "calls").read_text().split() if (folder / "calls").exists() else []


def declaring(*objects, **spec):
    return serving(plugins=[plugin("declare", objects=list(objects))], **spec)


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def test_a_failing_create_hook_is_named_leaves_no_half_group_and_is_retried(site, tmp_path):
    (tmp_path / "on_pod_create").touch()

    site.apply(serving(role(workers=1), replicas=2, plugins=[plugin("flaky", folder=str(tmp_path))]))

    message = site.condition("Reconciled", False, "PluginFailed")["message"]
    assert message == "plugin 'flaky' failed in on_pod_create: RuntimeError: on_pod_create is out of order"
    assert site.event("PluginFailed")["message"] == message and site.groups() == [0]
    (tmp_path / "on_pod_create").unlink()
    site.available()


def test_a_failing_scorer_postpones_the_scale_down(site, tmp_path):
    site.up(serving(replicas=3, plugins=[plugin("flaky", folder=str(tmp_path))]))
    (tmp_path / "deletion_cost").touch()

    site.scale(2)

    assert "'flaky' failed in deletion_cost" in site.condition("Reconciled", False, "PluginFailed")["message"]
    assert site.groups() == [0, 1, 2]
    (tmp_path / "deletion_cost").unlink()
    site.available()
    assert site.groups() == [1, 2]


def test_a_pod_is_available_and_serves_only_after_its_ready_hooks(site, tmp_path):
    chain = [plugin("routed"), plugin("gate", folder=str(tmp_path)), plugin("async-gate", folder=str(tmp_path))]
    site.apply(serving(role(workers=1), plugins=chain))

    message = site.condition("Reconciled", False, "PluginFailed")["message"]
    assert "pod llm-0-server-0-" in message and "'gate' failed in on_pod_ready: ConnectionError" in message
    assert site.status()["availableReplicas"] == 0 and not site.list(POD, {Label.SERVING: "true"})
    assert not list(tmp_path.glob("llm-*"))

    (tmp_path / "open").touch()
    site.available()

    assert sorted(path.name for path in tmp_path.glob("llm-*")) == ["llm-0-server-0-0", "llm-0-server-0-1"]
    (served,) = site.until(lambda: site.list(POD, {Label.SERVING: "true"}))
    assert served["metadata"]["name"] == "llm-0-server-0-0"
    history = site.history()
    site.scale(0)
    site.available()
    going = [pod for pods in history.states() for pod in pods if "deletionTimestamp" in pod["metadata"]]
    assert going and not any(Label.SERVING in pod["metadata"]["labels"] for pod in going)


def test_adding_a_ready_hook_takes_nothing_away_and_a_waiting_pod_is_not_expendable(site, tmp_path):
    gate = [plugin("gate", folder=str(tmp_path))]
    site.up(serving(replicas=3))
    before = site.uids()

    site.apply(serving(replicas=3, plugins=gate))
    site.until(lambda: len(set(calls(tmp_path))) == 3, "the hook to be tried")
    site.settled()
    assert site.status()["availableReplicas"] == 3 and site.uids() == before

    history = site.history()
    site.apply(serving(role(pod=template("app:v2")), replicas=3, plugins=gate))
    site.until(lambda: calls(tmp_path) and site.images().get("llm-2-server-0-0") == "app:v2")
    site.settled()
    assert list(site.images().values()) == ["app:v1", "app:v1", "app:v2"]
    (tmp_path / "open").touch()
    site.available()
    assert history.fewest_ready(1) == 2


@pytest.mark.parametrize("restart", [False, True], ids=["one-controller", "restarted"])
def test_a_typo_in_a_ready_hooks_config_lets_no_pod_past_the_hook(site, tmp_path, restart):
    site.up(serving(replicas=2, plugins=[plugin("routed")]))
    site.up(serving(replicas=2, plugins=[plugin("routed"), plugin("gate", folder=str(tmp_path))]))

    site.apply(serving(replicas=2, plugins=[plugin("routed"), plugin("gate", fodler=str(tmp_path))]))
    site.condition("SpecValid", False)
    if restart:
        site.start_controller()
    site.replace_pod("llm-0-server-0-0")
    site.settled()

    assert site.in_traffic() == ["llm-1-server-0-0"] and site.status()["availableReplicas"] == 1
    (tmp_path / "open").touch()
    site.until(lambda: len(site.in_traffic()) == 2, "the last valid hook to pass")


@pytest.mark.parametrize(
    "typo",
    [{"plugins": [plugin("routed"), plugin("stmp")]}, {"rolloutStrategy": rolling(maxUnavailable=0)}],
    ids=["in-the-chain", "elsewhere"],
)
def test_a_typo_revives_no_ready_hook_that_was_removed(site, tmp_path, typo):
    spec = {"replicas": 2, "plugins": [plugin("routed")]}
    (tmp_path / "open").touch()
    site.up(serving(replicas=2, plugins=[plugin("routed"), plugin("gate", folder=str(tmp_path))]))
    site.up(serving(**spec))
    (tmp_path / "open").unlink()
    site.replace_pod("llm-0-server-0-0")
    site.until(lambda: len(site.in_traffic()) == 2, "the new pod to serve")
    before = calls(tmp_path)

    site.apply(serving(**spec | typo))
    site.condition("SpecValid", False)
    site.set_ready("llm-0-server-0-0", False)
    site.until(lambda: site.in_traffic() == ["llm-1-server-0-0"], "the unready pod to leave")
    site.set_ready("llm-0-server-0-0")
    site.replace_pod("llm-1-server-0-0")
    site.settled()

    assert len(site.in_traffic()) == 2 and calls(tmp_path) == before


def test_a_hook_that_hangs_on_100_pods_holds_up_nothing_else_and_a_restart_remembers(site, tmp_path):
    hung, passed = tmp_path / "hung", tmp_path / "passed"
    for folder in (hung, passed):
        folder.mkdir()
    (passed / "open").touch()
    controller = site.start_controller("--hook-timeout=0.2")
    chain = [
        plugin("gate", {"roles": ["slow"]}, folder=str(hung), closed="hang"),
        plugin("async-gate", {"roles": ["quick"]}, folder=str(hung)),
    ]

    site.apply(serving(role("slow", 100), role("quick"), plugins=chain))

    assert "no answer within 0.2 s" in site.condition("Reconciled", False, "PluginFailed")["message"]
    site.condition("QuickRoleReady", True)
    site.up(serving(name="other", plugins=[plugin("gate", folder=str(passed))]))
    assert len(calls(hung)) == 8
    assert controller.stop() == 0

    (hung / "open").touch()
    site.start_controller()
    site.available()
    assert len(set(calls(hung))) == 100 and calls(passed) == ["other-0-server-0-0"]


def test_drift_is_repaired_without_fighting_defaults_or_other_owners(site):
    def deployment(**annotations):
        labels = {"app": "side"}
        pod = template() | {"metadata": {"labels": labels}}
        metadata = {"name": "side", "annotations": annotations}
        spec = {"selector": {"matchLabels": labels}, "template": pod}
        return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}

    site.up(declaring(config_map("extra", kept="1", dropped="2"), deployment(dropped="yes")))
    site.patch(CONFIG_MAP, "extra", {"data": {"kept": "tampered", "theirs": "3"}})
    site.patch(DEPLOYMENT, "side", {"spec": {"replicas": 7}, "metadata": {"annotations": {"theirs": "yes"}}})
    site.until(lambda: site.get(CONFIG_MAP, "extra")["data"] == {"kept": "1", "dropped": "2", "theirs": "3"})

    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"key": "sesame"}}
    site.up(declaring(config_map("extra", kept="1", empty=""), deployment(), secret))
    site.patch(CONFIG_MAP, "extra", {"data": {"empty": None}})
    site.patch(SECRET, "key", {"metadata": {"labels": {"theirs": "yes"}}})

    site.until(lambda: site.get(CONFIG_MAP, "extra")["data"] == {"kept": "1", "empty": "", "theirs": "3"})
    side = site.get(DEPLOYMENT, "side")
    assert side["spec"]["replicas"] == 7 and side["metadata"]["annotations"].keys() == {"theirs", names.APPLIED_FIELDS}
    assert site.requests_after_touching_pods() == [] and site.count("update", SECRET) == 0


def job(site):
    """Its uid and its image."""
    found = site.get(JOB, "job")
    return found and (found["metadata"]["uid"], found["spec"]["template"]["spec"]["containers"][0]["image"])


def test_a_replaceable_companion_is_made_again_when_an_immutable_field_changes(site):
    site.up(serving(plugins=[plugin("rerun-job", image="job:v1")]))
    (old, _), pods = site.until(lambda: job(site), "the Job"), site.uids()

    site.apply(serving(plugins=[plugin("rerun-job", image="job:v2")]))

    new, _ = site.until(lambda: (found := job(site)) and found[1] == "job:v2" and found, "the Job to be made again")
    site.condition("Reconciled", True)
    site.settled()
    assert new != old and job(site) == (new, "job:v2") and site.uids() == pods


def test_any_other_companion_is_kept_and_reported_when_an_immutable_field_changes(site):
    site.up(serving(plugins=[plugin("run-job", image="job:v1")]))
    before = site.until(lambda: job(site), "the Job")

    site.apply(serving(plugins=[plugin("run-job", image="job:v2")]))

    assert "immutable" in site.condition("Reconciled", False, "UpdateRefused")["message"]
    site.settled()
    assert job(site) == before and site.count("delete", JOB) == 0
    site.apply(serving(plugins=[plugin("run-job", image="job:v1")]))
    site.condition("Reconciled", True)


def test_companions_stay_in_their_namespace_and_take_nothing_over(site):
    site.apply(config_map("theirs", owner="someone"))
    elsewhere = config_map("stray") | {"metadata": {"name": "stray", "namespace": "default"}}
    priority = {
        "apiVersion": PRIORITY_CLASS.api_version,
        "kind": "PriorityClass",
        "metadata": {"name": "up"},
        "value": 1,
    }

    for declared, reason, cause in (
        (config_map("theirs", owner="us"), "NameTaken", "ConfigMap theirs exists and is not this ModelServing's"),
        (elsewhere, "PluginFailed", "namespace"),
        (priority, "PluginFailed", "allowClusterScoped"),
    ):
        site.apply(declaring(declared))
        assert cause in site.condition("Reconciled", False, reason)["message"]

    assert site.get(CONFIG_MAP, "theirs")["data"] == {"owner": "someone"}
    assert site.api.get(CONFIG_MAP, "stray") is None and site.api.get(PRIORITY_CLASS, "up") is None


def test_companions_go_with_their_plugin_or_owner_even_while_the_controller_is_down(site, tmp_path):
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps({"declare": {"allowClusterScoped": True}}))
    site.box.admit(Registry(CLASSES, choices={"declare": OperatorChoices(allow_cluster_scoped=True)}))
    site.cleanup.callback(site.box.admit, Registry(CLASSES))
    site.start_controller(f"--plugin-settings={settings}")
    deleted = Site(site.box)
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}}
    for place in (site, deleted):
        metadata = {"name": place.namespace}
        wide = {"apiVersion": PRIORITY_CLASS.api_version, "kind": "PriorityClass", "metadata": metadata, "value": 1}
        place.up(declaring(secret, wide))
    before = site.uids()
    assert site.names(SECRET) == ["key"] and {site.namespace, deleted.namespace} < set(site.names(PRIORITY_CLASS))

    site.stop_controller()
    site.apply(serving())
    deleted.close()
    site.start_controller(f"--plugin-settings={settings}")

    site.until(lambda: not site.names(SECRET) and not any(n.startswith("test-") for n in site.names(PRIORITY_CLASS)))
    assert site.uids() == before


def test_a_declared_read_feeds_a_leaf_that_rolls_up_and_goes_with_its_plugin(site):
    site.up(serving(plugins=[plugin("mirror")]))
    assert site.condition("Ready", "Unknown", "Missing") and site.condition("RouterReady", "Unknown")

    site.apply(config_map("source", reason="Seen"))
    assert site.condition("Mirrored", True, "Seen") and site.condition("Ready", True)

    assert find_condition(site.up(serving()), "Mirrored") is None


def test_ready_holds_through_a_scale_up_and_a_rollout_within_its_budget(site):
    def manual(image, replicas):
        pod = template(image, behaviour="manual")
        return serving(role(pod=pod), replicas=replicas, rolloutStrategy=rolling(maxUnavailable=1))

    site.apply(manual("app:v1", 2))
    site.condition("Ready", False, "Progressing")
    for group in (0, 1):
        site.set_ready(f"llm-{group}-server-0-0")
    since = site.condition("Ready", True)["lastTransitionTime"]

    site.apply(manual("app:v1", 3))
    assert site.condition("Progressing", True) and site.condition("Ready", True)
    site.set_ready("llm-2-server-0-0")
    site.available()
    site.apply(manual("app:v2", 3))
    assert site.condition("UpdateInProgress", True) and site.condition("Ready", True)["lastTransitionTime"] == since

    site.set_ready("llm-0-server-0-0", False)
    assert site.condition("Ready", False)["message"].startswith("1 of 3 server replicas are available")


def test_stop_frees_everything_and_removing_it_brings_it_back(site):
    site.up(serving(role(workers=1), replicas=2, plugins=[plugin("declare", objects=[config_map("extra")])]))

    def children():
        return [*site.names(POD), *site.names(SERVICE), *site.names(POD_GROUP), *site.names(CONFIG_MAP)]

    before = children()
    site.annotate(names.STOP, "true")

    site.until(lambda: children() == [names.record_name("llm")], "everything to go")
    assert site.condition("Ready", False, "Stopped") and site.get()["spec"]["replicas"] == 2
    site.annotate(names.STOP, None)
    site.available()
    assert site.condition("Ready", True) and children() == before
