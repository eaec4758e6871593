"""Plugins that read other people's objects, in the simulated cluster."""

import pytest

from kthena import Plugin, hookimpl
from kthena.controller.caches import NotSynced
from kthena.plan.planner import plan
from kthena.plugins.registry import Registry
from kthena.state.snapshot import Snapshot
from tests.simulation import cluster
from tests.simulation.cluster import KEY
from tests.simulation.scenarios import passes, running
from tests.support.plugins import CLASSES, SECRET
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving, template


class Restless(Plugin):
    """Reads a kind that keeps changing, and fails once a Secret named `fail` is there."""

    reads = (SECRET,)

    @hookimpl
    def validate_spec(self, ctx):
        if "fail" in [each["metadata"]["name"] for each in ctx.cluster.list(SECRET)]:
            raise RuntimeError

    @hookimpl
    def group_companions(self, ctx):
        ctx.cluster.list(SECRET)


def test_a_read_that_keeps_changing_holds_up_no_rollout_and_no_group_and_a_failure_backs_off(monkeypatch):
    monkeypatch.setattr(cluster, "REGISTRY", Registry(CLASSES | {"restless": Restless}))

    def manifest(name):
        return serving(role(workers=4, pod=template(name)), replicas=110, plugins=[plugin("restless")])

    simulation = running(manifest("v1"))
    simulation.server.remove(SERVICE, "llm-105-server-0-0")
    simulation.server.apply(manifest("v2"))
    writes = []
    for _ in range(4):
        simulation.server.put(SECRET, {"metadata": {"name": "busy"}})
        writes += passes(simulation, 1)
    assert {"create Service llm-105-server-0-0", "delete Pod llm-109-server-0-0"} < set(writes)

    simulation.server.put(SECRET, {"metadata": {"name": "fail"}})
    passes(simulation, 8)
    assert simulation.result.failed and simulation.result.again_in != 0


def test_planning_starts_no_watch_and_the_reconciler_starts_those_that_it_needs(monkeypatch):
    monkeypatch.setattr(cluster, "REGISTRY", Registry(CLASSES | {"restless": Restless}))
    simulation = running(serving())
    simulation.server.apply(serving(plugins=[plugin("restless")]))
    simulation.caches.deliver()
    tracked, watches = simulation.reconciler.tracked[KEY], set(simulation.caches.stores)
    snapshot = Snapshot(simulation.reconciler.serving(KEY), tracked.world, tracked.outcomes, simulation.server.now)

    with pytest.raises(NotSynced):
        plan(snapshot, tracked.cache)
    assert set(simulation.caches.stores) == watches

    simulation.reconcile()
    assert {watch.kind for watch in simulation.caches.stores.keys() - watches} == {SECRET}
