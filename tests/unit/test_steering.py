"""What the core guarantees, whatever a `steer_rollout` plugin returns."""

import random

import pytest

from kthena import Condition, Plugin, Step, find_condition, hookimpl
from kthena.api import names
from kthena.k8s.times import format_time
from tests.builtin.progressive_rollout_bench import Bench
from tests.support.specs import plugin, role, rolling, serving, template


def manifest(image, plugins=("routed", "steer")):
    roles = role("prefill", pod=template(image)), role("decode", workers=1, pod=template(image))
    return serving(*roles, replicas=4, plugins=list(map(plugin, plugins)), rolloutStrategy=rolling(partition=2))


def steered_by(answer):
    """Four groups of A, of which two are protected. `answer` takes over once the spec says B."""

    class Steer(Plugin):
        @hookimpl
        def steer_rollout(self, rollout, ctx):
            return answer(rollout, ctx) if len(rollout.revisions) > 1 else None

    return Bench(manifest("A"), {"steer": Steer}).edit(manifest("B"))


def protected(bench):
    return {name: uid for name, uid in bench.uids().items() if name.startswith(("llm-0-", "llm-1-"))}


@pytest.mark.parametrize("seed", range(5))
def test_no_counts_touch_a_protected_group_or_mix_templates(seed):
    dice, counts = random.Random(seed), {}
    bench = steered_by(lambda rollout, ctx: Step(counts=counts, drain_seconds=seed % 2))
    before, revisions = protected(bench), [bench.record.update]
    for _ in range(30):
        bench.edit(manifest(dice.choice("ABC"))).reconcile().move_pods(dice.randint(0, 9))
        revisions.append(bench.record.update)
        counts.clear()
        counts.update({dice.choice(revisions): dice.randint(0, 2) for _ in range(dice.randint(0, 2))})
        bench.now += 1

    # Each of the bench's moments has checked that no group mixes images.
    assert len(before) == 6 and protected(bench) == before
    assert all(each.serving["A"] >= 2 for each in bench.moments) and set(bench.made) == {"A", "B", "C"}


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("roll", "returned str, not a Step"),
        (Step(counts={"made-up": 1}), "'made-up', which is not a revision that can be rendered"),
        (Step(counts={"a": -1}), "counts are whole numbers from 0"),
        (Step(counts={}, deadline=float("nan")), "deadline that is not a number"),
        (Step(counts={}, check=object()), "check that is not a str"),
        (Step(counts={}, accepts=["skip"]), "accepts 'skip'"),
        (Step(counts={}, state={"big": "x" * 20_000}), "a state of more than"),
        (Step(counts={}, conditions=[Condition("Ready", True)]), "Ready, which is the controller's own"),
        (None, "1000 groups, more than twice the 2 wanted"),
    ],
)
def test_a_bad_step_is_reported_and_moves_nothing(step, error):
    bench = steered_by(lambda rollout, ctx: step or Step(counts={ctx.update_revision: 1000}))
    before = bench.uids()

    reconciled = find_condition(bench.run().serving, "Reconciled")

    assert reconciled["reason"] == "PluginFailed" and error in reconciled["message"]
    assert bench.uids() == before


def test_a_pause_or_a_refusal_holds_whatever_the_step_says():
    paused, refused = (steered_by(lambda rollout, ctx: Step(counts={ctx.update_revision: 2})) for _ in range(2))
    paused.annotate(names.PAUSE, "true")
    refused.refusal = "denied"

    assert paused.wait(10).groups == refused.wait(10).groups == {"A": 4}
    assert paused.annotate(names.PAUSE, "false").run().groups == {"A": 2, "B": 2}


def test_a_restart_of_one_role_spares_the_others_and_the_protected_groups():
    bench = steered_by(lambda rollout, ctx: Step(counts={rollout.current_revision: 2})).wait(5)
    before = bench.uids()

    bench.annotate(names.role_restarted_at("prefill"), format_time(bench.now)).run()

    restarted = sorted(name for name, uid in bench.uids().items() if uid != before[name])
    assert restarted == ["llm-2-prefill-0-0", "llm-3-prefill-0-0"] and bench.made == ["A", "A"]


def test_state_changed_in_place_is_stored_and_a_request_is_passed_once():
    def answer(rollout, ctx):
        rollout.state.setdefault("asked", []).extend(filter(None, [rollout.request]))
        return Step(state=rollout.state)

    bench = steered_by(answer).run().ask("promote").run().ask("dance").run().ask("abort").run()

    assert bench.record.steering.state == {"asked": ["promote", "abort"]}
    assert bench.groups == {"A": 2, "B": 2}


def test_a_draining_group_serves_again_when_the_plugin_is_removed():
    bench = steered_by(lambda rollout, ctx: Step(counts={}, drain_seconds=100)).wait(1)
    assert bench.moment().serving == {"A": 2}

    assert bench.edit(manifest("A", ["routed"])).run().moment().serving == {"A": 4}
    assert bench.made == [] and bench.record.steering is None
