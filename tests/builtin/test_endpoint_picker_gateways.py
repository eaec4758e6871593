"""What the picker does for particular gateways, in memory."""

import pytest

from kthena import Plugin, Route, hookimpl
from kthena.testing import render
from plugins_builtin.endpoint_picker.istio import DESTINATION_RULE
from tests.builtin.serving_bench import DEPLOYMENT, PICKER, POOL, SHARED_POOL, Bench, hold, picker, split_roles, verdict
from tests.support.specs import plugin, role, serving, template

OLD_SIDECAR = "ghcr.io/llm-d/llm-d-routing-sidecar:v0.7.1"


def main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


def test_istio_is_told_to_reach_each_pickers_port_over_tls():
    plugins = [picker(template=main(ports=[{"name": "grpc", "containerPort": 7002}]))]
    bench = Bench().up(serving(replicas=2, plugins=[*plugins, hold(2)]))
    bench.up(serving(role(pod=template("app:v2")), replicas=2, plugins=[*plugins, hold(1, 1)]))

    rules = [bench.get(DESTINATION_RULE, name)["spec"] for name in bench.names(DESTINATION_RULE)]
    services = [bench.get(POOL, name)["spec"]["endpointPickerRef"]["name"] for name in bench.names(POOL)]
    assert [rule["host"] for rule in rules] == services and len(services) == 2
    tls = {"mode": "SIMPLE", "insecureSkipVerify": True}
    assert rules[0]["trafficPolicy"] == {"portLevelSettings": [{"port": {"number": 7002}, "tls": tls}]}


@pytest.mark.parametrize(
    ("config", "absent"), [({}, [DESTINATION_RULE]), ({"template": main(args=["--secure-serving=false"])}, [])]
)
def test_there_is_no_rule_without_istio_or_without_tls(config, absent):
    made = render(serving(plugins=[picker(**config)]), absent=absent)

    assert (made.of_kind("DestinationRule"), verdict(made, "Reconciled")[0]) == ([], "True")


@pytest.mark.parametrize(
    ("sidecar", "expected", "rules"),
    [
        ({}, None, 1),
        ({"image": OLD_SIDECAR}, ("False", "OldSidecar"), 0),
        ({"image": OLD_SIDECAR, "poolGroup": "inference.networking.x-k8s.io"}, None, 1),
    ],
)
def test_istio_is_not_led_to_a_sidecar_that_refuses_split_requests(sidecar, expected, rules):
    made = render(serving(*split_roles(), plugins=[picker(sidecar=sidecar)]))

    assert (verdict(made, "SidecarCanSplit"), len(made.of_kind("DestinationRule"))) == (expected, rules)
    assert verdict(made, "Ready")[0] == "True"


def test_a_route_that_cannot_weigh_pools_gets_one_and_loses_none_that_it_uses():
    offered = []

    class OwnRoute(Plugin):
        weighs: bool
        backends: list[str] = []

        @hookimpl
        def describe_route(self):
            return Route(by_revision=self.weighs, backends=self.backends)

        @hookimpl
        def serving_companions(self, ctx):
            offered[:] = ctx.picker().backends

    bench = Bench(plugins={"own": OwnRoute})

    def up(image, *counts, **config):
        plugins = [picker(), plugin("own", **config), hold(*counts)]
        return bench.up(serving(role(pod=template(image)), replicas=2, plugins=plugins)).revision

    old = up("app:v1", 2, weighs=True)
    old_pool, old_picker = f"llm-{old}-inference-pool", f"llm-{old}-kthena-router-scheduler"
    assert (offered, bench.names(DEPLOYMENT)) == ([old], [old_picker])

    up("app:v2", 1, 1, weighs=False, backends=[old_pool])
    assert (offered, set(bench.names(DEPLOYMENT))) == ([old], {old_picker, PICKER})
    bench.start_picker()
    assert (offered, set(bench.names(POOL))) == ([None], {old_pool, SHARED_POOL})

    up("app:v2", 1, 1, weighs=False, backends=[SHARED_POOL])
    assert (offered, bench.names(DEPLOYMENT), bench.names(POOL)) == ([None], [PICKER], [SHARED_POOL])
    assert len(bench.selected(bench.get(POOL, SHARED_POOL)["spec"]["selector"]["matchLabels"])) == 2
