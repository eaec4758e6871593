"""Writes that the API server refuses or does not answer for, in the simulated cluster."""

from itertools import count

import pytest

from kthena import MODEL_SERVING, Label, Plugin, Step, find_condition, hookimpl
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.k8s.objects import merge_patch
from kthena.plugins.registry import Registry
from tests.simulation import cluster
from tests.simulation.cluster import KEY, FaultyClient, Simulation
from tests.simulation.scenarios import condition, images, passes, refuse, refuse_creates, running, uids, version
from tests.support.site import POD_GROUP
from tests.support.specs import plugin, role, serving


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


def limit_revisions(monkeypatch, simulation, most):
    create = FaultyClient.create

    async def guarded(self, kind, *arguments, **options):
        if kind == CONTROLLER_REVISION and len(simulation.server.objects[kind]) >= most:
            raise ApiError(403, "exceeded quota")
        return await create(self, kind, *arguments, **options)

    monkeypatch.setattr(FaultyClient, "create", guarded)


def test_a_lower_history_limit_makes_room_in_a_quota_that_refuses_the_revision(monkeypatch):
    simulation = running(version("v1"))
    simulation.server.apply(version("v2"))
    simulation.settle()
    limit_revisions(monkeypatch, simulation, 2)

    simulation.server.apply(version("v3", revisionHistoryLimit=0))
    simulation.settle()

    assert images(simulation) == {0: "v3"}


def test_a_deleted_revision_that_cannot_be_stored_again_heals_from_the_unedited_spec(monkeypatch):
    simulation = running(version("v1", replicas=2))
    limit_revisions(monkeypatch, simulation, 0)

    simulation.server.remove(CONTROLLER_REVISION, *simulation.server.objects[CONTROLLER_REVISION])
    simulation.server.remove(POD, "llm-0-server-0-0")
    passes(simulation, 5)

    assert images(simulation) == {0: "v1", 1: "v1"} and simulation.status["updatedReplicas"] == 2
    assert find_condition({"status": simulation.status}, "Reconciled")["reason"] == "CreateRefused"


def test_the_status_counts_a_group_whose_deletion_is_refused(monkeypatch):
    async def deny(*_, **__):
        raise ApiError(403, "denied")

    simulation = running(version("v1"))
    monkeypatch.setattr(FaultyClient, "delete", deny)

    simulation.server.apply(version("v2"))
    simulation.run()

    assert (simulation.status["availableReplicas"], simulation.status["updatedReplicas"]) == (1, 0)
    assert find_condition({"status": simulation.status}, "Reconciled")["reason"] == "DeleteRefused"


def remove_name_label(server, kind):
    """From the first object of the kind. To a watch that selects on the label, that is a deletion."""
    found = next(iter(server.objects[kind].values()))
    if Label.NAME in found["metadata"]["labels"]:
        server.put(kind, merge_patch(found, {"metadata": {"labels": {Label.NAME: None}}}))
        last_seen = merge_patch(found, {"metadata": {"resourceVersion": str(server.version)}})
        server.log[kind][-1] = {"type": "DELETED", "object": last_seen}


@pytest.mark.parametrize(("kind", "reason"), [(POD, "RepairRefused"), (CONTROLLER_REVISION, "UpdateRefused")])
def test_a_name_label_that_may_not_be_put_back_is_reported_and_costs_no_pod(monkeypatch, kind, reason):
    simulation = running(serving(role(workers=1)))
    before = uids(simulation)
    refuse(monkeypatch, "patch", kind)
    remove_name_label(simulation.server, kind)

    passes(simulation, 3)
    reconciled = condition(simulation, "Reconciled")
    assert reconciled["reason"] == reason and "a policy denies it" in reconciled["message"]

    monkeypatch.undo()
    simulation.settle()
    assert (condition(simulation, "Ready")["status"], simulation.activity(), uids(simulation)) == ("True", {}, before)


@pytest.mark.parametrize("kind", [POD, CONTROLLER_REVISION, POD_GROUP, CONFIG_MAP], ids=lambda kind: kind.kind)
def test_a_fight_over_the_name_label_is_slowed_down(kind):
    simulation, writes = running(serving(role(workers=1))), []
    before = uids(simulation)

    for _ in range(200):
        remove_name_label(simulation.server, kind)
        writes += passes(simulation, 1)
        simulation.server.now += 0.05

    assert 10 < sum(each.startswith(f"patch {kind.kind} ") for each in writes) < 20 and uids(simulation) == before
    assert "slowed down after 10 repeats" in condition(simulation, "Reconciled")["message"]


def test_a_pod_that_a_quota_refuses_does_not_release_the_records_brake(monkeypatch):
    ticks = count()

    class Ticking(Plugin):
        @hookimpl
        def steer_rollout(self):
            return Step(state={"tick": next(ticks)})

    monkeypatch.setattr(cluster, "REGISTRY", Registry({"ticking": Ticking}))
    refuse_creates(monkeypatch, lambda name, _: name.startswith("llm-1") and ApiError(403, "exceeded quota"))
    simulation = Simulation()
    simulation.server.apply(serving(replicas=2, plugins=[plugin("ticking")]))

    assert passes(simulation, 100).count("update ConfigMap llm-kthena-record") < 20

    simulation.server.remove(POD, "llm-0-server-0-0")
    assert "create Pod llm-0-server-0-0" in passes(simulation, 3)


def test_a_rebuild_is_counted_once_however_often_its_deletion_is_refused(monkeypatch):
    simulation = running(serving())
    refuse(monkeypatch, "delete", POD)
    simulation.server.report("llm-0-server-0-0", "evicted")
    passes(simulation, 5)

    monkeypatch.undo()
    simulation.settle()

    assert simulation.reconciler.tracked[KEY].rebuilds == {"Evicted": 1}


def test_so_is_each_of_two_when_only_one_deletion_is_refused(monkeypatch):
    simulation, delete = running(serving(replicas=2)), cluster.FaultyClient.delete

    async def refusing(self, kind, namespace, name, *more, **options):
        if (kind, name) == (POD, "llm-0-server-0-0"):
            raise ApiError(403, "denied")
        return await delete(self, kind, namespace, name, *more, **options)

    monkeypatch.setattr(cluster.FaultyClient, "delete", refusing)
    for group in (0, 1):
        simulation.server.report(f"llm-{group}-server-0-0", "evicted")
    passes(simulation, 5)

    monkeypatch.undo()
    simulation.settle()

    assert simulation.reconciler.tracked[KEY].rebuilds == {"Evicted": 2}


def test_orphans_are_not_given_to_an_owner_that_only_the_cache_still_has():
    simulation = running(serving())
    pod = simulation.server.pods["llm-0-server-0-0"]
    simulation.server.put(POD, merge_patch(pod, {"metadata": {"ownerReferences": None}}))
    simulation.caches.deliver()
    simulation.server.remove(MODEL_SERVING, "llm")

    result = cluster.LOOP.run_until_complete(simulation.reconciler.reconcile(KEY))

    assert result.again_in and "ownerReferences" not in simulation.server.pods["llm-0-server-0-0"]["metadata"]
