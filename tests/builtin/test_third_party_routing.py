"""A picker and a route that use only what `kthena` exports, each paired with the other built-in."""

import pytest

from kthena import CONFIG_MAP, Kind, Picker, Plugin, Route, ServingContext, hookimpl
from kthena.testing import Rejected, check_contract, render
from tests.builtin.serving_bench import (
    DEPLOYMENT,
    HTTP_ROUTE,
    PICKER,
    ROUTE,
    SHARED_POOL,
    SHARED_SERVICE,
    Bench,
    Hold,
    entry,
    hold,
    other,
    parent,
    picker,
    route,
    split_roles,
    verdict,
    weights,
)
from tests.support.specs import plugin, role, serving, template

BALANCER = Kind("example.com/v1", "Balancer", "balancers")
OLD_BALANCER = Kind("old.example.com/v1", "Balancer", "balancers")
DOOR = Kind("example.com/v1", "Door", "doors")


class Balancer(Plugin):
    """A picker with one Balancer, or one for each revision when steered. A ConfigMap may set its port."""

    reads = (CONFIG_MAP,)
    writes = (BALANCER, OLD_BALANCER)

    def _names(self, ctx):
        revisions = sorted({group.revision for group in ctx.groups}) if ctx.steered else [None]
        return {revision: f"balancer-{revision or 'all'}" for revision in revisions}

    @hookimpl
    def serving_companions(self, ctx):
        return [other(kind, name) for kind in self.writes for name in self._names(ctx).values()]

    @hookimpl
    def describe_picker(self, ctx):
        port = int((ctx.cluster.get(CONFIG_MAP, "balancer") or {}).get("data", {}).get("port", 7000))
        names = self._names(ctx) if isinstance(ctx, ServingContext) else {}
        down = [key for key, name in names.items() if key and "status" not in (ctx.cluster.get(BALANCER, name) or {})]
        only = next(iter(ctx.scope.roles), None)
        return Picker(port=port, role=only, kinds=self.writes, backends=names, unavailable=down)


class Door(Plugin):
    """A route that moves to the picker's backends once all of them are available."""

    writes = (DOOR,)

    port: int | None = None

    def _targets(self, ctx):
        return (ctx.cluster.get(DOOR, "door") or {}).get("spec", {}).get("targets", [])

    @hookimpl
    def describe_route(self, ctx):
        return Route(port=self.port, backends=self._targets(ctx) if isinstance(ctx, ServingContext) else ())

    @hookimpl
    def serving_companions(self, ctx):
        found = ctx.picker()
        wanted = [name for revision, name in found.backends.items() if revision] or list(found.backends.values())
        targets = self._targets(ctx) if found.unavailable else wanted
        spec = {"kind": found.kinds[0].kind, "port": found.port, "role": found.role, "targets": targets}
        yield other(DOOR, "door", spec=spec)


PLUGINS = {"balancer": Balancer, "door": Door, "hold": Hold}


def version(image, *plugins):
    return serving(role(pod=template(image)), replicas=3, plugins=list(plugins))


def test_gateway_route_sends_requests_to_another_picker_which_keeps_its_own_scope_and_reads():
    manifest = serving(*split_roles(), plugins=[route(), plugin("balancer", {"roles": ["decode"]})])

    made = check_contract(manifest, PLUGINS, objects=[other(CONFIG_MAP, "balancer", data={"port": "7001"})])

    assert made.get("HTTPRoute", ROUTE)["spec"]["rules"][0]["backendRefs"] == [
        {"group": "example.com", "kind": "Balancer", "name": "balancer-all", "port": 7001, "weight": 100}
    ]
    service = made.get("Service", SHARED_SERVICE)["spec"]
    assert service["ports"][0]["targetPort"] == 7001 and "decode" in service["selector"].values()


def test_gateway_route_weighs_another_pickers_backends_as_they_come_up():
    bench = Bench(plugins=PLUGINS).up(version("app:v1", route(), plugin("balancer"), hold(3)))
    old = f"balancer-{bench.revision}"
    assert bench.weights() == {SHARED_SERVICE: 100}
    bench.patch(BALANCER, old, status={})

    new = "balancer-" + bench.up(version("app:v2", route(), plugin("balancer"), hold(1, 2))).revision
    assert bench.weights() == {old: 100}

    bench.patch(BALANCER, new, status={})
    assert bench.weights() == {old: 67, new: 33}


def test_gateway_route_tries_another_pickers_second_kind_once():
    bench, groups = Bench(plugins=PLUGINS).up(serving(plugins=[route(), plugin("balancer")])), []

    for _ in range(4):
        live = bench.get(HTTP_ROUTE, ROUTE)
        groups.append(live["spec"]["rules"][0]["backendRefs"][0]["group"])
        refusal = entry("ResolvedRefs", "False", "InvalidKind", observedGeneration=live["metadata"]["generation"])
        bench.patch(HTTP_ROUTE, ROUTE, status={"parents": [parent(entry("Accepted"), refusal)]})

    assert groups == [BALANCER.group, OLD_BALANCER.group, BALANCER.group, BALANCER.group]


def test_gateway_route_refuses_a_port_that_another_picker_would_override():
    render(serving(plugins=[route(port=7000), plugin("balancer")]), PLUGINS)

    with pytest.raises(Rejected, match=r"plugins\[0\].config.port: is 9000, but the picker's is 7000"):
        render(serving(plugins=[route(port=9000), plugin("balancer")]), PLUGINS)


def test_the_first_of_two_pickers_gets_the_requests():
    made = render(serving(plugins=[route(), plugin("balancer"), picker()]), PLUGINS)

    assert weights(made.get("HTTPRoute", ROUTE)) == {"balancer-all": 100}


def test_endpoint_picker_takes_another_routes_port_and_waits_for_its_gateway():
    made = check_contract(serving(plugins=[plugin("door", port=9000), picker()]), PLUGINS)

    assert made.get("Door", "door")["spec"] == {"kind": "InferencePool", "port": 9000, "targets": [SHARED_POOL]}
    assert made.of_kind("InferencePool")[0]["spec"]["targetPorts"] == [{"number": 9000}]
    assert verdict(made, "InferencePoolReady") == ("False", "WaitingForGateway")
    with pytest.raises(Rejected, match="is 8000, but the port of door is 9000"):
        render(serving(*split_roles(), plugins=[plugin("door", port=9000), picker()]), PLUGINS)


def test_endpoint_picker_keeps_the_shared_picker_until_another_route_has_left_it():
    bench = Bench(plugins=PLUGINS).up(version("app:v1", plugin("door"), picker()))

    bench.up(version("app:v1", plugin("door"), picker(), hold(3)))
    assert PICKER in bench.names(DEPLOYMENT)

    bench.start_picker(bench.revision)
    assert bench.get(DOOR, "door")["spec"]["targets"] == [f"llm-{bench.revision}-inference-pool"]
    assert PICKER not in bench.names(DEPLOYMENT)


def test_a_pod_cannot_depend_on_the_picker():
    class Nosy(Plugin):
        @hookimpl
        def on_pod_create(self, ctx):
            ctx.picker()

    with pytest.raises(Rejected, match="'nosy' failed in on_pod_create: cannot ask for routes or pickers"):
        render(serving(plugins=[plugin("nosy"), picker()]), {"nosy": Nosy})


def picking(answer):
    class Picking(Balancer):
        @hookimpl
        def describe_picker(self, ctx):
            return answer(ctx)

    return render(serving(plugins=[route(), plugin("mine")]), {"mine": Picking})


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (lambda _: Picker(port=80, kinds=[DOOR], backends={None: "a"}), "gave the kind doors.example.com; add it to"),
        (lambda _: Picker(port=80, role="servr"), "gave the role 'servr', which does not exist; did you mean 'server'"),
        (lambda ctx: ctx.picker(), "must not ask for the answers to describe_picker"),
    ],
)
def test_a_pickers_mistake_is_blamed_on_the_picker(answer, fault):
    with pytest.raises(Rejected, match=f"'mine' failed in describe_picker: {fault}"):
        picking(answer)


def test_an_external_backend_may_be_of_any_kind_and_no_kind_bypasses_the_picker():
    for kinds, target in (([DOOR], "a"), ([], SHARED_SERVICE)):
        made = picking(lambda _, kinds=kinds: Picker(port=80, kinds=kinds, backends={None: "a"}, external=True))
        assert weights(made.get("HTTPRoute", ROUTE)) == {target: 100}


@pytest.mark.parametrize(
    ("question", "rule"),
    [("picker", r"must not call ctx\.picker\(\)"), ("routes", "must not ask for the answers to describe_route")],
)
def test_a_route_that_asks_in_a_circle_is_told_the_rule(question, rule):
    class Circle(Plugin):
        @hookimpl
        def describe_route(self, ctx):
            getattr(ctx, question)()

    with pytest.raises(Rejected, match=f"'circle' failed in describe_route: {rule}"):
        render(serving(plugins=[plugin("circle"), picker()]), {"circle": Circle})
