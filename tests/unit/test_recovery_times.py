"""The back-off and the grace period, with the real reconciler and a clock that the test moves."""

import pytest

from kthena.k8s.kinds import POD
from tests.simulation.cluster import Simulation
from tests.support.specs import role, serving

ENTRY, WORKER = "llm-0-server-0-0", "llm-0-server-0-1"


def running(**spec):
    simulation = Simulation()
    simulation.server.apply(serving(role(workers=1), **spec))
    simulation.settle()
    return simulation


def seconds_until_rebuilt(simulation, how="crashed", *, restart=False):
    server, started = simulation.server, simulation.server.now
    server.delete(POD, WORKER) if how == "deleted" else server.report(WORKER, how)
    while f"delete Pod {ENTRY}" not in simulation.quiesce():
        server.now += simulation.result.again_in
        if restart:
            simulation.restart()
    waited = server.now - started
    while simulation.run_nodes():
        simulation.quiesce()
    assert simulation.status["availableReplicas"] == 1
    return waited


@pytest.mark.parametrize("policy", ["RoleRecreate", "ServingGroupRecreate"])
@pytest.mark.parametrize("restart", [False, True])
def test_rebuilds_back_off_to_five_minutes_even_across_restarts(policy, restart):
    simulation = running(recoveryPolicy=policy)

    waits = [seconds_until_rebuilt(simulation, restart=restart) for _ in range(11)]

    assert waits == [0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]


@pytest.mark.parametrize(("healthy", "expected"), [(599, 4), (600, 0)])
def test_ten_healthy_minutes_reset_it(healthy, expected):
    simulation = running()
    assert [seconds_until_rebuilt(simulation) for _ in range(2)] == [0, 2]

    simulation.server.now += healthy
    simulation.quiesce()

    assert seconds_until_rebuilt(simulation) == expected


@pytest.mark.parametrize("policy", ["None", "RoleRecreate"])
def test_the_time_that_a_model_takes_to_load_is_not_healthy_time(policy):
    simulation = running(recoveryPolicy=policy)
    server = simulation.server
    server.put(POD, server.pods[WORKER] | {"status": {"phase": "Failed"}})
    simulation.room = 0
    simulation.run()

    server.now += 900
    simulation.room = None
    simulation.run()

    assert simulation.status["availableReplicas"] == 1 and simulation.result.again_in == 600


def test_evictions_and_deletions_by_hand_neither_wait_nor_count():
    simulation = running()

    waits = [seconds_until_rebuilt(simulation, how) for how in ("crashed", "evicted", "deleted", "evicted", "crashed")]

    assert waits == [0, 0, 0, 0, 2]


def test_the_grace_period_is_not_started_again_by_a_restart_and_a_deletion_has_none():
    simulation = running(group={"restartGracePeriodSeconds": 60})
    simulation.server.report(WORKER, "crashed")
    simulation.quiesce()

    simulation.server.now += 45
    simulation.restart()

    assert [seconds_until_rebuilt(simulation, how) for how in ("crashed", "deleted")] == [15, 0]
