"""`node-failover` with the real scheduler. tests/simulation/test_stand_ins.py has the stand-ins' other cases."""

from types import SimpleNamespace

import pytest

from kthena import NodeFailure
from kthena.k8s.kinds import POD
from kthena.sandbox.nodes import BEHAVIOUR
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.node_failover import NodeFailover
from tests.support.specs import plugin, role, serving, template

NAME = "llm-0-server-0-0"
FIRST, SECOND = "gpu-node-0", "gpu-node-1"


def on(*nodes):
    return {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": list(nodes)}]}


def drawn_to_first(**pod):
    """Of two nodes, the scheduler would give it the same one each time, as it does where the image is cached."""
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on(FIRST, SECOND)]},
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": on(FIRST)}],
    }
    return role(pod=template(pod={"affinity": {"nodeAffinity": affinity}, **pod}))


def node_of(site, name=NAME):
    return site.bound(name)["spec"]["nodeName"]


def test_rebuilds_leave_a_node_that_keeps_failing_and_a_bug_that_crashes_everywhere_leaves_no_pod_without_one(site):
    def crash():
        site.available()
        before = site.uids()
        site.crash(NAME)
        site.until(lambda: site.uids() not in (before, {}), "the rebuild")
        return node_of(site)

    site.up(serving(drawn_to_first()))
    before = site.uids()
    site.up(serving(drawn_to_first(), plugins=[plugin("node-failover")]))
    assert (site.uids(), node_of(site)) == (before, FIRST)

    assert [crash(), crash()] == [FIRST, SECOND]
    site.up(serving(drawn_to_first(), plugins=[plugin("node-failover", avoidAfterFailures=1)]))
    assert crash() == FIRST

    assert site.available()["status"]["updatedReplicas"] == 1
    assert [each.node for each in site.record().failures] == [FIRST, FIRST, SECOND]


def test_a_pod_stuck_on_a_dead_node_gets_a_stand_in_elsewhere_and_is_never_forced(site):
    failover = plugin("node-failover", replaceStuckAfterSeconds=0)
    site.up(serving(drawn_to_first(terminationGracePeriodSeconds=1), plugins=[failover]))
    site.patch(POD, NAME, {"metadata": {"annotations": {BEHAVIOUR: "stuck"}}})

    site.delete(POD, NAME)

    assert node_of(site, "llm-0-server-1-0") == SECOND
    assert f"stuck terminating on node {FIRST}; server-1 in group llm-0 stands in" in site.event("Abandoned")["message"]
    site.available()
    site.settled()
    assert site.get(POD, NAME) and site.count("delete", POD) == 0
    stand_in = site.uids()["llm-0-server-1-0"]

    site.delete(POD, NAME, gracePeriodSeconds=0)
    site.condition("Reconciling", False, "Settled")
    assert site.uids() == {"llm-0-server-1-0": stand_in}


def test_a_failure_counts_for_a_time_and_a_stuck_pod_counts_at_once():
    def avoided(*failures):
        made = [NodeFailure(node=node, role="a", reason=why, seconds_ago=age) for node, why, age in failures]
        return NodeFailover().avoid_nodes(made, SimpleNamespace(plugins={}))

    assert avoided(("x", "Evicted", 3599), ("y", "OOMKilled", 9), ("x", "OOMKilled", 0)) == ["x"]
    assert avoided(("x", "Evicted", 3600), ("x", "OOMKilled", 0)) == []
    assert avoided(("x", "StuckTerminating", 3600), ("y", "StuckTerminating", 0)) == ["y"]


@pytest.mark.parametrize("config", [{"avoidAfterFailures": 0}, {"replaceStuckAfterSeconds": -1}, {"avoidSeconds": "1"}])
def test_bad_config_is_named(config):
    with pytest.raises(Rejected, match=next(iter(config))):
        render(serving(plugins=[plugin("node-failover", **config)]))


def test_it_keeps_the_contract():
    check_contract(serving(plugins=[plugin("node-failover")]))
