"""`Condition.grace_seconds`."""

import pytest

from kthena import Condition, Plugin, find_condition, hookimpl
from tests.builtin.serving_bench import Bench, message, verdict
from tests.support.specs import plugin, serving


class Gate(Plugin):
    open: bool
    grace: float = 20

    @hookimpl
    def status_conditions(self):
        yield Condition("Open", self.open, "Fine" if self.open else "Shut", "why", "Ready", grace_seconds=self.grace)


def after(bench, seconds, **config):
    bench.now += seconds
    bench.apply(serving(plugins=[plugin("gate", **config)]))
    bench.rest()
    return verdict(bench, "Ready")[0]


def test_a_true_condition_stays_so_from_the_first_failure_until_the_grace_is_over():
    bench = Bench(plugins={"gate": Gate})
    assert [after(bench, 0, open=False), after(bench, 0, open=True), after(bench, 100, open=False)] == [
        "False",
        "True",
        "True",
    ]
    assert (verdict(bench, "Open"), message(bench, "Open")) == (("True", "Shut"), "why (since 2027-01-15T08:01:40Z)")
    assert after(bench, 19, open=False) == "True"

    bench.settle()

    assert (verdict(bench, "Ready"), message(bench, "Open")) == (("False", "Shut"), "why")
    assert find_condition({"status": bench.status}, "Ready")["lastTransitionTime"] == "2027-01-15T08:02:00Z"


def test_a_recovery_starts_the_grace_anew_and_an_answer_without_one_ends_it():
    bench = Bench(plugins={"gate": Gate})

    assert {after(bench, 15, open=each) for each in (True, False, True, False, False)} == {"True"}
    assert after(bench, 0, open=False, grace=0) == "False"


@pytest.mark.parametrize("seconds", [-1, "5", float("nan"), float("inf")])
def test_a_bad_grace_is_refused(seconds):
    with pytest.raises(ValueError, match="grace_seconds"):
        Condition("Open", False, grace_seconds=seconds)
