"""One shared pool or weighted ones, with a picker whose backends come up when the test says so."""

import pytest

from kthena import Kind, Picker, Plugin, ServingContext, hookimpl
from tests.builtin.serving_bench import HTTP_ROUTE, ROUTE, SHARED_SERVICE, Bench, entry, hold, other, parent, route
from tests.support.specs import plugin, role, serving, template

POOL = Kind("example.com/v1", "Pool", "pools")
ISTIO, ENVOY = "istio.io/gateway-controller", "gateway.envoyproxy.io/gatewayclass-controller"


class Pools(Plugin):
    """Offers what the route asks for, and keeps what it uses. A pool can pick once it has a status."""

    writes = (POOL,)

    def _names(self, ctx):
        (door,) = ctx.routes()
        names = {None: "all"} | {group.revision: f"of-{group.revision}" for group in ctx.groups}
        return {key: name for key, name in names.items() if bool(key) == door.by_revision or name in door.backends}

    @hookimpl
    def serving_companions(self, ctx):
        return [other(POOL, name) for name in self._names(ctx).values()]

    @hookimpl
    def describe_picker(self, ctx):
        names = self._names(ctx) if isinstance(ctx, ServingContext) else {}
        down = [key for key, name in names.items() if "status" not in (ctx.cluster.get(POOL, name) or {})]
        offered = {key: name for key, name in names.items() if key or key not in down}
        return Picker(port=8000, kinds=self.writes, backends=offered, unavailable=[key for key in down if key])


def version(image, *counts, **config):
    return serving(role(pod=template(image)), replicas=2, plugins=[route(**config), plugin("pools"), hold(*counts)])


def start_pools(bench):
    for name in bench.names(POOL):
        if name in bench.names(POOL):
            bench.report(POOL, name, {})


def mid_rollout(**config):
    bench = Bench(plugins={"pools": Pools}).up(version("app:v1", 2, **config)).up(version("app:v2", 1, 1, **config))
    assert bench.weights() == {SHARED_SERVICE: 100}
    start_pools(bench)
    return bench


@pytest.mark.parametrize(
    ("pools", "controller", "reference", "count"),
    [
        ("auto", ISTIO, {}, 1),
        ("auto", ENVOY, {}, 1),
        ("auto", "agentgateway.dev/agentgateway", {}, 2),
        ("auto", ISTIO, {"name": "former"}, 2),
        ("weighted", ISTIO, {}, 2),
        ("shared", "example.com/gw", {}, 1),
    ],
)
def test_the_gateways_controller_decides_unless_the_config_does(pools, controller, reference, count):
    bench = mid_rollout(pools=pools)

    answer = parent(entry("Accepted"), entry("ResolvedRefs"), **reference) | {"controllerName": controller}
    bench.report(HTTP_ROUTE, ROUTE, {"parents": [answer]})
    start_pools(bench)

    assert sorted(bench.weights()) == bench.names(POOL)
    assert (len(bench.weights()), "all" in bench.weights()) == (count, count == 1)


@pytest.mark.parametrize(("before", "after"), [("weighted", "shared"), ("shared", "weighted")])
def test_a_switch_waits_for_the_new_pools_and_keeps_the_old_until_the_gateway_has_it(before, after):
    bench = mid_rollout(pools=before)
    bench.accept_route()
    old, uids = bench.weights(), bench.uids()

    bench.up(version("app:v2", 1, 1, pools=after))
    assert bench.weights() == old

    start_pools(bench)
    new = bench.weights()
    assert not old.keys() & new.keys()
    assert bench.names(POOL) == sorted(old | new)

    bench.accept_route()
    assert (bench.names(POOL), bench.uids()) == (sorted(new), uids)
