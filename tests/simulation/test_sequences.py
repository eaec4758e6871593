"""Sequences of the state machine's moves that a short random run seldom hits. Its oracle judges each write."""

import pytest

from tests.simulation.test_faults import machine

STEERED = ["availability", "resourceUtil"]
MODES = ["groups", "roles", *STEERED]


def started(mode, *, partition=0, hooked=False):
    moves = machine(mode)()
    moves.start(replicas=4, budget=(1, 0, partition), policy="RoleRecreate", hooked=hooked)
    return moves


@pytest.mark.parametrize("mode", MODES)
def test_a_rollout_spares_the_groups_that_serve_while_their_new_pods_are_pending(mode):
    moves = started(mode)
    moves.scale_up_with_no_room("b", seconds=0)

    moves.edit_template("a", ("v2", 1), then=())
    moves.run_without_faults(2)
    moves.wait(700)
    moves.run_without_faults(2)

    moves.teardown()


@pytest.mark.parametrize("mistake", ["hook config", "plugin name", "role name"])
def test_a_broken_spec_lets_no_pod_past_the_last_valid_ready_hook(mistake):
    moves = started("groups")
    moves.set_ready_hook("hang")
    moves.break_spec(mistake)

    moves.pod_event(0, "gone")
    moves.run_without_faults(3)

    moves.teardown()


@pytest.mark.parametrize("mode", MODES)
def test_a_stop_and_start_keeps_protected_units_on_their_revision(mode):
    moves = started(mode, partition=2, hooked=True)
    moves.edit_template("a", ("v2", 1), then=())
    moves.simulation.settle()

    moves.stop_fully_and_start(then=(), restart=True)


@pytest.mark.parametrize("mode", MODES)
def test_a_start_while_stopped_pods_are_still_terminating_makes_no_extra_group(mode):
    moves = started(mode, partition=2)
    moves.edit_template("a", ("v2", 1), then=())
    moves.run_without_faults(1)

    moves.stop(then=(), briefly=True)
    moves.catch_up()

    moves.teardown()
