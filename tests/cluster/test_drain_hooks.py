"""`on_pod_drain`, `on_pod_removed` and `on_event`, on a real API server."""

import json

import pytest

from kthena import CONFIG_MAP, MODEL_SERVING, POD, Label
from kthena.api import names
from tests.support.site import QUOTA, SERVICE
from tests.support.specs import plugin, role, serving, template


class Log:
    """What the plugin `witness` has been called with."""

    def __init__(self, folder):
        self.folder = folder

    def plugin(self, scope=None, **config):
        return plugin("witness", scope, folder=str(self.folder), **config)

    def calls(self, hook):
        path = self.folder / "log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [about for name, _, about in map(json.loads, lines) if name == hook]

    def pods(self, hook, key="name"):
        return [pod["metadata"][key] for pod in self.calls(hook)]


@pytest.fixture
def log(tmp_path):
    yield Log(tmp_path)
    for hanging in tmp_path.glob("*.hang"):
        hanging.unlink()


def two_groups(*plugins, replicas=2, **spec):
    return serving(role(workers=1), replicas=replicas, plugins=[plugin("routed", drainSeconds=0.2), *plugins], **spec)


def test_a_unit_is_stopped_once_its_drain_hooks_have_returned_and_a_restart_calls_them_again(site, log):
    site.up(two_groups(log.plugin()))
    pods, hang = site.uids(), log.folder / "drain.hang"
    hang.touch()

    site.scale(1)

    site.until(lambda: sorted(log.pods("drain")) == ["llm-1-server-0-0", "llm-1-server-0-1"], "the hooks")
    assert all(Label.SERVING not in pod["metadata"]["labels"] for pod in log.calls("drain"))
    site.stop_controller(kill=True)
    site.start_controller()
    site.until(lambda: len(log.pods("drain")) == 4, "the hooks to be called again")
    assert site.uids() == pods and site.get(SERVICE, "llm-1-server-0-0")
    hang.unlink()
    site.until(lambda: len(site.uids()) == 2, "the stop")
    assert site.events("DrainTimedOut") == []


def test_a_unit_that_is_taken_back_after_its_drain_hook_passes_its_ready_hooks_again(site, log):
    site.up(two_groups(log.plugin({"target": "Entry"})))
    pods, hang = site.uids(), log.folder / "drain.hang"
    hang.touch()
    site.scale(1)
    site.until(lambda: log.pods("drain"), "the hook")

    site.scale(2)
    site.settled()

    assert log.pods("ready").count("llm-1-server-0-0") == 1, "it must not overtake the drain hook"
    hang.unlink()
    site.until(lambda: len(site.in_traffic()) == 2, "the group to be back in traffic")
    assert log.pods("ready").count("llm-1-server-0-0") == 2 and site.uids() == pods


@pytest.mark.parametrize(("fault", "cause"), [("hang", "within 2 s"), ("fail", "the registry is down")])
def test_a_hook_that_hangs_or_fails_is_reported_and_holds_no_unit_past_its_limit(site, log, fault, cause):
    site.up(two_groups(log.plugin(limit=2)))
    (log.folder / f"drain.{fault}").touch()

    site.scale(1)

    message = site.event("DrainTimedOut")["message"]
    assert "'witness'" in message and "llm-1-server-0-" in message and cause in message
    site.until(lambda: len(site.uids()) == 2, "the stop")


def test_the_hook_timeout_does_not_cut_a_drain_short(site, log):
    site.start_controller("--hook-timeout=0.5")
    site.up(two_groups(log.plugin({"target": "Entry"}, limit=2.5)))
    (log.folder / "drain.hang").touch()

    site.scale(1)

    assert "0.5" not in site.event("DrainTimedOut")["message"]
    assert len(log.pods("drain")) == 1


def test_a_stop_keeps_the_model_servings_companions_until_the_drain_is_over(site, log):
    extra = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "route"}}
    site.up(two_groups(log.plugin(), plugin("declare", objects=[extra])))
    (log.folder / "drain.hang").touch()

    site.annotate(names.STOP, "true")

    site.until(lambda: len(log.pods("drain")) == 4, "the hooks")
    assert site.get(CONFIG_MAP, "route")
    (log.folder / "drain.hang").unlink()
    site.until(lambda: not site.uids() and not site.get(CONFIG_MAP, "route"), "the stop")


def test_each_pod_that_has_gone_is_told_of_even_if_it_went_while_the_controller_was_down(site, log):
    site.up(serving(role(pod=template(behaviour="manual"), replicas=0), role("b"), plugins=[log.plugin()]))
    site.settled()
    lost = site.get(POD, "llm-0-b-0-0")
    site.stop_controller(kill=True)
    site.delete(POD, "llm-0-b-0-0")
    site.until(lambda: not site.get(POD, "llm-0-b-0-0"), "the pod to go")

    site.start_controller()

    (told,) = site.until(lambda: log.calls("removed"), "the hook")
    assert lost["status"]["podIP"] and lost["spec"]["nodeName"]
    assert (told["status"]["podIP"], told["spec"]["nodeName"]) == (lost["status"]["podIP"], lost["spec"]["nodeName"])
    assert (told["metadata"]["uid"], told["metadata"]["labels"]) == (
        lost["metadata"]["uid"],
        lost["metadata"]["labels"],
    )


@pytest.mark.parametrize("fault", ["hang", "fail"])
def test_a_removal_hook_that_hangs_or_fails_delays_no_replacement_and_is_not_forgotten(site, log, fault):
    site.up(serving(plugins=[log.plugin()]))
    (old,) = site.uids().values()
    (log.folder / f"removed.{fault}").touch()

    site.replace_pod("llm-0-server-0-0")

    site.until(lambda: old in log.pods("removed", "uid"), "the hook")
    site.available()
    assert old in site.get(CONFIG_MAP, "llm-kthena-pods-0")["data"]
    (log.folder / f"removed.{fault}").unlink()
    site.until(lambda: old not in site.get(CONFIG_MAP, "llm-kthena-pods-0")["data"], "the hook to succeed")


def test_a_pod_is_told_of_although_a_quota_refuses_the_roster(site, log):
    site.up(serving())
    hard = {"count/configmaps": "1"}
    site.apply({"apiVersion": "v1", "kind": QUOTA.kind, "metadata": {"name": "maps"}, "spec": {"hard": hard}})
    site.until(lambda: site.get(QUOTA, "maps").get("status", {}).get("used"), "the quota")
    site.apply(serving(plugins=[log.plugin()]))
    site.condition("Reconciled", False, "CreateRefused")
    (old,) = site.uids().values()

    site.replace_pod("llm-0-server-0-0")

    site.until(lambda: log.pods("removed", "uid") == [old], "the hook")


def test_a_pod_that_only_loses_its_name_label_is_not_told_of(site, log):
    site.up(serving(plugins=[log.plugin()], recoveryPolicy="None"))

    site.patch(POD, "llm-0-server-0-0", {"metadata": {"labels": {Label.NAME: None}}})

    site.until(site.uids, "the label to be put back")
    site.settled()
    assert log.calls("removed") == []


def test_an_async_drain_hook_is_cancelled_when_its_unit_is_taken_back(site, log):
    site.up(two_groups(plugin("async-drain", {"target": "Entry"}, folder=str(log.folder))))
    site.scale(1)
    site.until((log.folder / "started").exists, "the hook")

    site.scale(2)

    site.until((log.folder / "ended").exists, "the hook to be cancelled")
    site.until(lambda: len(site.in_traffic()) == 2, "the group to be back in traffic")


def test_the_roster_exists_only_for_the_hook_and_outlasts_a_typo(site, log):
    site.up(serving(plugins=[log.plugin()]))
    (old,) = site.uids().values()
    site.apply(serving(plugins=[log.plugin(typo=1)]))
    site.condition("SpecValid", False)

    site.replace_pod("llm-0-server-0-0")

    site.until(lambda: log.pods("removed", "uid") == [old], "the last valid chain's hook")
    site.up(serving())
    site.until(lambda: site.names(CONFIG_MAP) == ["llm-kthena-record"], "the roster to go")


def test_the_pods_of_a_deleted_model_serving_are_told_of(site, log):
    site.up(two_groups(log.plugin()))
    pods = site.uids()

    site.delete(MODEL_SERVING, "llm")

    site.until(lambda: sorted(log.pods("removed", "uid")) == sorted(pods.values()), "the hook for each pod")


def test_events_reach_the_hook_in_order_and_one_that_hangs_delays_nothing(site, log):
    site.up(serving(plugins=[log.plugin()]))
    site.until(lambda: [each["reason"] for each in log.calls("event")] == ["RoleCreating", "RoleRunning"], "events")
    (log.folder / "event.hang").touch()

    site.replace_pod("llm-0-server-0-0")
    site.available()

    (log.folder / "event.hang").unlink()
    lost = site.event("PodLost")
    site.until(lambda: len(log.calls("event")) >= 6, "the events that were waiting")
    assert {key: lost[key] for key in ("type", "reason", "message")} == log.calls("event")[2]
