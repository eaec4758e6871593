"""progressive-rollout after a night at zero, and after `kthena rollout undo`, with the real planner."""

from itertools import count

import pytest

from kthena import Check, Plugin, Step, hookimpl
from kthena.api import names
from tests.builtin.progressive_rollout_bench import STRATEGIES, Bench, staged
from tests.support.specs import role, serving, template

both = pytest.mark.parametrize("strategy", STRATEGIES)
either_way = pytest.mark.parametrize("stop", [False, True], ids=["zero", "stop"])
JUDGED = ("routed", "judge")
_times = count()


def with_spec(manifest, **fields):
    return manifest | {"spec": manifest["spec"] | fields}


def overnight(bench, *edits, stop=False):
    """Takes the groups away and makes the edits. The last of them brings the groups back, and is not yet seen."""
    for manifest in (bench.manifest, *edits[:-1]):
        bench.annotate(names.STOP, str(stop).lower()).edit(manifest if stop else with_spec(manifest, replicas=0))
        assert bench.wait(10_000).groups == {}
    bench.forget_history()
    return bench.annotate(names.STOP, "false").edit(edits[-1])


def undo(bench, revision, manifest):
    return bench.annotate(names.ROLLOUT_REQUEST, f"undo {revision} {next(_times)}").edit(manifest)


def released(*images, **config):
    """Each image in turn, until nothing more happens. Gives the bench, and each image's revision."""
    bench = Bench(staged(images[0], **config))
    return bench, {image: bench.edit(staged(image, **config)).run().record.update for image in images}


# After zero


@both
@either_way
def test_a_bad_merge_at_night_is_one_stage_and_is_rolled_back(strategy, stop):
    def manifest(image):
        return with_spec(staged(image, strategy=strategy), revisionHistoryLimit=0)

    bench = Bench(manifest("A"))
    bench.forgetful = True

    overnight(bench, *map(manifest, ("B", "C", "missing")), stop=stop).wait(1799)
    assert (bench.moment().serving, bench.made) == ({"A": 4}, [*"AAAA", "missing"])
    assert bench.summary == "stage 1 of 5: 1 of 5 groups (20%)"

    assert (bench.run().moment().serving, bench.reason) == ({"A": 5}, "RolledBack")
    assert bench.extremes()[1] <= (6 if strategy == "availability" else 5)


@both
def test_a_good_merge_at_night_goes_through_every_stage(strategy):
    good = staged("B", 3, strategy=strategy, pauseSeconds=100)
    bench = Bench(staged("A", 3)).scale(0).run().edit(with_spec(good, replicas=0)).run()
    assert bench.condition["status"] == "True" and "has yet to run" in bench.condition["message"]

    assert (bench.scale(3).wait(99).moment().serving, bench.reason) == ({"A": 2, "B": 1}, "Pausing")
    assert (bench.run().groups, bench.reason, bench.condition["message"]) == ({"B": 3}, "Complete", "")
    assert overnight(bench, good).run().made == ["B"] * 3


@pytest.mark.parametrize(("strategy", "meanwhile"), [("availability", {"A": 1}), ("resourceUtil", {})])
def test_one_replica_has_the_old_revision_beside_it_if_the_strategy_has_room(strategy, meanwhile):
    bench = overnight(Bench(staged("A", 1)), staged("missing", 1, strategy=strategy))

    assert +bench.wait(100).moment().serving == meanwhile
    assert (bench.run().groups, bench.reason, sorted(bench.made)) == ({"A": 1}, "RolledBack", ["A", "missing"])
    assert overnight(bench, staged("B", 1, strategy=strategy)).run().groups == {"B": 1}


def test_an_old_revision_that_no_longer_starts_gives_up_its_place_beside_the_one_replica():
    bench = overnight(Bench(staged("A", 1)), staged("unready", 1)).reconcile()

    bench.fail("llm-0-server-0-0")

    assert (bench.wait(100).groups, bench.made) == ({"unready": 1}, ["A", "unready"])


@both
def test_an_autoscaler_that_starts_one_group_first_does_not_widen_the_stage(strategy):
    bench = overnight(Bench(staged("A")), staged("unready", 1, strategy=strategy)).wait(30)

    assert bench.scale(10).wait(30).groups == {"A": 8, "unready": 2}


@either_way
def test_protected_groups_come_back_as_they_were_and_the_others_are_staged(stop):
    bench = Bench(staged("A", partition=2)).edit(staged("B", partition=2)).run()

    assert overnight(bench, staged("missing", partition=2), stop=stop).wait(9).groups == {"A": 2, "B": 2, "missing": 1}
    assert bench.run().groups == {"A": 2, "B": 3}


def test_the_first_groups_beyond_a_partition_that_held_them_all_are_a_stage():
    bench = overnight(Bench(staged("A", 2, partition=2)), staged("missing", 1, partition=2)).run()

    assert bench.scale(5).wait(9).groups == {"A": 4, "missing": 1}


@either_way
def test_the_plugin_may_be_added_at_night(stop):
    bench = overnight(Bench(serving(role(pod=template("A")), replicas=5)), staged("missing"), stop=stop)

    assert (bench.run().groups, bench.reason) == ({"A": 5}, "RolledBack")


def test_an_edit_that_changes_no_pod_starts_no_stage():
    def manifest(flag, spares=0):
        roles = [role(pod=template("A")), role("spare", spares, pod=template("A", args=[flag]))]
        return with_spec(staged(pauseSeconds=100), template={"roles": roles})

    bench = Bench(manifest("--old"))
    first = bench.record.update

    assert overnight(bench, staged("B"), manifest("--new")).wait(1).reason == "Complete"
    assert bench.record.update != first and {pod.revision for pod in bench.world.pods()} == {bench.record.update}
    assert overnight(bench, manifest("--old", 1)).reconcile().summary.startswith("stage 1 of 5")


@pytest.mark.parametrize("before", [[staged("A", 0)], [staged("missing")], [staged("missing"), staged("unready")]])
def test_a_model_that_never_served_has_nothing_to_go_back_to(before):
    bench = Bench(before[0]).edit(before[-1]).wait(10)

    overnight(bench, staged("B", pauseSeconds=100)).wait(1)

    assert (bench.made, bench.reason) == (["B"] * 5, "Complete")


def test_a_stop_does_not_use_up_the_time_for_checks():
    bench = Bench(staged("A", also=JUDGED)).edit(staged("B", also=JUDGED))
    bench.verdict = Check(None)

    assert overnight(bench.wait(10), bench.manifest, stop=True).wait(100).reason == "Checking"


# Undo


@both
def test_an_undo_of_a_finished_rollout_is_staged_with_no_pause_or_check_and_a_later_edit_has_them(strategy):
    config = {"strategy": strategy, "pauseSeconds": 1000, "also": JUDGED}
    bench, revisions = released("A", "B", strategy=strategy)
    bench.forget_history()
    bench.verdict, bench.forgetful = Check(False), True

    undo(bench, revisions["A"], staged("A", **config)).wait(100)

    assert (bench.groups, bench.reason) == ({"A": 5}, "Complete")
    assert bench.extremes() == ((5, 6) if strategy == "availability" else (4, 5))
    bench.verdict, bench.forgetful = Check(True), False
    bench.edit(staged("B", strategy=strategy)).run()
    assert bench.edit(staged("A", **config)).wait(20).reason == "Pausing"


def test_an_undo_that_fails_is_held_and_the_next_edit_does_not_go_back_to_what_it_fled():
    bench, revisions = released("A", "B")
    undo(bench, revisions["A"], staged("A")).run(until=lambda: bench.summary.startswith("stage 3"))
    bench.set_ready(next(pod.name for pod in bench.world.pods() if not pod.ready), False)

    assert (bench.run().moment().serving, bench.reason) == ({"A": 2, "B": 3}, "Held")
    assert bench.record.steering.accepts == ("promote", "retry")

    bench.forget_history()
    assert bench.edit(staged("missing")).run().reason in ("RollingBack", "RolledBack") and "B" not in bench.made
    assert f"rolled back to {revisions['A']}" in bench.condition["message"]


def test_an_undo_to_a_revision_that_had_failed_keeps_its_way_back():
    bench, revisions = released("A", "missing", "unready", strategy="resourceUtil")

    undo(bench, revisions["missing"], staged("missing", strategy="resourceUtil")).run()

    assert (bench.groups, bench.reason) == ({"A": 5}, "RolledBack")


def test_an_undo_to_an_unfinished_revision_has_no_pauses_but_an_undo_of_a_typo_keeps_them():
    canary = staged("B", pauseSeconds=1000)
    bench = Bench(staged("A")).edit(canary).wait(50)
    revision = bench.record.update

    assert undo(bench.scale(-1).wait(1), revision, canary).wait(100).groups == {"A": 4, "B": 1}
    assert undo(bench.edit(staged("C", pauseSeconds=1000)).wait(50), revision, canary).wait(100).groups == {"B": 5}


@either_way
def test_an_undo_at_night_starts_no_group_of_what_it_fled(stop):
    bench, revisions = released("A", "B")
    overnight(bench, staged("B"), stop=stop).annotate(names.STOP, str(stop).lower())

    undo(bench, revisions["A"], staged("A", 5 * stop)).run().annotate(names.STOP, "false").scale(5).run()

    assert bench.made == ["A"] * 5


def test_another_plugin_hears_of_an_undo_once_and_not_as_a_request():
    heard = []

    class Steer(Plugin):
        @hookimpl
        def steer_rollout(self, rollout):
            heard.append((rollout.undo, rollout.request))
            return Step()

    def manifest(image):
        return serving(role(pod=template(image)), plugins=[{"name": "steer"}])

    bench = Bench(manifest("A"), {"steer": Steer})
    first = bench.record.update

    undo(bench.edit(manifest("B")).run(), first, manifest("A")).run()

    assert [each for each in heard if each != (False, None)] == [(True, None)]
