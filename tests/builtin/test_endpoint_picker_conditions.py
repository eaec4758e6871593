"""What the picker reports, in memory."""

import pytest

from tests.builtin.serving_bench import (
    ALPHA_POOL,
    DEPLOYMENT,
    PICKER,
    POOL,
    SHARED_POOL,
    Bench,
    accepted,
    entry,
    hold,
    message,
    other,
    parent,
    picker,
    route,
    split_roles,
    verdict,
)
from tests.support.specs import role, serving, template

LATE = entry("Progressing", "False", "ProgressDeadlineExceeded")


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ({}, ("False", "Progressing")),
        ({"availableReplicas": 1, "conditions": [entry("Available", "False")]}, ("True", "Ready")),
        ({"availableReplicas": 1, "observedGeneration": 1}, ("True", "Ready")),
        ({"observedGeneration": 1, "conditions": [entry("Available", "False", "TooFew")]}, ("False", "Progressing")),
        ({"conditions": [entry("Available")]}, ("False", "Progressing")),
        ({"availableReplicas": 1, "replicas": 2, "updatedReplicas": 2, "conditions": [LATE]}, ("True", "Ready")),
        (
            {"availableReplicas": 1, "replicas": 2, "updatedReplicas": 1, "conditions": [LATE]},
            ("False", "ProgressDeadlineExceeded"),
        ),
        ({"conditions": [entry("Available", "False", "TooFew")]}, ("False", "TooFew")),
        (
            {"conditions": [entry("Available", "False"), entry("Progressing", "False", "ProgressDeadlineExceeded")]},
            ("False", "ProgressDeadlineExceeded"),
        ),
    ],
)
def test_the_pickers_condition(status, expected):
    bench = Bench().up(serving(plugins=[picker(replicas=2)]))

    bench.patch(DEPLOYMENT, PICKER, metadata={"generation": 2}, status=status)

    assert verdict(bench, "SchedulerWorkloadReady") == verdict(bench, "Ready") == expected


def test_a_picker_with_no_replicas_is_as_it_should_be():
    bench = Bench().up(serving(plugins=[picker(replicas=0)]))

    bench.patch(DEPLOYMENT, PICKER, status={"conditions": [entry("Available")]})

    assert verdict(bench, "SchedulerWorkloadReady") == ("True", "Ready")


def test_a_picker_that_starts_with_its_revision_does_not_make_the_service_unready():
    bench = Bench().up(serving(plugins=[picker(), hold(1)]))
    bench.start_picker(bench.revision)
    bench.unready = {"llm-1-server-0-0"}

    bench.up(serving(role(pod=template("app:v2")), plugins=[picker(), hold(1, 1)]))

    assert (len(bench.names(DEPLOYMENT)), verdict(bench, "RouterReady")) == (2, ("True", "Ready"))


PLACEHOLDER = {"parent": [parent(entry("Accepted", "Unknown", "Pending"), kind="Status", name="default")]}
REFUSED = {"parents": [parent(entry("Accepted")), parent(entry("Accepted", "False", "NotSupported"), name="b")]}


@pytest.mark.parametrize(
    ("v1", "alpha", "routed", "expected"),
    [
        ({}, PLACEHOLDER, True, ("False", "WaitingForGateway")),
        ({}, PLACEHOLDER, False, ("True", "NotRouted")),
        (accepted(), PLACEHOLDER, True, ("True", "Ready")),
        (REFUSED, {"parent": accepted()["parents"]}, True, ("True", "Ready")),
        (REFUSED, PLACEHOLDER, False, ("False", "InferencePoolNotReady")),
        (accepted(observedGeneration=1), PLACEHOLDER, True, ("False", "InferencePoolNotReady")),
    ],
)
def test_the_pools_condition(v1, alpha, routed, expected):
    bench = Bench().up(serving(plugins=[picker(), *[route()] * routed]))

    bench.patch(POOL, SHARED_POOL, metadata={"generation": 2}, status=v1)
    bench.patch(ALPHA_POOL, SHARED_POOL, status=alpha)

    assert verdict(bench, "InferencePoolReady") == expected


def test_a_missing_pool_crd_is_named():
    bench = Bench().up(serving(*split_roles(), plugins=[picker()]), absent=[POOL, ALPHA_POOL])
    assert verdict(bench, "InferencePoolReady") == ("False", "CRDNotFound")
    assert POOL.resource in message(bench, "InferencePoolReady")

    bench.up(serving(*split_roles(), plugins=[picker()]), absent=[POOL])
    assert f"set sidecar.poolGroup to {ALPHA_POOL.group}" in message(bench, "InferencePoolReady")

    bench.up(serving(*split_roles(), plugins=[picker(sidecar={"poolGroup": ALPHA_POOL.group})]), absent=[POOL])
    assert verdict(bench, "InferencePoolReady")[0] == "True"


def test_an_external_pool_replaces_the_picker_and_its_status_decides():
    bench = Bench().up(serving(plugins=[picker(replicas=2)]))
    manifest = serving(plugins=[picker(poolRef={"name": "theirs"})])

    bench.up(manifest)
    assert {kind.kind for kind, _ in bench.created} == {"ConfigMap", "ControllerRevision", "Pod", "PodGroup"}
    assert verdict(bench, "SchedulerWorkloadReady") is None
    assert verdict(bench, "Ready") == ("False", "InferencePoolNotFound")

    assert verdict(bench.up(manifest, [other(POOL, "theirs", status=accepted())]), "Ready") == ("True", "Ready")
