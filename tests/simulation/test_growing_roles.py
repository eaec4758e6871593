"""A role that grows with no room for its new pods takes nothing that serves, in the simulated cluster."""

import pytest

from kthena import find_condition
from kthena.api import names
from kthena.cli.status_view import Overview
from kthena.k8s.kinds import CONFIG_MAP, POD
from tests.simulation.cluster import KEY, is_ready
from tests.simulation.oracle import is_labelled, place
from tests.simulation.scenarios import running
from tests.support.site import image
from tests.support.specs import plugin, role, serving, template

STRATEGIES = ["availability", "resourceUtil"]


def model(tag, extra, annotations=None, **staged):
    config = {"stepPercent": 25, "stageTimeoutSeconds": 600} | staged
    chain = [plugin("routed"), *[plugin("progressive-rollout", **config)] * bool(staged)]
    roles = role(pod=template(tag)), role("extra", extra, pod=template("x"))
    return serving(*roles, replicas=4, plugins=chain, annotations=annotations)


def serving_images(simulation):
    pods = simulation.server.pods.values()
    return sorted(image(pod) for pod in pods if place(pod)[1] == "server" and is_ready(pod) and is_labelled(pod))


def fewest_serving(simulation, seconds):
    counts = []
    for _ in range(seconds // 100):
        is_moving = True
        while is_moving:
            simulation.quiesce()
            counts.append(len(serving_images(simulation)))
            is_moving = simulation.run_nodes()
        simulation.server.now += 100
    return min(counts)


def reason(simulation):
    return find_condition({"status": simulation.status}, "RolledOut")["reason"]


def canary(extra, strategy="availability"):
    simulation = running(model("A", extra, strategy=strategy))
    simulation.server.apply(model("B", extra, strategy=strategy, pauseSeconds=1e5))
    simulation.run()
    assert serving_images(simulation) == ["A", "A", "A", "B"]
    return simulation


@pytest.mark.parametrize("extra", [0, 1])
def test_a_canary_keeps_its_groups_and_the_status_shows_their_traffic(extra):
    simulation = canary(extra)
    simulation.room = 0

    simulation.server.apply(model("B", extra + 1, strategy="availability", pauseSeconds=1e5))

    assert fewest_serving(simulation, 1500) == 4 and reason(simulation) == "Progressing"
    record = simulation.server.objects[CONFIG_MAP]["llm-kthena-record"]
    shown = Overview.of(simulation.reconciler.serving(KEY), simulation.caches.cached(POD).values(), record)
    assert sorted(each["traffic"] for each in shown.revisions()) == [25, 75]


def test_a_rollout_after_a_role_has_left_zero_stays_within_its_budget():
    simulation = running(model("A", 0))
    simulation.room = 0
    simulation.server.apply(model("A", 1))
    simulation.run()

    simulation.server.apply(model("B", 1))

    assert fewest_serving(simulation, 300) == 3


def test_growth_in_the_last_stage_rolls_nothing_back():
    config = {"strategy": "availability", "stepPercent": 100}
    simulation = running(model("A", 1, **config))
    simulation.server.apply(model("B", 1, **config))
    simulation.quiesce()
    simulation.run_nodes()
    simulation.quiesce()
    simulation.room = 0

    simulation.server.apply(model("B", 2, **config))

    assert fewest_serving(simulation, 1500) == 4
    assert serving_images(simulation) == ["B"] * 4 and reason(simulation) == "Progressing"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_abort_finishes_although_the_added_replicas_never_turn_ready_and_give_no_cause(monkeypatch, strategy):
    simulation = canary(0, strategy)
    report = simulation.server.report
    monkeypatch.setattr(simulation.server, "report", lambda name, state: "-server-1-" in name or report(name, state))
    grown = model("B", 0, {names.ROLLOUT_REQUEST: f"abort {simulation.status['updateRevision']} 1"}, strategy=strategy)
    grown["spec"]["template"]["roles"][0]["replicas"] = 2

    simulation.server.apply(grown)

    assert fewest_serving(simulation, 500) >= 3
    assert serving_images(simulation) == ["A"] * 4 and reason(simulation) == "RolledBack"
