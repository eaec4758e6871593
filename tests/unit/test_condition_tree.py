"""The roll-up of conditions, through the real planner."""

import pytest

from kthena import MODEL_SERVING, Condition, Plugin, find_condition, hookimpl
from kthena.offline.simulator import Simulator
from kthena.plugins.registry import Registry
from tests.simulation.cluster import KEY, Simulation
from tests.simulation.scenarios import condition, each_state, images, running
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

W, R = "WorkloadsReady", "RouterReady"


class Leaves(Plugin):
    leaves: list[tuple[str, bool | None, str, str]]

    @hookimpl
    def status_conditions(self):
        return [
            Condition(name, status, reason, f"100% {reason}", parent) for name, status, reason, parent in self.leaves
        ]


REGISTRY = Registry({"leaves": Leaves})


def shown(serving_object, name):
    found = find_condition(serving_object, name)
    return found["status"] if found["status"] == "True" else f"{found['status']} {found['reason']}"


@pytest.mark.parametrize(
    ("leaves", "workloads", "router", "ready"),
    [
        ([], "True", "True", "True"),
        ([("ScalingReady", False, "NoMetric", W)], "False NoMetric", "True", "False NoMetric"),
        (
            [
                ("SchedulerWorkloadReady", False, "Progressing", R),
                ("InferencePoolReady", False, "WaitingForGateway", R),
            ],
            "True",
            "False WaitingForGateway",
            "False WaitingForGateway",
        ),
        ([("GatewaysReady", None, "Stale", R)], "True", "Unknown Stale", "Unknown Stale"),
        ([("ScalingReady", None, "Stale", W), ("GatewaysReady", False, "Y", R)], "Unknown Stale", "False Y", "False Y"),
        ([("GatewaysReady", False, "Y", R), ("ScalingReady", False, "X", W)], "False X", "False Y", "False X"),
        ([("PresetsCombined", False, "ConfigNotFound", "Ready")], "True", "True", "False ConfigNotFound"),
        ([("GatewaysReady", True, "Ready", R), ("GatewaysReady", False, "Y", R)], "True", "False Y", "False Y"),
    ],
)
def test_the_roll_up_table(leaves, workloads, router, ready):
    simulator = Simulator(REGISTRY, 0)
    simulator.apply(serving(plugins=[plugin("leaves", leaves=leaves)]))

    simulator.settle()

    assert [shown(simulator.serving, name) for name in (W, R, "Ready")] == [workloads, router, ready]
    assert find_condition(simulator.serving, "Ready")["message"] == (f"100% {ready.split()[1]}" if leaves else "")


def test_the_first_failing_role_gives_the_cause_and_only_a_new_status_moves_the_time():
    simulation = Simulation()
    server = simulation.server
    server.apply(serving(role("main"), role("prefill"), recoveryPolicy="None"))
    simulation.settle()

    def after(pod, state):
        server.now += 60
        server.report(pod, state)
        simulation.quiesce()
        return find_condition({"status": simulation.status}, "Ready")

    first, second = after("llm-0-prefill-0-0", "crashed"), after("llm-0-main-0-0", "unready")

    assert (first["reason"], second["reason"]) == ("ContainerFailed", "Progressing")
    assert first["lastTransitionTime"] == second["lastTransitionTime"]


STAGED = {"plugins": [plugin("progressive-rollout")]}


@pytest.mark.parametrize(
    ("roles", "spec", "wanted"),
    [
        ([role("a"), role("b")], {"rolloutStrategy": rolling(partition=3)}, {"a": 3, "b": 0}),
        ([role("a"), role("b", replicas=2)], {"rolloutStrategy": rolling(partition=2)}, {"a": 3, "b": 2}),
        ([role("b")], {"rolloutStrategy": rolling(partition=2)}, {"a": 2, "b": 1}),
        ([role("a"), role("b", pod=template("bad"))], STAGED, {"a": 3, "b": 0}),
        ([role("b", pod=template("bad"))], STAGED, {"a": 3, "b": 0}),
    ],
    ids=["added-to-none", "added-to-one", "renamed-in-one", "added-and-rolled-back", "renamed-and-rolled-back"],
)
def test_groups_that_stay_behind_count_with_their_own_roles(roles, spec, wanted):
    simulation = running(serving(role("a"), replicas=3))
    simulation.server.apply(serving(*roles, replicas=3, **spec))
    simulation.run_for(4000)

    gauges = simulation.reconciler.tracked[KEY].gauges
    assert (gauges.wanted, gauges.serving, condition(simulation, "Ready")["status"]) == (wanted, wanted, "True")

    for name in [name for name in simulation.server.pods if "-a-" in name]:
        simulation.server.report(name, "unready")
    simulation.quiesce()
    assert condition(simulation, "Ready")["status"] == "False"


@pytest.mark.parametrize(
    "spec",
    [{}, {"rolloutStrategy": rolling(maxSurge=1, maxUnavailable=0)}, STAGED],
    ids=["rolling", "surge", "staged"],
)
@pytest.mark.parametrize("chain", [[], [plugin("routed")]], ids=["plain", "routed"])
@pytest.mark.parametrize("groups", [3, 5])
def test_ready_holds_while_a_rollout_swaps_one_role_for_another(spec, chain, groups):
    spec = spec | {"plugins": [*spec.get("plugins", ()), *chain]}
    simulation = running(serving(role("a"), replicas=3, **spec))
    logged = len(simulation.server.log[MODEL_SERVING])
    simulation.server.apply(serving(role("b"), replicas=groups, **spec))
    simulation.settle()

    assert {shown(each["object"], "Ready") for each in simulation.server.log[MODEL_SERVING][logged:]} == {"True"}
    assert simulation.reconciler.tracked[KEY].gauges.wanted == {"b": groups}


@pytest.mark.parametrize("name", ["a", "b"], ids=["same-role", "renamed"])
def test_ready_goes_when_the_updated_groups_fail_in_mid_rollout(name):
    simulation = running(serving(role("a"), replicas=6))
    simulation.server.apply(serving(role(name, pod=template("v2")), replicas=6))
    next(True for _ in each_state(simulation) if list(images(simulation).values()).count("v2") >= 4)
    assert condition(simulation, "Ready")["status"] == "True"

    for group in (4, 5):
        simulation.server.report(f"llm-{group}-{name}-0-0", "unready")
    simulation.quiesce()

    assert condition(simulation, "Ready")["status"] == "False"


@pytest.mark.parametrize(
    ("kept", "spec"),
    [(role("a"), {"rolloutStrategy": rolling(partition=3)}), (role("a", pod=template("bad")), STAGED)],
    ids=["partitioned", "rolled-back"],
)
def test_groups_that_stay_behind_still_need_a_role_that_the_spec_has_dropped(kept, spec):
    simulation = running(serving(role("a"), role("b"), replicas=3))
    simulation.server.apply(serving(kept, replicas=3, **spec))
    simulation.run_for(4000)
    assert condition(simulation, "Ready")["status"] == "True"

    simulation.server.report("llm-1-b-0-0", "unready")
    simulation.quiesce()

    ready = condition(simulation, "Ready")
    assert ready["status"] == "False" and "an older revision lack replicas of b" in ready["message"]


@pytest.mark.parametrize(
    "spec",
    [{}, {"rolloutStrategy": rolling(maxSurge=1, maxUnavailable=0)}, STAGED, {"rolloutStrategy": BY_ROLE}],
    ids=["rolling", "surge", "staged", "by-role"],
)
@pytest.mark.parametrize("chain", [[], [plugin("routed")]], ids=["plain", "routed"])
def test_ready_holds_while_a_rollout_drops_a_role(spec, chain):
    spec = spec | {"plugins": [*spec.get("plugins", ()), *chain]}
    simulation = running(serving(role("a"), role("b", replicas=2), replicas=3, **spec))
    logged = len(simulation.server.log[MODEL_SERVING])
    simulation.server.apply(serving(role("a"), replicas=3, **spec))
    simulation.settle()

    assert {shown(each["object"], "Ready") for each in simulation.server.log[MODEL_SERVING][logged:]} == {"True"}


@pytest.mark.parametrize("partition", [0, 2])
def test_ready_holds_while_one_role_is_renamed_and_another_grows(partition):
    spec = {"replicas": 3, "rolloutStrategy": rolling(partition=partition)}
    simulation = running(serving(role("router"), role("engine"), **spec))
    logged = len(simulation.server.log[MODEL_SERVING])
    simulation.server.apply(serving(role("front"), role("engine", replicas=2), **spec))
    simulation.settle()

    assert {shown(each["object"], "Ready") for each in simulation.server.log[MODEL_SERVING][logged:]} == {"True"}
