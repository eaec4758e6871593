"""Pods that the API server refuses or does not answer for, in the simulated cluster."""

import pytest

from kthena import find_condition
from kthena.client.client import ApiError
from kthena.k8s.kinds import POD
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
