"""Requests keep flowing while the picker's pools, ports and sidecars change, in memory."""

import pytest

from kthena import SERVICE
from kthena.testing import render
from plugins_builtin.endpoint_picker.deployments import POD_DIGEST
from plugins_builtin.endpoint_picker.istio import DESTINATION_RULE
from plugins_builtin.endpoint_picker.sidecar import SIDECAR
from tests.builtin.serving_bench import (
    DEPLOYMENT,
    HTTP_ROUTE,
    PICKER,
    POOL,
    ROUTE,
    SHARED_POOL,
    SHARED_SERVICE,
    Bench,
    accepted,
    entry,
    hold,
    message,
    picker,
    route,
    split_roles,
    verdict,
)
from tests.support.specs import BY_ROLE, plugin, role, serving, template

OLD_SIDECAR = "ghcr.io/llm-d/llm-d-routing-sidecar:v0.7.1"


def plain(*plugins, image="app:v1", replicas=2):
    return serving(role(pod=template(image)), replicas=replicas, plugins=list(plugins))


def split(*plugins):
    return serving(*split_roles(), replicas=2, plugins=list(plugins))


def pool_port(bench):
    return bench.get(POOL, SHARED_POOL)["spec"]["targetPorts"][0]["number"]


def service_port(bench):
    return bench.get(SERVICE, SHARED_SERVICE)["spec"]["ports"][0]["targetPort"]


def istio_answers(bench):
    (answer,) = accepted()["parents"]
    bench.report(HTTP_ROUTE, ROUTE, {"parents": [answer | {"controllerName": "istio.io/gateway-controller"}]})


def on_its_own_pool(**config):
    bench = Bench().up(plain(route(**config), picker(), hold(2)))
    bench.start_picker(bench.revision)
    return bench


@pytest.mark.parametrize("pools", ["shared", "weighted"])
def test_the_port_follows_the_revision_with_the_most_serving_groups(pools):
    bench = Bench().up(split(route(pools=pools), picker(), hold(2)))

    for counts, port, differ in [
        ((0, 2), 8000, False),
        ((1, 2), 8000, True),
        ((2, 1), 9000, True),
        ((2, 0), 9000, False),
    ]:
        bench.up(split(route(pools=pools), picker(sidecar={"port": 9000}), hold(*counts)))

        assert service_port(bench) == port and (pools == "weighted" or pool_port(bench) == port)
        assert (verdict(bench, "InferencePoolReady") == ("False", "PortsDiffer")) == differ


def test_unsplit_pods_keep_their_port_and_the_pickers_config_while_they_serve():
    bench = Bench().up(plain(route(pools="shared"), picker(port=8080), hold(2)))
    before = bench.get(DEPLOYMENT, PICKER)["spec"]

    for counts, port in [((0, 2), 8080), ((2, 1), 8000)]:
        bench.up(split(route(pools="shared"), picker(), hold(*counts)))

        assert (pool_port(bench), bench.get(DEPLOYMENT, PICKER)["spec"] == before) == (port, port == 8080)
    assert "on 8080" in message(bench, "InferencePoolReady")


def test_a_picker_that_is_added_gets_requests_only_once_it_is_available():
    bench = Bench().up(plain(route())).up(plain(route(), picker()))
    assert bench.weights() == {SHARED_SERVICE: 100}

    bench.start_picker()
    assert bench.weights() == {SHARED_POOL: 100}
    bench.start_picker(replicas=0)
    assert bench.weights() == {SHARED_POOL: 100}


def test_without_steering_the_old_pool_serves_until_the_shared_picker_is_available():
    bench = on_its_own_pool()
    before = bench.weights()

    bench.up(plain(route(), picker()))
    assert (bench.weights(), verdict(bench, "SchedulerWorkloadReady")) == (before, ("True", "Ready"))

    bench.start_picker()
    assert bench.weights() == {SHARED_POOL: 100}


def test_a_picker_that_is_not_routed_yet_is_judged_only_when_it_is_stuck():
    bench = Bench().up(plain(route(pools="shared"), picker(), hold(2)))
    bench.start_picker()

    bench.up(plain(route(pools="weighted"), picker(), hold(2)))
    assert verdict(bench, "SchedulerWorkloadReady") == ("True", "Ready")

    late = entry("Progressing", "False", "ProgressDeadlineExceeded")
    bench.patch(DEPLOYMENT, f"llm-{bench.revision}-kthena-router-scheduler", status={"conditions": [late]})
    assert verdict(bench, "SchedulerWorkloadReady") == ("False", "ProgressDeadlineExceeded")


def test_a_routed_pool_stays_until_the_next_rollout_and_the_choice_outlasts_a_change_of_parents():
    bench = on_its_own_pool()
    before = bench.names(DEPLOYMENT)

    istio_answers(bench)
    assert bench.names(DEPLOYMENT) == before

    bench.up(plain(route(), picker(), hold(1, 1), image="app:v2"))
    bench.start_picker()
    assert bench.weights() == {SHARED_POOL: 100}

    bench.up(plain(route(), picker(), hold(2, 0), image="app:v2"))
    bench.up(plain(route(gateways=[{"name": "gw", "sectionName": "https"}]), picker(), hold(2), image="app:v2"))
    assert bench.names(DEPLOYMENT) == [PICKER]


@pytest.mark.parametrize(
    ("plugins", "counts"),
    [
        ([route(drainSeconds=1), picker(replicas=0)], True),
        ([plugin("model-route", drainSeconds=1), picker()], False),
    ],
)
def test_a_drain_takes_only_the_routes_time(plugins, counts):
    bench = Bench().up(plain(*plugins, *[hold(2)] * counts))
    if ROUTE in bench.names(HTTP_ROUTE):
        bench.accept_route()
    start = bench.now

    bench.up(plain(*plugins, *[hold(1)] * counts, replicas=1))

    assert len(bench.uids()) == 1 and bench.now - start < 10


def test_a_new_revision_joins_routed_pools_whose_pickers_are_scaled_to_zero():
    bench = on_its_own_pool()

    bench.up(plain(route(), picker(replicas=0), hold(1, 1), image="app:v2"))

    assert list(bench.weights().values()) == [50, 50]


def with_sidecar(image, *args):
    return {"pod": {"initContainers": [{"name": SIDECAR, "image": image, "args": list(args)}]}}


def upgraded(manifest):
    bench = Bench().up(manifest)
    bench.patch(DEPLOYMENT, PICKER, metadata={"annotations": None})
    assert POD_DIGEST in bench.get(DEPLOYMENT, PICKER)["metadata"]["annotations"]
    return bench


@pytest.mark.parametrize(
    ("sidecar", "decode", "suspected"),
    [
        ({"image": "example.com/proxy:v1"}, {}, True),
        ({}, with_sidecar("example.com/proxy:v1"), True),
        ({"image": "example.com/sidecar:v0.10.0"}, {}, False),
        ({}, with_sidecar("example.com/sidecar:v0.10.0"), False),
    ],
)
def test_an_inherited_sidecar_is_suspected_unless_its_tag_clears_it(sidecar, decode, suspected):
    bench = upgraded(serving(*split_roles(**decode), plugins=[picker(sidecar=sidecar)]))

    assert verdict(bench, "SidecarCanSplit") == (("Unknown", "OldSidecar") if suspected else None)
    assert bool(bench.names(DESTINATION_RULE)) != suspected


@pytest.mark.parametrize(("args", "expected"), [(["--enable-ssrf-protection"], ("False", "OldSidecar")), ([], None)])
def test_an_old_sidecar_in_the_template_shows_if_it_refuses_split_requests(args, expected):
    made = render(serving(*split_roles(**with_sidecar(OLD_SIDECAR, *args)), plugins=[picker()]))

    assert verdict(made, "SidecarCanSplit") == expected


@pytest.mark.parametrize(("strategy", "replaced"), [({}, True), ({"rolloutStrategy": BY_ROLE}, False)])
def test_an_edit_of_prefill_clears_the_old_sidecars_if_it_replaces_them(strategy, replaced):
    bench = upgraded(serving(*split_roles(), plugins=[picker()], **strategy))

    bench.up(serving(role("prefill", pod=template("app:v2")), split_roles()[1], plugins=[picker()], **strategy))

    assert bool(bench.names(DESTINATION_RULE)) == replaced
