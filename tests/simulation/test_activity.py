"""`Reconciling`, `Stalled` and the progress deadline, on a clock that the tests move."""

import pytest

from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.state.record_format import decode
from tests.simulation.cluster import Simulation
from tests.simulation.scenarios import condition, running, uids, version
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

OVERDUE = {"Stalled": "ProgressDeadlineExceeded"}


def apply(simulation, manifest, seconds=0):
    simulation.server.apply(manifest)
    simulation.run_for(seconds)
    return simulation.activity()


def state(simulation):
    return condition(simulation, "Reconciling")["reason"]


@pytest.mark.parametrize(
    ("edit", "word"),
    [
        (version("bad", replicas=2), "RollingOut"),
        (version("bad", replicas=2, rolloutStrategy=BY_ROLE), "RollingOut"),
        (version("v1", replicas=3), "ScalingUp"),
        (serving(role(replicas=2, pod=template("v1")), replicas=2), "ScalingUp"),
    ],
    ids=["rollout", "role-rollout", "groups", "role"],
)
def test_a_change_that_gets_nowhere_is_stalled_at_the_deadline_across_restarts_and_undoes_nothing(edit, word):
    simulation = running(version("v1", replicas=2))
    assert (simulation.activity(), state(simulation)) == ({}, "Settled")
    simulation.room = 0 if word == "ScalingUp" else None

    assert apply(simulation, edit, 1000) == {"Reconciling": word}
    pods = uids(simulation)
    simulation.restart()
    simulation.run_for(790)
    assert simulation.activity() == {"Reconciling": word}
    simulation.run_for(80)
    assert (simulation.activity(), state(simulation), uids(simulation)) == (OVERDUE, "Stalled", pods)
    assert condition(simulation, "Stalled")["message"].startswith("no progress for 1800 s; waiting for group")
    simulation.restart()
    assert simulation.quiesce() == []

    assert apply(simulation, version("v1", replicas=2)) == {}


def test_a_slow_change_that_keeps_getting_further_is_never_stalled_and_a_quick_one_stores_no_progress():
    simulation = running(version("v1", replicas=4))
    simulation.server.apply(version("v2", replicas=4))
    seen = set()
    while simulation.quiesce() or simulation.activity():
        simulation.server.now += 800
        simulation.quiesce()
        seen |= simulation.activity().items()
        simulation.run_nodes()
    assert seen == {("Reconciling", "RollingOut")}

    logged = len(simulation.server.log[CONFIG_MAP])
    apply(simulation, version("v3", replicas=4))
    records = [decode(each["object"]) for each in simulation.server.log[CONFIG_MAP][logged:]]
    assert records and not any(each.last_progress for each in records)


@pytest.mark.parametrize("by_role", [False, True], ids=["groups", "roles"])
def test_the_last_replacement_is_progress_though_the_surge_goes_with_it(by_role):
    def surging(image):
        budget = {"maxSurge": 1, "maxUnavailable": 0}
        if by_role:
            return serving(role(replicas=2, pod=template(image), **budget), rolloutStrategy=BY_ROLE)
        return version(image, replicas=2, rolloutStrategy=rolling(**budget))

    simulation = running(surging("v1"))
    simulation.server.apply(surging("v2"))
    while simulation.quiesce() or simulation.activity():
        simulation.server.now += 700
        simulation.quiesce()
        assert "Stalled" not in simulation.activity()
        simulation.run_nodes()


def test_scale_downs_whose_drains_overlap_for_longer_than_the_deadline_are_not_stalled():
    def routed(replicas):
        spec = {"plugins": [plugin("routed", drainSeconds=20)], "annotations": {names.PROGRESS_DEADLINE: "60"}}
        return version("v1", replicas=replicas, **spec)

    simulation = running(routed(9))
    for replicas in range(8, 0, -1):
        assert apply(simulation, routed(replicas), 15) == {"Reconciling": "ScalingDown"}


def test_neither_a_crash_loop_nor_an_autoscaler_resets_the_clock():
    simulation = running(version("v1", replicas=3))
    apply(simulation, version("bad", replicas=3))
    for step in range(7):
        simulation.server.report("llm-2-server-0-0", "crashed")
        simulation.quiesce()
        apply(simulation, version("bad", replicas=3 + step % 2), 300)
    assert simulation.activity() == OVERDUE


@pytest.mark.parametrize("stuck", [None, 0, 3])
def test_repairs_that_overlap_are_no_stall_unless_one_never_ends(stuck):
    simulation = running(version("v1", replicas=4))
    flaky = ["llm-1-server-0-0", "llm-2-server-0-0"]
    if stuck is not None:
        simulation.server.report(f"llm-{stuck}-server-0-0", "unready")
    for step in range(40):
        simulation.server.report(flaky[step % 2], "unready")
        simulation.server.report(flaky[1 - step % 2], "ready")
        simulation.quiesce()
        simulation.server.now += 120
    simulation.quiesce()

    assert simulation.activity() == ({"Reconciling": "Recovering"} if stuck is None else OVERDUE)


def test_a_new_template_gets_a_new_deadline_and_the_annotation_sets_it():
    short = {names.PROGRESS_DEADLINE: "60"}
    simulation = running(version("v1", replicas=2))
    assert apply(simulation, version("bad", replicas=2, annotations=short), 70) == OVERDUE
    assert apply(simulation, version("bad-too", replicas=2, annotations=short), 50) == {"Reconciling": "RollingOut"}
    simulation.run_for(20)
    assert simulation.activity() == OVERDUE


@pytest.mark.parametrize("value", ["0", "-5", "soon", "1e9", "9" * 400])
def test_a_bad_deadline_is_named_and_pods_are_kept_all_the_same(value):
    simulation = running(version("v1", annotations={names.PROGRESS_DEADLINE: value}))
    assert names.PROGRESS_DEADLINE in condition(simulation, "Reconciled")["message"]
    assert condition(simulation, "Ready")["status"] == "True"


def test_a_pause_never_reaches_the_deadline_and_a_resume_starts_it_anew():
    simulation = running(version("v1", replicas=2))
    apply(simulation, version("bad", replicas=2), 1500)
    paused = version("bad", replicas=2, annotations={names.PAUSE: "true"})
    assert apply(simulation, paused, 9000) == {"Reconciling": "Paused"}
    assert apply(simulation, version("bad", replicas=2), 1500) == {"Reconciling": "RollingOut"}


def test_a_partitions_hold_is_at_rest():
    simulation = running(version("v1", replicas=3))
    held = version("v2", replicas=3, rolloutStrategy=rolling(partition=2))
    assert (apply(simulation, held, 9000), state(simulation)) == ({}, "Partitioned")


@pytest.mark.parametrize(
    ("edit", "word", "later", "end"),
    [
        (version("v1"), "ScalingDown", OVERDUE, "Settled"),
        (version("v1", replicas=2, annotations={names.STOP: "true"}), "Stopping", None, "Stopped"),
    ],
)
def test_it_is_reconciling_until_removed_pods_are_gone_and_a_stop_is_never_stalled(edit, word, later, end):
    simulation = running(version("v1", replicas=2))
    simulation.stuck.add(uids(simulation)["llm-1-server-0-0"])

    assert apply(simulation, edit) == {"Reconciling": word}
    simulation.run_for(9000)
    assert simulation.activity() == (later or {"Reconciling": word})

    simulation.server.remove(POD, "llm-1-server-0-0")
    simulation.run()
    assert (simulation.activity(), state(simulation)) == ({}, end)


def test_a_rollback_is_stalled_while_ready_until_a_retry_or_another_template():
    def staged(image, **annotations):
        return version(image, replicas=2, plugins=[plugin("progressive-rollout")], annotations=annotations)

    simulation = running(staged("v1"))
    assert apply(simulation, staged("bad"), 9000) == {"Stalled": "RolledBack"}
    assert condition(simulation, "Ready")["status"] == "True"
    simulation.restart()
    assert apply(simulation, staged("bad"), 9000) == {"Stalled": "RolledBack"}

    retried = staged("bad", **{names.ROLLOUT_REQUEST: f"retry {simulation.status['updateRevision']} 1"})
    assert apply(simulation, retried) == {"Reconciling": "RollingOut"}
    assert apply(simulation, retried, 9000) == {"Stalled": "RolledBack"}
    assert apply(simulation, staged("v2"), 9000) == {}


def test_a_first_start_a_repair_and_an_invalid_spec_each_have_their_word():
    simulation = Simulation()
    simulation.room = 0
    assert apply(simulation, version("v1", replicas=2)) == {"Reconciling": "Starting"}
    assert condition(simulation, "Stalled")["reason"] == "Unschedulable"
    simulation.room = None
    simulation.run()

    simulation.room = 0
    simulation.server.remove(POD, "llm-0-server-0-0")
    assert apply(simulation, version("v1", replicas=2)) == {"Reconciling": "Recovering"}
    assert apply(simulation, version("v1", replicas=2, plugins=[plugin("typo")])) == {"Stalled": "InvalidPlugin"}
