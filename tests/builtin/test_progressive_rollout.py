"""progressive-rollout with the real planner, where time can be skipped."""

import pytest

from kthena import Check, find_condition
from kthena.api import names
from kthena.k8s.kinds import CONTROLLER_REVISION
from kthena.k8s.times import format_time
from tests.builtin.progressive_rollout_bench import STRATEGIES, Bench, staged
from tests.support.specs import role, serving, template

both = pytest.mark.parametrize("strategy", STRATEGIES)
JUDGED = ("routed", "judge")


def rolling_out(image="B", replicas=5, **config):
    return Bench(staged("A", replicas, **config)).edit(staged(image, replicas, **config))


def at_stage(number, **config):
    """Five groups, in the pause after that stage."""
    bench = rolling_out(pauseSeconds=100, **config)
    return bench.run(until=lambda: bench.reason == "Pausing" and bench.summary.startswith(f"stage {number} "))


# Starting


def test_the_edit_that_adds_the_plugin_is_staged_and_can_roll_back():
    bench = Bench(serving(role(pod=template("A")), replicas=5)).edit(staged("missing")).run()

    assert (bench.groups, bench.made, bench.reason) == ({"A": 5}, ["missing"], "RolledBack")


def test_a_restart_and_scaling_work_between_rollouts():
    bench = rolling_out().run()
    bench.forget_history()

    bench.wait(5).annotate(names.RESTARTED_AT, format_time(bench.now)).run().scale(7).run().scale(2).run()

    assert (bench.groups, bench.made) == ({"B": 2}, ["B"] * 7)


# Stages


@both
def test_with_no_route_plugin_groups_are_staged_and_nothing_waits_for_a_drain(strategy):
    bench = rolling_out(strategy=strategy, also=())
    started = bench.now

    assert bench.run().groups == {"B": 5} and bench.now == started
    assert min(each.ready.total() for each in bench.moments) == (5 if strategy == "availability" else 4)


def test_a_group_is_out_of_traffic_for_the_whole_drain_before_it_is_deleted():
    bench = rolling_out(drainSeconds=30).wait(29).reconcile()
    assert bench.moment()[1:] == ({"A": 5, "B": 1}, {"A": 4, "B": 1})

    assert bench.wait(1).groups["A"] == 4


def test_a_drain_is_called_off_when_the_new_group_fails():
    bench = rolling_out().wait(5)

    bench.set_ready("llm-5-server-0-0", False)

    assert bench.wait(60).moment().serving == {"A": 5}


def test_resource_util_gives_up_no_more_groups_while_a_new_one_is_down():
    bench = at_stage(1, strategy="resourceUtil").wait(105)
    assert bench.moment().serving == {"A": 3, "B": 1}

    bench.set_ready("llm-4-server-0-0", False)

    assert bench.wait(60).moment().serving == {"A": 4}


def test_a_group_that_fails_goes_in_place_of_the_one_that_is_draining():
    bench = rolling_out(strategy="resourceUtil").wait(5)
    healthy = bench.uids()["llm-4-server-0-0"]

    bench.set_ready("llm-0-server-0-0", False)

    assert bench.reconcile().moment().serving == {"A": 4}
    assert bench.wait(10).uids()["llm-4-server-0-0"] == healthy and bench.made == ["B"]


def test_broken_old_groups_make_room_without_waiting():
    bench = Bench(staged("missing")).edit(staged("B")).reconcile()

    assert sum(pod.terminating for pod in bench.world.pods()) == 1
    assert bench.run().groups == {"B": 5}


def test_the_pause_starts_again_when_a_new_group_fails_in_it():
    bench = at_stage(1).wait(90)
    bench.set_ready("llm-5-server-0-0", False)
    bench.wait(5).set_ready("llm-5-server-0-0", True)

    assert bench.wait(99).reconcile().summary == "stage 1 of 5: 1 of 5 groups (20%)"
    assert bench.wait(1).reconcile().summary == "stage 2 of 5: 2 of 5 groups (40%)"


def test_a_revision_that_keeps_failing_in_the_pause_runs_out_of_time():
    bench = at_stage(1, stageTimeoutSeconds=50)
    for _ in range(2):
        bench.set_ready("llm-5-server-0-0", False)
        bench.wait(20).set_ready("llm-5-server-0-0", True)
        assert bench.wait(50).reason == "Pausing"

    bench.set_ready("llm-5-server-0-0", False)

    assert bench.wait(20).reason == "RolledBack"


@both
def test_pauses_and_drains_do_not_use_up_the_timeout(strategy):
    bench = rolling_out(strategy=strategy, pauseSeconds=100, drainSeconds=100, stageTimeoutSeconds=5).run()

    assert (bench.groups, bench.reason) == ({"B": 5}, "Complete")


@both
def test_a_controller_that_is_away_past_every_deadline_fails_no_good_stage(strategy):
    bench = rolling_out(strategy=strategy, stageTimeoutSeconds=60)
    bench.forgetful = True
    for _ in range(20):
        bench.reconcile().move_pods()
        bench.now += 1000

    assert (bench.made, bench.reason, bench.warnings) == (["B"] * 5, "Complete", [])


def test_a_pause_stops_the_clock_and_deletes_nothing():
    bench = rolling_out("unready", stageTimeoutSeconds=60).wait(40).annotate(names.PAUSE, "true").wait(5000)
    assert (bench.reason, bench.record.steering.deadline) == ("Paused", None)
    bench.set_ready("llm-5-server-0-0", True)
    assert bench.wait(100).moment().serving == {"A": 5, "unready": 1}
    bench.set_ready("llm-5-server-0-0", False)

    bench.annotate(names.PAUSE, "false").reconcile()

    assert bench.record.steering.deadline == bench.now + 20


def test_an_edited_timeout_applies_to_the_stage_under_way():
    bench = rolling_out("unready").wait(100)

    assert bench.edit(staged("unready", stageTimeoutSeconds=99)).reconcile().reason == "RollingBack"


# Checks


def test_old_groups_stay_until_the_checks_pass_and_each_stage_asks_again():
    bench = rolling_out(also=JUDGED)
    bench.verdict = Check(None, "no data")
    assert bench.wait(100).moment().serving == {"A": 5, "B": 1}
    assert (bench.reason, bench.condition["message"]) == ("Checking", "a check is undecided: no data")

    bench.verdict = Check(True)
    bench.run(until=lambda: bench.summary.startswith("stage 2"))
    bench.verdict = Check(None)

    assert bench.wait(100).moment().serving == {"A": 4, "B": 2}


@both
@pytest.mark.parametrize(
    ("verdict", "why"),
    [
        (Check(False, "9% errors"), "stage 2 failed a check: 9% errors"),
        (Check(None, "no data"), "stage 2 timed out after 30 s: a check is undecided: no data"),
    ],
)
def test_a_check_that_fails_or_never_decides_rolls_back(strategy, verdict, why):
    bench = at_stage(2, strategy=strategy, also=JUDGED, stageTimeoutSeconds=30)

    bench.verdict = verdict

    assert bench.run().moment().serving == {"A": 5} and bench.condition["message"].endswith(why)
    assert bench.extremes() == ((5, 6) if strategy == "availability" else (4, 5))


def test_the_last_stage_is_checked_and_its_way_back_is_kept_from_pruning():
    def manifest(image):
        made = staged(image, 1, also=JUDGED, pauseSeconds=100)
        return made | {"spec": made["spec"] | {"revisionHistoryLimit": 0}}

    bench = Bench(manifest("A")).edit(manifest("B")).wait(50)
    assert (bench.groups, bench.reason, bench.record.rolling) == ({"B": 1}, "Pausing", True)

    bench.verdict = Check(False)

    assert (bench.run().groups, bench.reason) == ({"A": 1}, "RolledBack")


def test_promote_skips_one_stages_pause_and_checks_but_not_its_readiness():
    bench = rolling_out("unready", also=JUDGED, pauseSeconds=1000)
    bench.verdict = Check(None)
    assert bench.wait(1).ask("promote").wait(100).groups == {"A": 5, "unready": 1}

    bench.set_ready("llm-5-server-0-0", True)
    bench.wait(20).set_ready("llm-4-server-0-0", True)

    assert (bench.wait(100).summary[:7], bench.reason) == ("stage 2", "Checking")


# Failures


@both
def test_a_rollback_lasts_through_scaling_restarts_and_a_lost_record(strategy):
    bench = rolling_out("missing", strategy=strategy).run()
    assert [each.reason for each in bench.warnings] == ["ImagePullBackOff", "RollingBack", "RolledBack"]
    assert find_condition(bench.serving, "Ready")["status"] == "True"
    message = bench.condition["message"]
    bench.forget_history()

    bench.edit(staged("missing", 7, strategy=strategy, stageTimeoutSeconds=5)).run().scale(0).run().scale(3).run()
    bench.annotate(names.STOP, "true").run().annotate(names.STOP, "false").run().lose_record()

    assert (bench.run().groups, set(bench.made), bench.condition["message"]) == ({"A": 3}, {"A"}, message)


def test_a_restart_after_a_rollback_keeps_the_good_revision_and_the_budget():
    bench = rolling_out("missing").run().wait(5)
    bench.forget_history()

    bench.annotate(names.RESTARTED_AT, format_time(bench.now)).run()

    assert (bench.made, bench.extremes(), bench.reason, bench.warnings) == (["A"] * 5, (4, 5), "RolledBack", [])


def test_a_rollback_from_zero_groups_gives_the_partition_the_good_revision_too():
    bench = rolling_out("missing", partition=2).run().scale(0).run().scale(4).run()

    assert bench.groups == {"A": 4}


@both
def test_a_rollback_replaces_all_the_groups_that_do_not_serve_at_once(strategy):
    bench = at_stage(4, strategy=strategy)
    for pod in bench.world.pods():
        if pod.revision == bench.record.update:
            bench.set_ready(pod.name, False)
    bench.forget_history()

    bench.ask("abort").run(until=lambda: len(bench.made) == 4)

    assert bench.made == ["A"] * 4 and bench.summary == "rollback stage 1 of 1: 5 of 5 groups (100%)"


def test_a_rollback_goes_on_when_the_server_refuses_the_failed_revisions_pods():
    bench = at_stage(2)
    bench.refusal = "denied by a policy"

    assert bench.ask("abort").wait(100).groups == {"A": 5}


@both
def test_hold_moves_nothing_until_it_is_told_to(strategy):
    bench = rolling_out("unready", strategy=strategy, onTimeout="Hold").run()
    held = bench.uids()
    for name in held:
        bench.set_ready(name, True)

    assert (bench.run().uids(), bench.reason) == (held, "Held")
    assert bench.ask("retry").wait(20).summary.startswith("stage 2") and bench.run().reason == "Held"
    assert bench.edit(staged("unready", strategy=strategy)).run().groups == {"A": 5}


def test_a_held_rollout_follows_the_replicas_with_the_good_revision():
    bench = rolling_out("unready", onTimeout="Hold").run()

    assert bench.scale(8).run().groups == {"A": 7, "unready": 1}
    assert bench.scale(1).run().groups == {"A": 1}


def test_a_failed_third_revision_goes_back_to_the_last_that_was_rolled_out_in_full():
    bench = at_stage(3).edit(staged("missing")).run()

    assert (bench.groups, bench.extremes()) == ({"A": 5}, (5, 6))


def test_a_revert_skips_the_pauses_and_is_held_rather_than_sent_back_if_it_fails():
    bench = at_stage(3).edit(staged("A", pauseSeconds=1000)).wait(10).reconcile()
    assert bench.wait(15).summary.startswith("stage 3")
    bench.set_ready("llm-0-server-0-0", False)

    assert bench.run().reason == "Held" and "with no revision to go back to" in bench.condition["message"]


def test_a_request_for_one_revision_does_not_hit_the_next():
    bench = at_stage(1).ask("abort").edit(staged("C")).run()

    assert bench.groups == {"C": 5}


# Replicas and partitions


@both
def test_a_stage_keeps_its_share_when_the_replicas_change(strategy):
    bench = at_stage(2, strategy=strategy)

    assert bench.scale(10).wait(20).groups == {"A": 6, "B": 4}
    assert bench.scale(3).wait(20).groups == {"A": 2, "B": 1}
    assert bench.run().groups == {"B": 3}


def test_an_autoscaler_that_never_rests_cannot_prolong_a_pause_or_a_timeout():
    good, bad = at_stage(2), rolling_out("unready", stageTimeoutSeconds=100).wait(1)
    for replicas in (10, 5, 10, 5):
        good.scale(replicas).wait(30)
        bad.scale(replicas).wait(30)

    assert good.summary.startswith("stage 3") and bad.reason == "RolledBack"


def test_a_lowered_partition_starts_a_rollout_with_its_own_pauses_and_way_back():
    bench = rolling_out(partition=3, pauseSeconds=100).run()
    assert (bench.groups, bench.reason) == ({"A": 3, "B": 2}, "Complete")

    assert bench.edit(staged("B", pauseSeconds=100)).wait(50).reason == "Pausing"
    assert bench.ask("abort").run().groups == {"A": 5}


@both
def test_a_protected_group_that_is_down_calls_off_the_drain_and_fails_no_stage(strategy):
    bench = rolling_out(partition=2, strategy=strategy).wait(5)
    bench.set_ready("llm-0-server-0-0", False)

    assert bench.run().moment().serving["A"] == 4 and "protected group llm-0 is" in bench.condition["message"]
    bench.set_ready("llm-0-server-0-0", True)
    assert (bench.run().groups, bench.reason) == ({"A": 2, "B": 3}, "Complete")


def test_a_new_group_never_takes_a_protected_groups_place():
    bench = rolling_out().run()
    assert "llm-0-server-0-0" not in bench.uids()

    assert bench.edit(staged("C", partition=2)).run().groups == {"B": 2, "C": 3}


def test_with_a_standing_partition_a_rollback_restores_what_the_other_groups_ran():
    bench = rolling_out(partition=3).run().edit(staged("missing", partition=3, strategy="resourceUtil")).run()

    assert bench.groups == {"A": 3, "B": 2}


def test_groups_that_cannot_be_compared_with_the_spec_are_left_alone():
    bench = at_stage(2)
    bench.world.remove(CONTROLLER_REVISION, f"llm-{bench.serving['status']['currentRevision']}")
    bench.lose_record()

    assert bench.run().groups == {"A": 3, "B": 2}
