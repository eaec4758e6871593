"""Writes that the API server refuses or does not answer for, in the simulated cluster."""

import pytest

from kthena import find_condition
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONTROLLER_REVISION, POD
from tests.simulation.cluster import FaultyClient
from tests.simulation.scenarios import images, passes, refuse_creates, running, version
from tests.support.specs import role, serving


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
    async def refuse(*_):
        raise ApiError(403, "denied")

    simulation = running(version("v1"))
    monkeypatch.setattr(FaultyClient, "delete", refuse)

    simulation.server.apply(version("v2"))
    simulation.run()

    assert (simulation.status["availableReplicas"], simulation.status["updatedReplicas"]) == (1, 0)
    assert find_condition({"status": simulation.status}, "Reconciled")["reason"] == "DeleteRefused"
