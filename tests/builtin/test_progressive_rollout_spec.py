"""Listing and configuring progressive-rollout."""

import pytest

from kthena import find_condition
from kthena.testing import Rejected, check_contract, render
from tests.builtin.progressive_rollout_bench import Bench, staged
from tests.support.specs import BY_ROLE, plugin, role, serving, template


def test_a_first_start_is_not_staged():
    rendered = check_contract(staged(also=()))

    assert len(rendered.pods) == 5
    assert find_condition({"status": rendered.status}, "RolledOut")["reason"] == "Complete"


@pytest.mark.parametrize(
    ("entry", "spec", "error"),
    [
        ({}, {"rolloutStrategy": BY_ROLE}, "spec.rolloutStrategy.type: .*cannot be used with RoleRollingUpdate"),
        ({"scope": {"roles": ["server"]}}, {}, r"plugins\[0\].scope.roles: must be unset"),
        ({"stepPercent": 0}, {}, "config.stepPercent: must be greater than or equal to 1"),
        ({"stepPercent": 101}, {}, "config.stepPercent: must be less than or equal to 100"),
        ({"stepPercent": True}, {}, "config.stepPercent: must be a whole number"),
        ({"strategy": "fast"}, {}, "config.strategy: must be 'availability' or 'resourceUtil'"),
        ({"drainSeconds": -1}, {}, "config.drainSeconds: must be greater than or equal to 0"),
        ({"pauseSeconds": "5m"}, {}, "config.pauseSeconds: must be a valid number"),
        ({"stageTimeoutSeconds": 0}, {}, "config.stageTimeoutSeconds: must be greater than 0"),
    ],
)
def test_mistakes_are_named(entry, spec, error):
    with pytest.raises(Rejected, match=error):
        render(serving(plugins=[plugin("progressive-rollout", **entry)], **spec))


def test_it_can_be_listed_only_once():
    with pytest.raises(Rejected, match=r"plugins\[1\]: can be listed only once"):
        render(staged(also=["progressive-rollout"]))


def test_adding_configuring_and_removing_the_plugin_replaces_no_pod():
    plain = serving(role(pod=template("A")), replicas=5)
    bench = Bench(plain)
    config = {"strategy": "resourceUtil", "pauseSeconds": 1, "drainSeconds": 1, "stageTimeoutSeconds": 1}

    for manifest in (staged(), staged(stepPercent=50, onTimeout="Hold", **config), plain):
        bench.edit(manifest).run()

    assert bench.made == [] and bench.condition is None
