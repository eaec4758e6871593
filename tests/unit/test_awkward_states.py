"""States that the real reconciler once got wrong, in the simulated cluster."""

import pytest

from kthena import MODEL_SERVING, Plugin, find_condition, hookimpl
from kthena.api import names
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.plugins.registry import Registry
from tests.simulation import cluster
from tests.simulation.cluster import FaultyClient, Simulation
from tests.support.plugins import CLASSES, SECRET
from tests.support.site import SERVICE, image
from tests.support.specs import plugin, role, rolling, serving, template


def running(manifest):
    simulation = Simulation()
    simulation.server.apply(manifest)
    simulation.settle()
    return simulation


def version(name, **spec):
    return serving(role(pod=template(name)), **spec)


def images(simulation):
    return {int(name.split("-")[1]): image(pod) for name, pod in simulation.server.pods.items()}


def passes(simulation, count):
    writes = []
    for _ in range(count):
        simulation.caches.deliver()
        writes += simulation.reconcile()
        simulation.run_nodes()
    return writes


def refuse_creates(monkeypatch, refusal):
    create = FaultyClient.create

    async def guarded(self, kind, namespace, body, *, dry_run=False):
        if kind == POD and (error := refusal(body["metadata"]["name"], dry_run)):
            raise error
        return await create(self, kind, namespace, body, dry_run=dry_run)

    monkeypatch.setattr(FaultyClient, "create", guarded)


def test_a_scale_up_into_a_gap_pushes_no_group_out_of_the_partition():
    simulation = running(version("v1", replicas=5))
    for group in (0, 1):
        simulation.server.report(f"llm-{group}-server-0-0", "unready")
    for replicas, name in ((3, "v1"), (3, "v2"), (4, "v2")):
        simulation.server.apply(version(name, replicas=replicas, rolloutStrategy=rolling(partition=2 * (name == "v2"))))
        simulation.settle()

    assert images(simulation) == {2: "v1", 3: "v1", 4: "v2", 5: "v2"}


def test_surge_groups_go_with_a_scale_to_zero_while_paused():
    simulation, surging = running(version("v1", replicas=4)), rolling(maxUnavailable=0, maxSurge=2)
    simulation.server.apply(version("bad", replicas=4, rolloutStrategy=surging))
    simulation.settle()
    assert len(images(simulation)) == 6

    simulation.server.apply(version("bad", replicas=0, rolloutStrategy=surging, annotations={names.PAUSE: "true"}))
    simulation.settle()

    assert images(simulation) == {}


def test_a_role_that_a_quota_refuses_keeps_no_other_from_healing(monkeypatch):
    simulation = running(serving(role("cpu"), role("gpu", 0, workers=4), replicas=110))
    refuse_creates(monkeypatch, lambda name, _: "gpu" in name and ApiError(403, "exceeded quota"))
    simulation.server.apply(serving(role("cpu"), role("gpu", 1, workers=4), replicas=110))

    simulation.server.remove(POD, "llm-105-cpu-0-0")

    assert "create Pod llm-105-cpu-0-0" in passes(simulation, 4)


@pytest.mark.parametrize(("hiccups", "reason"), [(2, "Valid"), (99, "PodRefused")])
def test_a_dry_run_with_no_answer_is_a_refusal_only_if_it_lasts(monkeypatch, hiccups, reason):
    simulation, errors = running(version("v1")), [ApiError(503, "busy")] * hiccups
    refuse_creates(monkeypatch, lambda _, dry_run: dry_run and errors and errors.pop())
    simulation.server.apply(version("v2"))

    reasons = set()
    for _ in range(8):
        passes(simulation, 1)
        reasons.add(find_condition({"status": simulation.status}, "SpecValid")["reason"])

    assert reasons == {"Valid", reason} and images(simulation) == {0: "v2" if reason == "Valid" else "v1"}


def test_a_take_over_waits_for_a_plugin_that_is_missing_at_first(monkeypatch):
    simulation = running(serving(plugins=[plugin("stamp")]))
    server, (label,) = simulation.server, simulation.server.objects[CONTROLLER_REVISION]
    server.remove(CONTROLLER_REVISION, label)
    server.remove(CONFIG_MAP, names.record_name("llm"))

    writes = []
    for registry in (Registry(), cluster.REGISTRY):
        monkeypatch.setattr(cluster, "REGISTRY", registry)
        simulation.restart()
        writes += simulation.quiesce()

    assert list(server.objects[CONTROLLER_REVISION]) == [label] and not [each for each in writes if " Pod " in each]
    assert find_condition(server.objects[MODEL_SERVING]["llm"], "Reconciled")["status"] == "True"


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


def test_the_record_stays_small_when_every_pod_fails():
    simulation = running(serving(role(workers=4), replicas=100, group={"restartGracePeriodSeconds": 600}))

    for name in list(simulation.server.pods):
        simulation.server.report(name, "crashed")
    simulation.quiesce()

    record = simulation.server.objects[CONFIG_MAP][names.record_name("llm")]["data"]["record"]
    assert '"failing"' in record and len(record) < 1000
