"""The stage rule: its vectors, and its invariants at every size."""

import functools
import random
from math import ceil

import pytest

from kthena import GroupState, percentages
from kthena.api import names
from plugins_builtin.progressive_rollout.counts import Fleet
from tests.builtin.progressive_rollout_bench import STRATEGIES, Bench, staged

RATIOS = (5, 10, 20, 25, 30, 40, 50, 100)
_FLAGS = dict.fromkeys(("draining", "terminating", "leaving", "protected"), False)
READY = {
    revision: GroupState(name="", index=0, revision=revision, size=1, available=True, serving=True, **_FLAGS)
    for revision in "ABC"
}


@functools.cache
def after_one_stage(counts, goal, ratio, grows_first):
    size = sum(counts)

    def fleet(sizes):
        groups = [group for revision, count in sizes.items() for group in [READY[revision]] * count]
        return Fleet(
            groups, goal, replicas=size, step_percent=ratio, grows_first=grows_first, newest_first="CBA", stable="A"
        )

    start = fleet(dict(zip("ABC", counts, strict=True)))
    target = start.next_target()
    halfway = start.toward(target)
    assert 0 < (sum(halfway.values()) - size) * (1 if grows_first else -1) <= max(1, size * ratio // 100)
    end = fleet(halfway).toward(target)
    return tuple(end.get(revision, 0) for revision in "ABC")


def stages(counts, goal, ratio, grows_first):
    while counts["ABC".index(goal)] < sum(counts):
        counts = after_one_stage(counts, goal, ratio, grows_first)
        yield counts


def written(counts):
    shares = percentages(counts)
    return " ".join(f"{revision} {counts[revision]}@{shares[revision]}" for revision in sorted(shares))


def traffic_after_each_stage(bench):
    seen = []
    while bench.run(0).wait(10).reason == "Pausing":
        seen.append(written(dict(sorted(bench.moment().serving.items()))))
        bench.now = bench.plan.effects.wake_at
    return [*seen, written(bench.moment().serving)]


def mixed(counts):
    """A bench whose groups are spread over A, B and so on, by rollouts that were each left after their first stage."""
    size = sum(counts)
    bench = Bench(staged("A", size))
    for position in range(1, len(counts)):
        percent = ceil(100 * sum(counts[position:]) / size) if position == 1 else ceil(100 * counts[position] / size)
        bench.edit(staged("ABC"[position], size, stepPercent=percent, pauseSeconds=1000)).wait(20)
    assert bench.groups == dict(zip("ABC", counts, strict=False))
    bench.forget_history()
    return bench


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("start", "goal", "ratio", "expected"),
    [
        (
            (13,),
            "B",
            20,
            "A 11@85 B 2@15; A 9@69 B 4@31; A 7@54 B 6@46; A 5@38 B 8@62; A 3@23 B 10@77; A 1@8 B 12@92; B 13@100",
        ),
        ((2, 1), "C", 10, "A 2@67 C 1@33; A 1@33 C 2@67; C 3@100"),
    ],
)
def test_vectors(start, goal, ratio, expected, strategy):
    bench = mixed(start).edit(staged(goal, sum(start), stepPercent=ratio, strategy=strategy, pauseSeconds=100))

    assert traffic_after_each_stage(bench) == expected.split("; ")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_vector_that_goes_back(strategy):
    bench = mixed((6, 2, 2)).edit(staged("A", 10, strategy=strategy)).run()

    splits = list(dict.fromkeys(written(dict(sorted(each.serving.items()))) for each in bench.moments))
    between = {"availability": ("A 8@67 B 2@17 C 2@16", "A 10@83 B 2@17"), "resourceUtil": ("A 6@75 B 2@25", "A 8@100")}
    first, second = between[strategy]
    assert splits == ["A 6@60 B 2@20 C 2@20", first, "A 8@80 B 2@20", second, "A 10@100"]


@pytest.mark.parametrize("grows_first", [True, False])
def test_invariants_for_every_size_ratio_start_and_goal(grows_first):
    cases = [
        ((size - on_b, on_b, 0), goal, ratio)
        for size in range(1, 41)
        for on_b in range(size + 1)
        for goal in "ABC"
        for ratio in RATIOS
    ]
    assert len(cases) == 20_640
    seen = set()
    for start, goal, ratio in cases:
        size, path = sum(start), list(stages(start, goal, ratio, grows_first))
        assert len(path) == ceil((size - start["ABC".index(goal)]) / max(1, size * ratio // 100)), (start, goal, ratio)
        assert all(sum(counts) == size for counts in path), (start, goal, ratio)
        seen.update(path)
    for counts in seen:
        shares = percentages(dict(enumerate(counts)))
        assert sum(shares.values()) == 100
        assert [shares.get(position, 0) > 0 for position in range(3)] == [count > 0 for count in counts]


@pytest.mark.slow
def test_the_planner_keeps_the_bounds_at_every_size():
    bench = Bench(staged("0", 0))
    for size in range(1, 41):
        strategy, ratio = STRATEGIES[size % 2], RATIOS[size % 7] if size <= 10 else (40, 50, 100)[size % 3]
        step, image = max(1, size * ratio // 100), str(size)
        bench.scale(size).run().forget_history()

        bench.edit(staged(image, size, stepPercent=ratio, strategy=strategy)).run()

        bounds = (size, size + step) if strategy == "availability" else (size - step, size)
        assert bench.extremes() == bounds, (size, ratio, strategy)
        assert (bench.groups, bench.made, bench.reason) == ({image: size}, [image] * size, "Complete")


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_edits_and_faults_ends_on_a_good_revision_and_then_rests(seed):
    dice = random.Random(seed)
    config = {
        "strategy": dice.choice(STRATEGIES),
        "stepPercent": dice.choice(RATIOS),
        "pauseSeconds": dice.choice((0, 30)),
    }
    config |= {"onTimeout": dice.choice(("Rollback", "Hold")), "stageTimeoutSeconds": 60}
    size, image = dice.randint(1, 6), "A"
    bench = Bench(staged(image, size, **config))
    bench.forgetful = True
    for _ in range(40):
        match dice.randrange(14):
            case 0 | 1:
                image = dice.choice(("A", "B", "C", "missing", "unready"))
            case 2:
                size = dice.randint(0, 7)
            case 3:
                bench.ask(dice.choice(("promote", "abort", "retry")))
            case 4:
                bench.annotate(names.PAUSE, dice.choice(("true", "false", "false")))
            case 5 if dice.random() < 0.3:
                bench.lose_record()
        bench.now += dice.choice((0, 5, 20))
        bench.move_pods(dice.randint(0, 4))
        before = bench.moment()
        after = bench.edit(staged(image, size, **config)).reconcile().moment()

        step = max(1, size * config["stepPercent"] // 100)
        spare, short = (step, 0) if config["strategy"] == "availability" else (0, step)
        assert after.existing.total() <= max(before.existing.total(), size + spare)
        assert after.serving.total() >= min(before.serving.total(), size - short)

    bench.annotate(names.PAUSE, "false").edit(staged("last", size, **config)).run()
    assert (bench.moment().serving, bench.reason) == ({"last": size} if size else {}, "Complete")
    assert bench.plan.effects.wake_at is None and len(bench.uids()) == size
