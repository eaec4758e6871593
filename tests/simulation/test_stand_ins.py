"""`node-failover` with pods that never finish terminating."""

import pytest

from kthena import Plugin, hookimpl
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, POD
from tests.simulation import cluster
from tests.simulation.scenarios import condition, images, running, uids, version
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

FAILOVER = [plugin("node-failover")]
# The deletion's grace period, and then the plugin's wait.
WAIT = 30 + 120


def strand(simulation, name):
    """Its node dies, and Kubernetes evicts it."""
    simulation.stuck.add(uids(simulation)[name])
    simulation.server.delete(POD, name)


def live(simulation):
    return sorted(name for name, uid in uids(simulation).items() if uid not in simulation.stuck)


def live_images(simulation):
    return [simulation.server.pods[name]["spec"]["containers"][0]["image"] for name in live(simulation)]


@pytest.mark.parametrize(
    ("policy", "stand_in"),
    [
        ("RoleRecreate", ["llm-0-a-1-0", "llm-0-a-1-1", "llm-0-b-0-0"]),
        ("None", ["llm-0-a-1-0", "llm-0-a-1-1", "llm-0-b-0-0"]),
        ("ServingGroupRecreate", ["llm-1-a-0-0", "llm-1-a-0-1", "llm-1-b-0-0"]),
    ],
)
def test_a_stand_in_takes_another_ordinal_after_the_wait_and_stays_when_the_pod_goes(policy, stand_in):
    simulation = running(serving(role("a", workers=1), role("b"), recoveryPolicy=policy, plugins=FAILOVER))
    strand(simulation, "llm-0-a-0-1")

    simulation.run_for(WAIT - 1)
    assert simulation.status["availableReplicas"] == 0
    simulation.restart()
    simulation.run_for(2)
    assert live(simulation) == stand_in and "llm-0-a-0-1" in simulation.server.pods
    assert (simulation.status["replicas"], simulation.status["availableReplicas"]) == (1, 1)
    assert (condition(simulation, "Ready")["status"], simulation.activity()) == ("True", {"Reconciling": "Abandoned"})
    before = uids(simulation)

    simulation.server.remove(POD, "llm-0-a-0-1")
    simulation.settle()
    assert uids(simulation) == {name: before[name] for name in stand_in} and not simulation.activity()


def test_a_group_that_falls_together_does_so_when_the_loss_is_first_seen_after_the_wait():
    simulation = running(serving(role("a"), role("b"), recoveryPolicy="ServingGroupRecreate", plugins=FAILOVER))
    strand(simulation, "llm-0-a-0-0")
    simulation.server.now += WAIT + 1
    simulation.run()
    assert live(simulation) == ["llm-1-a-0-0", "llm-1-b-0-0"]


def test_a_group_with_an_abandoned_replica_keeps_its_pods_through_an_update_in_place():
    def model(image):
        return serving(role("a", pod=template(image)), role("b"), plugins=[*FAILOVER, plugin("in-place-update")])

    simulation = running(model("v1"))
    strand(simulation, "llm-0-a-0-0")
    simulation.run_for(WAIT + 1)
    before = uids(simulation)

    simulation.server.apply(model("v2"))
    simulation.settle()

    assert (uids(simulation), live_images(simulation)) == (before, ["v2", "app:v1"])
    assert (simulation.status["updatedReplicas"], simulation.status["availableReplicas"]) == (1, 1)


def test_without_the_plugin_or_under_a_pause_the_wait_goes_on():
    for spec in ({}, {"plugins": FAILOVER, "annotations": {names.PAUSE: "true"}}):
        simulation = running(serving(**spec))
        strand(simulation, "llm-0-server-0-0")
        simulation.run_for(9000)
        assert live(simulation) == []


def test_a_stand_in_for_a_protected_group_keeps_its_revision_and_its_place_in_the_partition():
    def held(image, partition=1):
        spec = {"rolloutStrategy": rolling(partition=partition), "recoveryPolicy": "ServingGroupRecreate"}
        return version(image, replicas=3, plugins=FAILOVER, **spec)

    simulation = running(held("v1"))
    simulation.server.apply(held("v2"))
    simulation.settle()
    strand(simulation, "llm-0-server-0-0")
    simulation.run_for(WAIT + 1)
    simulation.server.remove(POD, "llm-0-server-0-0")
    simulation.restart()
    simulation.settle()
    assert images(simulation) == {1: "v2", 2: "v2", 3: "v1"}

    simulation.server.apply(held("v2", partition=0))
    simulation.settle()
    assert sorted(images(simulation).values()) == ["v2"] * 3


@pytest.mark.parametrize("by_role", [False, True], ids=["groups", "roles"])
@pytest.mark.parametrize("pod_goes", [True, False])
def test_a_protected_stand_in_comes_back_on_its_revision_after_a_stop(by_role, pod_goes):
    def held(image, **spec):
        if by_role:
            server = role(replicas=3, pod=template(image), partition=1)
            return serving(server, plugins=FAILOVER, rolloutStrategy=BY_ROLE, **spec)
        spec |= {"rolloutStrategy": rolling(partition=1), "recoveryPolicy": "ServingGroupRecreate"}
        return version(image, replicas=3, plugins=FAILOVER, **spec)

    simulation = running(held("v1"))
    simulation.server.apply(held("v2"))
    simulation.settle()
    strand(simulation, "llm-0-server-0-0")
    simulation.run_for(WAIT + 1)
    if pod_goes:
        simulation.server.remove(POD, "llm-0-server-0-0")

    for manifest in (held("v2", annotations={names.STOP: "true"}), held("v2")):
        simulation.server.apply(manifest)
        simulation.settle()

    assert live_images(simulation) == ["v1", "v2", "v2"]


@pytest.mark.parametrize("by_role", [False, True], ids=["groups", "roles"])
@pytest.mark.parametrize("budget", [{"partition": 1}, {"partition": 1, "maxSurge": 1, "maxUnavailable": 0}])
def test_a_lost_record_does_not_cost_the_stand_in(by_role, budget):
    def model(image):
        if by_role:
            return serving(role(replicas=2, pod=template(image), **budget), plugins=FAILOVER, rolloutStrategy=BY_ROLE)
        spec = {"rolloutStrategy": rolling(**budget), "recoveryPolicy": "ServingGroupRecreate"}
        return version(image, replicas=2, plugins=FAILOVER, **spec)

    simulation = running(model("v1"))
    simulation.server.apply(model("v2"))
    simulation.settle()
    strand(simulation, "llm-0-server-0-0")
    simulation.run_for(WAIT + 1)
    before = uids(simulation)

    simulation.server.remove(CONFIG_MAP, names.record_name("llm"))
    simulation.settle()

    assert uids(simulation) == before


@pytest.mark.parametrize(
    "spec",
    [
        {"plugins": FAILOVER},
        {"plugins": FAILOVER, "rolloutStrategy": BY_ROLE},
        {"plugins": [*FAILOVER, plugin("progressive-rollout")]},
    ],
    ids=["groups", "roles", "staged"],
)
def test_a_rollout_gets_past_a_pod_that_will_not_stop(spec):
    simulation = running(version("v1", replicas=2, **spec))
    simulation.stuck.add(uids(simulation)["llm-1-server-0-0"])

    simulation.server.apply(version("v2", replicas=2, **spec))
    simulation.settle()

    assert live_images(simulation) == ["v2"] * 2
    assert (simulation.status["updatedReplicas"], simulation.status["availableReplicas"]) == (2, 2)


@pytest.mark.parametrize("edit", [{"replicas": 1}, {"replicas": 2, "annotations": {names.STOP: "true"}}])
def test_a_unit_that_is_not_wanted_gets_no_stand_in(edit):
    simulation = running(serving(replicas=2, plugins=FAILOVER))
    simulation.stuck.add(uids(simulation)["llm-1-server-0-0"])
    simulation.server.apply(serving(plugins=FAILOVER, **edit))
    simulation.settle()
    assert live(simulation) == ([] if "annotations" in edit else ["llm-0-server-0-0"])

    simulation.server.apply(serving(replicas=2, plugins=FAILOVER))
    simulation.settle()
    assert live(simulation) == ["llm-0-server-0-0", "llm-2-server-0-0"]


@pytest.mark.parametrize(("policy", "avoids"), [("RoleRecreate", False), ("ServingGroupRecreate", True)])
def test_a_pod_that_returns_to_its_kueue_workload_keeps_its_affinity(policy, avoids):
    chain, name = [plugin("node-failover", avoidAfterFailures=1), plugin("kueue", queue="q")], "llm-0-a-0-0"
    simulation = running(
        serving(role("a"), role("b"), plugins=chain, recoveryPolicy=policy, schedulerName="default-scheduler")
    )
    pod = simulation.server.pods[name]
    simulation.server.put(POD, pod | {"spec": pod["spec"] | {"nodeName": "gpu-node-0"}})

    simulation.server.report(name, "crashed")
    simulation.run()

    assert uids(simulation)[name] != pod["metadata"]["uid"]
    assert ("affinity" in simulation.server.pods[name]["spec"]) == avoids


def test_a_finalizer_that_holds_every_pod_costs_a_bounded_number_of_stand_ins():
    simulation = running(serving(plugins=FAILOVER))
    for _ in range(8):
        for name in live(simulation):
            strand(simulation, name)
        simulation.run_for(WAIT + 1)
    assert len(simulation.server.pods) == 4


@pytest.mark.parametrize(("answer", "said"), [(lambda: {}["gpu"], "KeyError: 'gpu'"), (lambda: 1j, "1j")])
def test_a_hook_that_fails_is_named_and_the_wait_goes_on(monkeypatch, answer, said):
    odd = type("Odd", (Plugin,), {"abandon_after": hookimpl(lambda self: answer())})
    monkeypatch.setattr(cluster, "REGISTRY", cluster.Registry({"odd": odd}))
    simulation = running(serving(role(pod=template()), plugins=[plugin("odd")]))
    strand(simulation, "llm-0-server-0-0")

    simulation.run_for(WAIT + 1)

    message = condition(simulation, "Reconciled")["message"]
    assert "plugin 'odd' failed in abandon_after" in message and said in message and live(simulation) == []
