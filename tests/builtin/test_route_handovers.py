"""Edits that move requests to other backends while the pods run on, in memory."""

import pytest

from kthena import SERVICE, Label
from kthena.api.names import STOP
from kthena.testing import render
from tests.builtin.serving_bench import (
    DEPLOYMENT,
    HTTP_ROUTE,
    MODEL_ROUTE,
    MODEL_SERVER,
    POOL,
    SHARED_POOL,
    SHARED_SERVICE,
    Bench,
    accepted,
    hold,
    message,
    picker,
    route,
    verdict,
    weights,
)
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template
from tests.unit.command_line import diff

STAGED = plugin("progressive-rollout")
MODEL = plugin("model-route")
PODS = ["llm-0-server-0-0", "llm-1-server-0-0"]


def found_by(bench, name):
    """The pods behind a backend. None if it is gone."""
    for kind, path in ((SERVICE, "selector"), (POOL, "selector"), (MODEL_SERVER, "workloadSelector")):
        if name in bench.names(kind):
            selector = bench.get(kind, name)["spec"][path]
            return bench.selected(selector.get("matchLabels", selector))
    return []


def routed(bench):
    for name in bench.names(MODEL_ROUTE):
        targets = bench.get(MODEL_ROUTE, name)["spec"]["rules"][0]["targetModels"]
        return {each["modelServerName"]: each["weight"] for each in targets}
    return bench.weights()


def reached(bench):
    return sorted(pod for name in routed(bench) for pod in found_by(bench, name))


def start_pickers(bench):
    for name in bench.names(DEPLOYMENT):
        bench.report(DEPLOYMENT, name, {"availableReplicas": 1})


class PickersStart(Bench):
    def _start_pods(self):
        return super()._start_pods() or self._start_companions()


def running(manifest, bench_class=Bench):
    bench = bench_class().up(manifest)
    start_pickers(bench)
    if bench.names(HTTP_ROUTE):
        bench.accept_route()
    return bench


def with_spare(grace, *chain, image="app:v1"):
    """Each `grace` is another revision with the same pods. A picker's own pod depends on it."""
    spare = template()
    spare["spec"]["terminationGracePeriodSeconds"] = grace
    return serving(role(pod=template(image)), role("spare", 0, pod=spare), replicas=2, plugins=list(chain))


def pool(revision):
    return f"llm-{revision}-inference-pool"


def test_a_promoted_revisions_service_finds_the_pods_until_the_gateway_has_left_it():
    bench = running(with_spare(400, route(), STAGED))
    (old,) = routed(bench)

    bench.apply(with_spare(500, route(), STAGED))
    for _ in bench.plans():
        assert found_by(bench, old) == reached(bench) == PODS

    bench.accept_route()
    assert bench.names(SERVICE) == [*routed(bench), SHARED_SERVICE] and old not in routed(bench)


def test_a_promoted_revisions_model_server_outlasts_the_route_to_it():
    bench = running(with_spare(400, MODEL))
    before = (old,) = routed(bench)

    bench.apply(with_spare(500, MODEL))
    for _ in bench.plans():
        assert all(found_by(bench, name) == PODS for name in (*before, *routed(bench)))
        before = routed(bench)

    assert old not in bench.names(MODEL_SERVER)


@pytest.mark.parametrize("pools", ["weighted", "shared"])
@pytest.mark.parametrize("name", ["llm", "l" * 40], ids=["short", "hashed"])
def test_a_promoted_revisions_picker_runs_on_untouched_until_the_gateway_has_moved_to_the_next(pools, name):
    def manifest(grace, **config):
        made = with_spare(grace, route(**config), picker(), STAGED)
        return made | {"metadata": made["metadata"] | {"name": name}}

    def accept():
        generation = bench.get(HTTP_ROUTE, http_route)["metadata"]["generation"]
        bench.report(HTTP_ROUTE, http_route, accepted(observedGeneration=generation))

    bench = Bench().up(manifest(400))
    (http_route,), (old_pool,), (old_picker,) = map(bench.names, (HTTP_ROUTE, POOL, DEPLOYMENT))
    start_pickers(bench)
    accept()
    spec = bench.get(DEPLOYMENT, old_picker)["spec"]

    bench.apply(manifest(500, pools=pools))
    for _ in bench.plans():
        assert weights(bench.get(HTTP_ROUTE, http_route)) == {old_pool: 100}
        assert found_by(bench, old_pool) == sorted(bench.uids())
    start_pickers(bench)
    assert old_pool not in weights(bench.get(HTTP_ROUTE, http_route))
    assert (bench.get(DEPLOYMENT, old_picker)["spec"], found_by(bench, old_pool)) == (spec, sorted(bench.uids()))

    accept()
    assert bench.names(POOL) == [*weights(bench.get(HTTP_ROUTE, http_route))]
    assert len(bench.names(DEPLOYMENT)) == 1


def test_promotions_in_a_row_stay_on_the_routed_pool_and_an_undo_leaves_only_the_first():
    chain = route(), picker(), STAGED
    bench = running(with_spare(400, *chain))
    first = bench.revision
    start_pickers(bench.up(with_spare(500, *chain)))
    second = bench.revision

    bench.up(with_spare(600, *chain))
    assert routed(bench) == {pool(second): 100}

    bench.up(with_spare(400, *chain)).accept_route()
    assert bench.names(POOL) == [*routed(bench)] == [pool(first)]
    assert bench.get(POOL, pool(first))["spec"]["selector"]["matchLabels"][Label.SERVING_REVISION] == first


def test_a_promoted_canary_keeps_its_share():
    chain = route(), picker(), plugin("progressive-rollout", stepPercent=50, pauseSeconds=600)
    bench = running(with_spare(400, *chain))
    bench.apply(with_spare(400, *chain, image="app:v2"))
    for _ in range(4):
        bench.rest()
        start_pickers(bench)
        bench.accept_route()
        bench.now += 11
    before = routed(bench)

    bench.apply(with_spare(500, *chain, image="app:v2"))
    next(bench.plans())

    assert routed(bench) == before and len(before) == 2


@pytest.mark.parametrize("pickers", [[], [picker()]], ids=["service", "pool"])
def test_a_silent_gateway_keeps_no_backend_of_replaced_pods(pickers):
    bench = running(with_spare(400, route(), *pickers, hold(2)))
    old = bench.revision

    start_pickers(bench.up(with_spare(400, route(), *pickers, hold(2, 2), image="app:v2")))
    bench.up(with_spare(400, route(), *pickers, hold(2, 0), image="app:v2"))

    assert not [name for kind in (SERVICE, POOL, DEPLOYMENT) for name in bench.names(kind) if old in name]


def fronted(front, routers, *more, **spec):
    scoped = [each | {"scope": {"roles": [front]}} for each in routers] if front else routers
    roles = [role(front)] if front else []
    return serving(*roles, role("engine"), replicas=3, plugins=[*scoped, *more], **spec)


def fronts(bench, *roles):
    return sorted(pod for each in roles for pod in bench.selected({Label.SERVING: "true", Label.ROLE: each}))


@pytest.mark.parametrize("old", ["router", None], ids=["renamed", "added"])
@pytest.mark.parametrize(
    ("routers", "more"),
    [([route()], []), ([route()], [STAGED]), ([MODEL], []), ([route(), picker()], [STAGED]), ([route(), picker()], [])],
    ids=["service", "staged", "model-route", "pools", "shared pool"],
)
def test_no_routed_backend_is_empty_while_the_routed_role_is_replaced(old, routers, more):
    bench = running(fronted(old, routers, *more), PickersStart)

    bench.apply(fronted("front", routers, *more))
    for _ in bench.plans():
        assert all(found_by(bench, name) for name in routed(bench))

    assert reached(bench) == fronts(bench, "front") and len(reached(bench)) == 3
    if MODEL not in routers:
        bench.accept_route()
    fresh = running(fronted("front", routers, *more))
    assert all(bench.names(kind) == fresh.names(kind) for kind in (SERVICE, POOL, MODEL_SERVER))


@pytest.mark.parametrize("router", [route(), MODEL], ids=["gateway-route", "model-route"])
@pytest.mark.parametrize("stops", [[], ["true", "false"]], ids=["running", "stopped-and-started"])
def test_each_revision_gets_requests_at_its_own_role_while_a_rename_is_held(router, stops):
    bench = running(fronted("router", [router]))

    for stop in ("false", *stops):
        bench.up(fronted("front", [router], rolloutStrategy=rolling(partition=1), annotations={STOP: stop}))

    assert reached(bench) == fronts(bench, "router", "front") and len(reached(bench)) == 3
    if router is MODEL:
        assert set(reached(bench)) <= set(found_by(bench, "llm-model-server-entries"))


def routed_at(front, roles, *routers, image=None, **spec):
    """`router` and `front` have the same image, so one is the other renamed."""
    made = (role(each, pod=template(image or ("front" if each == "router" else each))) for each in roles)
    scope = {"scope": {"roles": [front]}} if front else {}
    return serving(*made, replicas=3, plugins=[each | scope for each in routers], **spec)


@pytest.mark.parametrize("router", [route(), MODEL], ids=["gateway-route", "model-route"])
@pytest.mark.parametrize("roles", [["front", "engine"], ["front", "cache", "engine"]], ids=["swapped", "added"])
@pytest.mark.parametrize("stops", [["false", "true", "false"], ["true", "false"]], ids=["edited-first", "at-once"])
@pytest.mark.parametrize("image", [None, "vllm"], ids=["own-images", "one-image"])
def test_after_a_stop_held_groups_get_requests_at_the_role_that_was_routed(router, roles, stops, image):
    bench, held = running(routed_at("engine", ["cache", "engine"], router, image=image)), rolling(partition=2)

    for stop in stops:
        bench.up(routed_at("front", roles, router, image=image, rolloutStrategy=held, annotations={STOP: stop}))

    assert reached(bench) == ["llm-0-engine-0-0", "llm-1-engine-0-0", "llm-2-front-0-0"]


@pytest.mark.parametrize("router", [route(), MODEL], ids=["gateway-route", "model-route"])
@pytest.mark.parametrize(
    ("first", "new"),
    [("no router", "front"), ("no router", "gate"), (None, "front"), ("engine", "front")],
    ids=["router-added", "router-added-new-image", "scope-added", "scope-moved"],
)
def test_a_rename_outlasts_a_stop_though_the_revision_was_made_with_another_scope(router, first, new):
    bench = running(routed_at(first, ["router", "engine"], *([] if first == "no router" else [router])))
    bench.up(routed_at("router", ["router", "engine"], router))

    for stop in ("false", "true", "false"):
        bench.up(
            routed_at(new, [new, "engine"], router, rolloutStrategy=rolling(partition=2), annotations={STOP: stop})
        )

    assert reached(bench) == ["llm-0-router-0-0", "llm-1-router-0-0", f"llm-2-{new}-0-0"]


@pytest.mark.parametrize("routers", [[route(), picker()], [MODEL]], ids=["picker", "model-route"])
@pytest.mark.parametrize(
    ("old", "new"),
    [("router", ["front", "engine"]), ("engine", ["front", "router", "engine"])],
    ids=["renamed", "added"],
)
def test_a_routing_plugin_that_comes_with_a_new_routed_role_has_no_empty_backend(routers, old, new):
    bench = running(routed_at(old, ["router", "engine"], route()), PickersStart)

    bench.apply(routed_at("front", new, *routers))
    for _ in bench.plans():
        assert all(found_by(bench, name) for name in routed(bench))

    assert reached(bench) == fronts(bench, "front") and len(reached(bench)) == 3


@pytest.mark.parametrize("router", [route(), MODEL], ids=["gateway-route", "model-route"])
def test_groups_with_one_role_get_requests_when_a_route_comes_with_a_role_in_front(router):
    bench = running(routed_at(None, ["engine"]))

    bench.up(routed_at("front", ["front", "engine"], router, rolloutStrategy=rolling(partition=2)))

    assert reached(bench) == ["llm-0-engine-0-0", "llm-1-engine-0-0", "llm-2-front-0-0"]


@pytest.mark.parametrize("router", [route(), MODEL], ids=["gateway-route", "model-route"])
def test_a_revision_with_no_role_to_route_to_is_reported_and_then_left_out(router):
    bench, roles = running(routed_at(None, ["cache", "engine"])), ["front", "cache", "engine"]
    condition = "ModelRouteReady" if router is MODEL else "HTTPRoutesReady"

    bench.up(routed_at("front", roles, router, rolloutStrategy=rolling(partition=3)))
    assert verdict(bench, condition) == ("False", "RoutedRoleMissing")

    bench.up(routed_at("front", roles, router, rolloutStrategy=rolling(partition=2)))
    assert reached(bench) == ["llm-2-front-0-0"] and verdict(bench, condition)[1] != "RoutedRoleMissing"
    assert all(found_by(bench, name) for name in routed(bench))


@pytest.mark.parametrize("routers", [[route()], [route(), picker()]], ids=["services", "pools"])
def test_a_revision_with_no_role_to_route_to_gets_no_weight_and_holds_up_no_drain(routers):
    def edited(stage):
        manifest = routed_at("front", ["front", "cache", "engine"], *routers)
        manifest["spec"]["plugins"].append(stage)
        return manifest

    bench = running(routed_at(None, ["cache", "engine"]), PickersStart)

    bench.up(edited(hold(1, 3)))
    assert [found_by(bench, name) for name in routed(bench)] == [fronts(bench, "front")]

    bench.accept_route()
    bench.apply(edited(hold(1, 2)))
    reasons = {event.reason for made in bench.plans() for event in made.effects.events}
    assert len(bench.selected({})) == 3 + 2 * 2 and "DrainTimedOut" not in reasons


def test_a_missing_crd_is_reported_before_a_missing_role():
    bench = Bench().up(routed_at(None, ["cache", "engine"]), absent=[HTTP_ROUTE])

    held = routed_at("front", ["front", "cache", "engine"], route(), rolloutStrategy=rolling(partition=3))
    bench.up(held, absent=[HTTP_ROUTE])

    assert verdict(bench, "HTTPRoutesReady") == ("False", "CRDNotFound")


def test_a_shared_pool_warns_of_a_rename_and_returns_to_the_old_role_in_a_rollback():
    routers = [route(pools="shared"), picker()]
    bench = running(fronted("router", routers, hold(3)))
    assert "warning" not in message(bench, "SpecValid")

    bench.up(fronted("front", routers, hold(1, 2)))
    assert "add the new role first" in message(bench, "SpecValid")

    for counts, leading in (((2, 1), "front"), ((0, 3), "router")):
        bench.up(fronted("front", routers, hold(*counts)))
        assert found_by(bench, SHARED_POOL) == found_by(bench, SHARED_SERVICE) == fronts(bench, leading) != []


@pytest.mark.parametrize("router", [route(), MODEL], ids=["gateway-route", "model-route"])
def test_in_a_rollout_by_role_the_scope_moves_to_a_new_role_once_that_is_up(router):
    by_role = {"rolloutStrategy": {"type": "RoleRollingUpdate"}}
    bench = running(fronted(None, [router], **by_role))

    bench.apply(fronted("front", [router], **by_role))

    assert all(reached(bench) for _ in bench.plans())
    assert reached(bench) == fronts(bench, "front")


def test_the_old_backend_is_widened_before_a_promoted_pod_leaves_it():
    bench = running(with_spare(30, route(), STAGED))
    [old] = routed(bench)
    bench.apply(with_spare(31, route(), STAGED))

    writes = [write.name for made in bench.plans() for write in made.writes]

    assert writes.index(old) < min(map(writes.index, PODS))


@pytest.mark.parametrize(
    ("old", "new", "strategy", "is_outage"),
    [
        ("ab", "cb", BY_ROLE, True),
        ("ab", "cb", None, False),
        ("b", "cb", BY_ROLE, False),
        ("abc", "ab", BY_ROLE, False),
    ],
    ids=["renamed-by-role", "renamed-by-group", "added-in-front", "another-dropped"],
)
def test_diff_warns_when_the_routed_role_goes_before_its_successor_serves(tmp_path, old, new, strategy, is_outage):
    def model(roles):
        spec = {"rolloutStrategy": strategy} if strategy else {}
        return serving(*map(role, roles), replicas=3, plugins=[route() | {"scope": {"roles": [roles[0]]}}], **spec)

    assert ("outage" in diff(tmp_path, model(old), model(new)).out) == is_outage


def test_a_router_stays_in_its_backend_until_the_gateway_has_let_go_of_that():
    def model(tag, *counts):
        chain = [route() | {"scope": {"roles": ["router"]}}, hold(*counts)]
        return serving(role("router"), role("engine", pod=template(tag)), replicas=2, plugins=chain)

    bench = running(model("app:v1", 2))
    bench.apply(model("app:v2", 1, 1))
    for _ in range(5):
        bench.rest()
        bench.accept_route()
        bench.now += 11
    accepted_backends = routed(bench)

    bench.apply(model("app:v2", 2, 0))
    for _ in range(3):
        bench.rest()
        assert len(accepted_backends) == 2 and all(found_by(bench, name) for name in accepted_backends)
        bench.now += 4


def test_a_model_route_to_an_outside_provider_may_stand_beside_ours():
    rules = [{"targetModels": [{"externalModelProviderName": "hosted"}]}]
    other = {"apiVersion": MODEL_ROUTE.api_version, "kind": MODEL_ROUTE.kind, "metadata": {"name": "other"}}

    assert render(serving(plugins=[MODEL]), objects=[other | {"spec": {"rules": rules}}]).of_kind(MODEL_SERVER.kind)
