"""The planner as a pure function, and the table of a unit's end."""

from copy import deepcopy

import pytest

from kthena.k8s.kinds import POD
from kthena.offline.simulator import Simulator
from kthena.plan.actions import Action
from kthena.plan.cache import Cache
from kthena.plan.lifecycle import Trigger, after
from kthena.plan.planner import plan, status_after
from kthena.state.record import GroupRecord, ReplicaRecord, Teardown
from kthena.state.snapshot import Outcome
from tests.simulation.cluster import REGISTRY
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

STRATEGIES = {
    "groups": {"rolloutStrategy": rolling(maxSurge=1)},
    "roles": {"rolloutStrategy": BY_ROLE},
    "steered": {"plugins": [plugin("routed"), plugin("warm"), plugin("progressive-rollout", stepPercent=50)]},
}


def manifest(image, **fields):
    return serving(role(replicas=2, workers=1, pod=template(image)), replicas=3, **fields)


def contents(simulator):
    holdings = simulator.world.holdings()
    views = [*holdings.pods.values(), *(view for kind in holdings.objects.values() for view in kind.values())]
    outcomes = {name: getattr(simulator.outcomes, name) for name in ("hooks", "written", "announced", "warned")}
    return deepcopy(simulator.serving), [view.packed for view in views], deepcopy(outcomes)


@pytest.mark.parametrize("fields", STRATEGIES.values(), ids=STRATEGIES)
def test_planning_twice_gives_equal_plans_and_leaves_the_snapshot_as_it_was(fields):
    simulator, writes = Simulator(REGISTRY, 1_800_000_000), 0
    for image in ("v1", "v2"):
        simulator.apply(manifest(image, **fields))
        for _ in simulator.plans():
            before = contents(simulator)
            first, second = (plan(simulator.snapshot(), simulator.cache) for _ in range(2))
            assert first == second and status_after(first) == status_after(second)
            assert contents(simulator) == before
            writes += len(first.writes)
    assert writes > 10


def test_a_plan_that_was_never_carried_out_leaves_no_trace():
    simulator = Simulator(REGISTRY, 1_800_000_000)
    simulator.apply(manifest("v1"))
    simulator.settle()
    pod = simulator.world.body(POD, "llm-1-server-0-1")
    simulator.world.remove(POD, "llm-1-server-0-1")
    assert plan(simulator.snapshot(), simulator.cache).writes

    simulator.world.put(POD, pod)

    assert plan(simulator.snapshot(), simulator.cache).writes == []


def test_each_decision_says_why():
    simulator = Simulator(REGISTRY, 1_800_000_000)
    simulator.apply(manifest("v1"))
    simulator.settle()
    simulator.world.remove(POD, "llm-0-server-1-1")
    simulator.apply(manifest("v2", rolloutStrategy=rolling(maxUnavailable=1, partition=2)))
    cache = Cache(REGISTRY)
    simulator.outcomes.dry_runs[plan(simulator.snapshot(), cache).dry_run.key] = Outcome(simulator.now)

    decisions = plan(simulator.snapshot(), cache).effects.decisions

    assert list(map(str, decisions)) == ["rebuild group 0, server-1: a pod was lost"]
    simulator.settle()
    simulator.apply(manifest("v2") | {"spec": manifest("v2")["spec"] | {"replicas": 2}})
    later = [each for made in simulator.plans() for each in made.effects.decisions]
    assert (later[0].action, later[0].group, later[0].reason) == (Action.REMOVE, 2, "the number of groups")
    assert {each.reason for each in later if each.action is Action.REPLACE} == {"it is outdated"}


@pytest.mark.parametrize("unit", [GroupRecord("v1"), ReplicaRecord("server", "v1")], ids=["group", "replica"])
def test_a_units_end(unit):
    draining = after(unit, Trigger.DRAIN)._replace(drained_at=5)
    stopping = after(draining, Trigger.STOP, why=Teardown.UPDATE)

    assert draining == unit._replace(draining=True, drained_at=5)
    assert stopping == unit._replace(teardown=Teardown.UPDATE, drained_at=5)
    assert after(stopping, Trigger.UNTOUCHED_AFTER_DRAIN) == draining
    assert (
        after(draining, Trigger.RESUME) == after(stopping, Trigger.UNTOUCHED) == after(stopping, Trigger.EMPTY) == unit
    )
    assert after(stopping, Trigger.STOP, why=Teardown.REMOVE).teardown is Teardown.REMOVE
    # Once pods are being deleted, there is no way back into traffic.
    assert after(stopping, Trigger.RESUME) == after(stopping, Trigger.DRAIN) == stopping
