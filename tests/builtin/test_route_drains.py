"""What the route plugins have a planned stop wait for, in memory."""

import pytest

from kthena import SERVICE, Label
from kthena.plugins.cluster import StaticSource
from kthena.testing import Rejected, render
from plugins_builtin.routing.kinds import ENDPOINT_SLICE
from tests.builtin.serving_bench import (
    DEPLOYMENT,
    HTTP_ROUTE,
    MODEL_ROUTE,
    POOL,
    ROUTE,
    SHARED_SERVICE,
    Bench,
    entry,
    hold,
    other,
    parent,
    picker,
    route,
    verdict,
)
from tests.support.specs import plugin, role, serving, template


def model_route(**config):
    return plugin("model-route", **config)


def version(image, *plugins, replicas=2):
    return serving(role(pod=template(image)), replicas=replicas, plugins=list(plugins))


def in_traffic(bench):
    return len(bench.selected({Label.SERVING: "true"}))


def two_revisions(router):
    return Bench().up(version("app:v1", router, hold(2))).up(version("app:v2", router, hold(1, 1)))


@pytest.mark.parametrize("router", [route, model_route])
@pytest.mark.parametrize(("config", "seconds"), [({}, 10), ({"drainSeconds": 2.5}, 2.5), ({"drainSeconds": 0}, 0)])
def test_a_pod_runs_on_for_the_live_drain_seconds(router, config, seconds):
    bench = Bench().up(version("app:v1", router()))
    uids, start = bench.uids(), bench.now

    bench.up(version("app:v1", router(**config), replicas=1))

    assert bench.now - start == seconds
    assert bench.uids().items() < uids.items()


@pytest.mark.parametrize(("chain", "seconds"), [([picker(), route(drainSeconds=2)], 2), ([picker()], 10)])
def test_a_picker_leaves_the_drain_time_to_the_route_if_there_is_one(chain, seconds):
    bench = Bench().up(version("app:v1", *chain))
    start = bench.now

    bench.apply(version("app:v1", *chain, replicas=1))

    assert next(bench.now for _ in bench.plans() if len(bench.uids()) == 1) == start + seconds


def test_the_pool_condition_stays_true_while_the_gateway_takes_up_a_new_pool():
    def manifest(image, *counts):
        return version(image, picker(), route(), hold(*counts))

    bench = Bench().up(manifest("app:v1", 2))
    bench.start_picker(bench.revision)
    bench.report(POOL, f"llm-{bench.revision}-inference-pool", {"parents": [parent(entry("Accepted"))]})
    bench.up(manifest("app:v2", 1, 2))
    assert verdict(bench, "InferencePoolReady")[0] == "True"

    bench.report(DEPLOYMENT, f"llm-{bench.revision}-kthena-router-scheduler", {"availableReplicas": 1})

    assert verdict(bench, "InferencePoolReady") == ("True", "WaitingForGateway")
    bench.settle()
    assert verdict(bench, "InferencePoolReady") == ("False", "WaitingForGateway")


@pytest.mark.parametrize("router", [route, model_route])
@pytest.mark.parametrize("seconds", [-1, "10", True, 1e9])
def test_a_bad_drain_time_is_refused(router, seconds):
    with pytest.raises(Rejected, match=r"config\.drainSeconds"):
        render(serving(plugins=[router(drainSeconds=seconds)]))


def test_a_pod_keeps_its_label_until_the_gateway_has_accepted_the_weights_without_it():
    bench = two_revisions(route())
    bench.accept_route()

    bench.apply(version("app:v2", route(), hold(1, 0)))
    bench.rest()
    assert (len(bench.weights()), in_traffic(bench)) == (1, 2)

    bench.accept_route()
    assert (in_traffic(bench), len(bench.uids())) == (1, 2)


@pytest.mark.parametrize(
    "parents",
    [
        [],
        [parent(entry("Accepted", "False", observedGeneration=1))],
        [parent(entry("Accepted", observedGeneration=1), name="former")],
    ],
)
def test_a_gateway_that_does_not_use_the_route_is_not_waited_for(parents):
    bench = two_revisions(route())
    bench.report(HTTP_ROUTE, ROUTE, {"parents": parents})

    bench.apply(version("app:v2", route(), hold(1, 0)))
    bench.rest()

    assert in_traffic(bench) == 1


def test_a_route_that_does_not_change_is_not_waited_for():
    bench = Bench().up(version("app:v1", route()))
    bench.accept_route()

    bench.apply(version("app:v1", route(), replicas=1))
    bench.rest()

    assert in_traffic(bench) == 1


def test_a_pod_keeps_its_label_until_the_model_route_without_it_is_in_the_cluster():
    bench = two_revisions(model_route())
    (name,) = bench.names(MODEL_ROUTE)

    bench.apply(version("app:v2", model_route(), hold(1, 0)))
    seen = [
        (len(bench.get(MODEL_ROUTE, name)["spec"]["rules"][0]["targetModels"]), in_traffic(bench))
        for _ in bench.plans()
    ]

    assert seen[:2] == [(1, 2), (1, 1)]


def service(revision):
    return f"llm-{revision}-kthena-workload-svc"


def endpoint_slice(name, *ready):
    endpoints = [{"conditions": {"ready": each}} for each in ready] or None
    return other(ENDPOINT_SLICE, name, metadata={"labels": {"kubernetes.io/service-name": name}}, endpoints=endpoints)


@pytest.mark.parametrize("lagging", [None, [], [False]], ids=["no slice", "empty", "not ready"])
@pytest.mark.parametrize("old_groups", [1, 0])
def test_a_revision_joins_once_its_service_has_an_endpoint_and_drains_wait_for_that(lagging, old_groups):
    bench = Bench().up(version("app:v1", route(), hold(2)))
    old, new = bench.revision, Bench().up(version("app:v2", route(), hold(1, 2))).revision
    slices = [
        endpoint_slice(service(old), True),
        *([] if lagging is None else [endpoint_slice(service(new), *lagging)]),
    ]
    bench.up(version("app:v2", route(), hold(1, 2)), slices)
    bench.accept_route()
    assert (bench.revision, bench.weights()) == (new, {service(old): 100})

    shrunk = version("app:v2", route(), hold(1, old_groups))
    bench.apply(shrunk, StaticSource(slices))
    bench.rest()
    bench.accept_route()
    assert (bench.weights(), in_traffic(bench)) == ({service(old) if old_groups else SHARED_SERVICE: 100}, 3)

    bench.apply(shrunk, StaticSource([slices[0], endpoint_slice(service(new), True)]))
    bench.rest()
    bench.accept_route()
    assert (service(new) in bench.weights(), in_traffic(bench)) == (True, 1 + old_groups)


def test_drains_wait_for_the_picker_of_a_revision_that_serves():
    bench = Bench().up(version("app:v1", route(), picker(), hold(2)))
    bench.start_picker(bench.revision)
    bench.up(version("app:v2", route(), picker(), hold(1, 2)))
    bench.accept_route()

    bench.apply(version("app:v2", route(), picker(), hold(1, 1)))
    bench.rest()

    assert in_traffic(bench) == 3


def test_a_service_that_has_left_the_route_stays_until_the_gateway_knows():
    bench = Bench().up(version("app:v1", route(), hold(2)))
    bench.accept_route()

    bench.up(version("app:v1", route()))
    assert bench.weights() == {SHARED_SERVICE: 100}
    assert service(bench.revision) in bench.names(SERVICE)

    bench.accept_route()
    assert bench.names(SERVICE) == [SHARED_SERVICE]


@pytest.mark.parametrize(("lag", "total"), [(12, 22), (None, 40)])
def test_the_clock_starts_when_the_slices_have_dropped_the_pod_or_after_a_bound(lag, total):
    stale = endpoint_slice(SHARED_SERVICE) | {"endpoints": [{"targetRef": {"name": "llm-1-server-0-0"}}]}
    bench = Bench().up(version("app:v1", route()))
    bench.accept_route()
    start, shrunk = bench.now, version("app:v1", route(), replicas=1)

    bench.apply(shrunk, StaticSource([stale]))
    bench.rest()
    assert in_traffic(bench) == 1
    if lag:
        bench.now += lag
        bench.apply(shrunk, StaticSource([endpoint_slice(SHARED_SERVICE)]))
    bench.settle()

    assert (bench.now - start, len(bench.uids())) == (total, 1)
