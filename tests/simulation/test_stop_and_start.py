"""Units that a partition or a pause keeps on old revisions come back on those, in the simulated cluster."""

import pytest

from kthena.api import names
from tests.simulation.oracle import uid
from tests.simulation.scenarios import images, running, version
from tests.support.site import image
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

STOP, PAUSE = {names.STOP: "true"}, {names.PAUSE: "true"}


def through(first, *manifests):
    simulation = running(first)
    for manifest in manifests:
        simulation.server.apply(manifest)
        simulation.settle()
        simulation.restart()
    return simulation


def groups(name, replicas, partition, **spec):
    return version(name, replicas=replicas, rolloutStrategy=rolling(partition=partition), **spec)


def roles(a, b, partitions, replicas=2, **spec):
    counts = zip("ab", (replicas, 2), (a, b), partitions, strict=True)
    listed = [role(name, count, pod=template(tag), partition=partition) for name, count, tag, partition in counts]
    return serving(*listed, rolloutStrategy=BY_ROLE, **spec)


def all_images(simulation):
    return [image(pod) for _, pod in sorted(simulation.server.pods.items())]


@pytest.mark.parametrize("partition", [2, "50%"])
@pytest.mark.parametrize("off", [{"annotations": STOP, "replicas": 4}, {"replicas": 0}], ids=["stop", "zero"])
def test_an_edit_made_while_nothing_runs_spares_the_protected_groups(partition, off):
    states = [groups("v1", 4, partition), *(groups(name, partition=partition, **off) for name in ("v1", "v2"))]

    assert all_images(through(*states, groups("v2", 4, partition))) == ["v1", "v1", "v2", "v2"]


def test_protected_groups_on_different_revisions_each_get_their_own():
    states = [groups("v1", 3, 3), groups("v1", 2, 3), groups("v2", 2, 1), groups("v3", 2, 2)]

    assert all_images(through(*states, groups("v3", 2, 2, annotations=STOP), groups("v3", 2, 2))) == ["v1", "v2"]


def test_a_paused_rollout_does_not_finish_through_a_stop():
    paused = version("v2", replicas=2, annotations=PAUSE)
    stopped = version("v2", replicas=2, annotations=PAUSE | STOP)

    assert all_images(through(version("v1", replicas=2), paused, stopped, paused)) == ["v1", "v1"]


def test_a_stop_while_the_spec_does_not_parse_keeps_the_partition():
    broken = groups("v2", 3, 2, annotations=STOP)
    broken["spec"]["template"]["roles"][0]["replicas"] = "two"

    assert all_images(through(groups("v1", 3, 2), groups("v2", 3, 2), broken, groups("v2", 3, 2))) == ["v1", "v1", "v2"]


@pytest.mark.parametrize("off", [{"annotations": STOP}, {"replicas": 0}], ids=["stop", "role-at-zero"])
def test_each_roles_protected_replicas_get_their_own_revision(off):
    last = roles("a2", "b3", (1, 1))

    simulation = through(
        roles("a1", "b1", (1, 0)), roles("a2", "b2", (1, 0)), last, roles("a2", "b3", (1, 1), **off), last
    )

    assert all_images(simulation) == ["a1", "a2", "b2", "b3"]


@pytest.mark.parametrize("off", [{"annotations": STOP}, {"replicas": 0}], ids=["stop", "role-at-zero"])
def test_groups_whose_protected_replicas_differ_each_get_their_own(off):
    def both(manifest):
        return manifest | {"spec": manifest["spec"] | {"replicas": 2}}

    # Half updated, and then protected.
    simulation, last = running(both(roles("a1", "b", (0, 0)))), both(roles("a2", "b", (2, 0)))
    simulation.server.apply(both(roles("a2", "b", (0, 0))))
    simulation.server.report("llm-1-a-0-0", "unready")
    simulation.quiesce()
    simulation.run_nodes()
    simulation.quiesce()

    for manifest in (last, both(roles("a2", "b", (2, 0), **off)), last):
        simulation.server.apply(manifest)
        simulation.settle()

    assert [each for each in all_images(simulation) if each != "b"] == ["a1", "a2", "a2", "a1"]


def test_scaling_down_and_up_pushes_no_running_group_out_of_the_partition():
    simulation = running(version("v1", replicas=5))
    for number in (0, 1):
        simulation.server.report(f"llm-{number}-server-0-0", "unready")
    survivor = uid(simulation.server.pods["llm-2-server-0-0"])

    for manifest in (version("v1", replicas=3), groups("v2", 3, 2), groups("v2", 1, 2), groups("v2", 3, 2)):
        simulation.server.apply(manifest)
        simulation.settle()

    assert images(simulation) == {0: "v1", 2: "v1", 3: "v2"}
    assert uid(simulation.server.pods["llm-2-server-0-0"]) == survivor


@pytest.mark.parametrize("off", [{"annotations": STOP, "replicas": 4}, {"replicas": 0}], ids=["stop", "zero"])
def test_a_canary_comes_back_as_a_canary(off):
    chain = [plugin("progressive-rollout", stepPercent=25, pauseSeconds=1000)]
    simulation, canary = running(version("v1", replicas=4, plugins=chain)), version("v2", replicas=4, plugins=chain)

    for manifest in (canary, version("v2", plugins=chain, **off), canary):
        simulation.server.apply(manifest)
        simulation.run()

    assert sorted(all_images(simulation)) == ["v1", "v1", "v1", "v2"]
