"""The roll-up of conditions, through the real planner."""

import pytest

from kthena import Condition, Plugin, find_condition, hookimpl
from kthena.offline.simulator import Simulator
from kthena.plugins.registry import Registry
from tests.simulation.cluster import Simulation
from tests.support.specs import plugin, role, serving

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
