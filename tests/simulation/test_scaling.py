"""Scaling around a partition, a surge and a pause, in the simulated cluster."""

from kthena.api import names
from tests.simulation.scenarios import images, running, version
from tests.support.specs import rolling


def test_a_scale_up_into_a_gap_pushes_no_group_out_of_the_partition():
    simulation = running(version("v1", replicas=5))
    for group in (0, 1):
        simulation.server.report(f"llm-{group}-server-0-0", "unready")
    for replicas, name in ((3, "v1"), (3, "v2"), (4, "v2")):
        simulation.server.apply(version(name, replicas=replicas, rolloutStrategy=rolling(partition=2 * (name == "v2"))))
        simulation.settle()

    assert images(simulation) == {2: "v1", 3: "v1", 4: "v2", 5: "v2"}


def test_surge_groups_go_with_a_scale_to_zero_while_paused():
    simulation, surging = running(version("v1", replicas=4)), rolling(maxUnavailable=0, maxSurge=2)
    simulation.server.apply(version("bad", replicas=4, rolloutStrategy=surging))
    simulation.settle()
    assert len(images(simulation)) == 6

    simulation.server.apply(version("bad", replicas=0, rolloutStrategy=surging, annotations={names.PAUSE: "true"}))
    simulation.settle()

    assert images(simulation) == {}
