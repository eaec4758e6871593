"""Writes that achieve nothing slow down and say why, and no wait depends on a node's clock."""

from contextlib import suppress

import pytest

from kthena import Label
from kthena.client.client import ApiError
from kthena.controller.brake import FREE_REPEATS
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.times import format_time, parse_time
from kthena.sandbox.pod_status import running_status
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving, template

ONLY_POD = "llm-0-server-0-0"
MANUAL = serving(role(pod=template(behaviour="manual")))


def times_of(site, verb, kind, name=None):
    return [
        parse_time(each["requestReceivedTimestamp"])
        for each in site.requests()
        if (each["verb"], each["objectRef"]["resource"]) == (verb, kind.plural)
        and (name is None or each["objectRef"].get("name", "").startswith(name))
    ]


def next_pod(site, old_uid):
    site.until(lambda: site.uids().get(ONLY_POD) not in (None, old_uid), "the next pod")
    return site.bound(ONLY_POD)


def is_braked(site):
    return any(each["reason"] == "RepeatedWrites" for each in site.status().get("conditions", ()))


@pytest.mark.parametrize(("where", "verb"), [("data", "update"), ("name", "create")])
def test_a_companion_that_differs_on_each_call_is_slowed_down_and_pods_still_heal(site, where, verb):
    site.apply(serving(plugins=[plugin("restless", where=where)]))

    assert (
        "plugin 'restless' returns something else" in site.condition("Reconciled", False, "RepeatedWrites")["message"]
    )

    braked = len(times_of(site, verb, CONFIG_MAP, "restless"))
    site.until(lambda: len(times_of(site, verb, CONFIG_MAP, "restless")) > braked, "one more try")
    times = times_of(site, verb, CONFIG_MAP, "restless")
    assert len(times) < 3 * FREE_REPEATS and times[-1] - times[-2] > 0.9
    site.replace_pod(ONLY_POD)
    # A change to a pod may lift the brake for one write, and the next event may name another object.
    assert site.event("RepeatedWrites") and len(site.events("RepeatedWrites")) < FREE_REPEATS // 2


@pytest.mark.parametrize("fight", ["service", "label", "pod"])
def test_a_fight_with_someone_who_undoes_our_write_is_slowed_down(site, fight):
    site.apply(serving(role(workers=1, pod=template(behaviour="manual")), recoveryPolicy="None"))

    def undo_until_braked():
        # The object may not be there at the moment.
        with suppress(ApiError):
            if fight == "service":
                site.patch(SERVICE, ONLY_POD, {"spec": {"selector": {Label.ROLE_ID: "mine"}}})
            elif fight == "label":
                site.patch(POD, ONLY_POD, {"metadata": {"labels": {Label.ROLE_ID: None}}})
            else:
                site.delete(POD, ONLY_POD, gracePeriodSeconds=0)
        return is_braked(site)

    site.until(undo_until_braked, "the brake")

    verb, kind = {"service": ("update", SERVICE), "label": ("patch", POD), "pod": ("create", POD)}[fight]
    assert f"{verb} {kind.kind} {ONLY_POD}" in site.condition("Reconciled", False)["message"]
    assert site.count(verb, kind) < 4 * FREE_REPEATS


def test_a_pod_that_its_node_keeps_rejecting_as_evicted_is_made_again_after_a_back_off(site):
    site.apply(MANUAL)
    uid = None
    for _ in range(3):
        uid = next_pod(site, uid)["metadata"]["uid"]
        site.set_status(ONLY_POD, {"phase": "Failed", "reason": "Evicted", "message": "the node has disk pressure"})

    assert "disk pressure" in site.condition("PodsHealthy", False, "Evicted")["message"]
    next_pod(site, uid)
    created = times_of(site, "create", POD)
    assert len(created) == 4 and created[-1] - created[-2] >= 2


def test_a_node_whose_clock_is_slow_does_not_reset_the_back_off(site):
    site.apply(MANUAL)
    uid = None
    for _ in range(2):
        pod = next_pod(site, uid)
        uid, status = pod["metadata"]["uid"], running_status(pod)
        for condition in status["conditions"]:
            condition["lastTransitionTime"] = format_time(parse_time(pod["metadata"]["creationTimestamp"]) - 900)
        site.set_status(ONLY_POD, status)
        site.condition("Available", True)
        site.crash(ONLY_POD)

    next_pod(site, uid)

    ((_, replica),) = site.record().groups[0].replicas
    assert replica.health.rebuilds == 2
