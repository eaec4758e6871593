"""The ModelRoute and its ModelServers, in memory."""

import pytest

from kthena import Label, Plugin, Route, hookimpl
from kthena.testing import Rejected, check_contract, render
from tests.builtin.serving_bench import MODEL_ROUTE, MODEL_SERVER, Bench, hold, message, picker, split_roles, verdict
from tests.support.specs import BY_ROLE, plugin, role, serving, template

SHARED = "llm-model-server"


def model_route(**config):
    return plugin("model-route", **config)


def server(revision):
    return f"llm-{revision}-model-server"


def route_spec(bench):
    (name,) = bench.names(MODEL_ROUTE)
    return bench.get(MODEL_ROUTE, name)["spec"]


def weights(bench):
    return {each["modelServerName"]: each["weight"] for each in route_spec(bench)["rules"][0]["targetModels"]}


def pairing(bench, revision):
    found = bench.get(MODEL_SERVER, server(revision))["spec"]["workloadSelector"].get("pdGroup")
    return found and (found["groupKey"], found["prefillLabels"][Label.ROLE], found["decodeLabels"][Label.ROLE])


def test_with_no_config_the_model_has_the_model_servings_name():
    manifest = serving(role(workers=1), plugins=[model_route()])
    check_contract(manifest)
    bench = Bench().up(manifest)

    targets = [{"modelServerName": server(bench.revision), "weight": 100}]
    assert route_spec(bench) == {"modelName": "llm", "rules": [{"name": "default", "targetModels": targets}]}
    spec = bench.get(MODEL_SERVER, server(bench.revision))["spec"]
    assert bench.selected(spec.pop("workloadSelector")["matchLabels"]) == ["llm-0-server-0-0"]
    assert spec == {"inferenceEngine": "vLLM", "workloadPort": {"port": 8000, "protocol": "http"}}
    assert verdict(bench, "ModelRouteReady") == verdict(bench, "Ready") == ("True", "Ready")


def test_every_field_is_live_and_a_new_model_name_is_a_new_route():
    bench = Bench().up(serving(*split_roles(), plugins=[model_route()]))
    uids, routes = bench.uids(), bench.names(MODEL_ROUTE)
    config = {
        "modelName": "chat",
        "servedModelName": "Qwen/Qwen3-8B",
        "loraAdapters": ["sql"],
        "gateways": [{"name": "gw"}],
        "inferenceEngine": "SGLang",
        "port": 30000,
        "kvConnector": "nixl",
        "trafficPolicy": {"timeout": "1m30s", "retry": {"attempts": 2}},
    }

    bench.up(serving(*split_roles(), plugins=[model_route(**config)]))

    assert bench.uids() == uids and bench.names(MODEL_ROUTE) != routes
    spec = route_spec(bench)
    assert (spec["modelName"], spec["loraAdapters"], spec["parentRefs"][0]["name"]) == ("chat", ["sql"], "gw")
    spec = bench.get(MODEL_SERVER, server(bench.revision))["spec"]
    assert (spec["model"], spec["inferenceEngine"], spec["workloadPort"]["port"]) == ("Qwen/Qwen3-8B", "SGLang", 30000)
    assert spec["kvConnector"] == {"type": "nixl"}
    assert spec["trafficPolicy"] == {"timeout": "1m30s", "retry": {"attempts": 2, "retryInterval": "100ms"}}

    bench.up(serving(*split_roles()))
    assert (bench.uids(), bench.names(MODEL_ROUTE), bench.names(MODEL_SERVER)) == (uids, [], [])


@pytest.mark.parametrize(
    ("steering", "stages"), [([], {67, 33}), ([plugin("progressive-rollout", stepPercent=25)], {75, 50, 25})]
)
def test_weights_follow_a_rollout_and_never_point_at_a_revision_with_no_serving_pod(steering, stages):
    def version(image):
        return serving(*split_roles(image), replicas=4, plugins=[model_route(), *steering])

    bench = Bench().up(version("app:v1"))
    old, shares = bench.revision, []

    bench.apply(version("app:v2"))
    for _ in bench.plans():
        now = weights(bench)
        assert sum(now.values()) == 100 and all(now.values())
        for name in now:
            assert bench.selected(bench.get(MODEL_SERVER, name)["spec"]["workloadSelector"]["matchLabels"])
        shares.append(now.get(server(old), 0))

    assert shares == sorted(shares, reverse=True) and {100, *stages, 0} <= set(shares)
    assert bench.names(MODEL_SERVER) == sorted([SHARED, f"{SHARED}-entries", server(bench.revision)])


def test_each_revision_pairs_its_own_roles_by_group():
    bench = Bench().up(serving(role(), replicas=3, plugins=[model_route(), hold(3)]))
    single = bench.revision
    split = bench.up(serving(*split_roles(), replicas=3, plugins=[model_route(), hold(1, 2)])).revision

    renamed = [model_route(prefillRole="p", decodeRole="d"), hold(1, 1, 1)]
    bench.up(serving(role("p"), role("d"), replicas=3, plugins=renamed))

    assert [pairing(bench, each) for each in (single, split, bench.revision)] == [
        None,
        (Label.GROUP_NAME, "prefill", "decode"),
        (Label.GROUP_NAME, "p", "d"),
    ]
    assert sorted(weights(bench).values()) == [33, 33, 34]


def test_with_no_serving_group_or_under_a_role_rollout_one_server_takes_all():
    bench = Bench()
    bench.unready = {"llm-0-other-0-0"}
    assert weights(bench.up(serving(role(), role("other"), plugins=[model_route()]))) == {SHARED: 100}

    bench = Bench().up(serving(role(replicas=2), plugins=[model_route()], rolloutStrategy=BY_ROLE))
    bench.apply(serving(role(replicas=2, pod=template("app:v2")), plugins=[model_route()], rolloutStrategy=BY_ROLE))
    assert all(weights(bench) == {SHARED: 100} for _ in bench.plans())


@pytest.mark.parametrize("kind", [MODEL_ROUTE, MODEL_SERVER])
def test_a_missing_crd_is_named(kind):
    bench = Bench().up(serving(plugins=[model_route()]), absent=[kind])

    assert verdict(bench, "Ready") == ("False", "CRDNotFound")
    assert kind.resource in message(bench, "Ready")


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"inferenceEngine": "vllm"}, "config.inferenceEngine: must be 'vLLM' or 'SGLang'"),
        ({"trafficPolicy": {"timeout": "30"}}, "config.trafficPolicy.timeout: must be a duration"),
        ({"modelName": ""}, "config.modelName"),
        ({"decodeRole": "d"}, "config.decodeRole: 'd' names no role"),
    ],
)
def test_bad_config_is_refused_with_its_place(config, error):
    with pytest.raises(Rejected, match=error):
        render(serving(*split_roles(), plugins=[model_route(**config)]))


def test_a_pod_that_has_left_traffic_is_still_selected_but_only_by_a_server_outside_the_route():
    """Upstream's router ignores the change otherwise, and keeps the pod in its old ModelServers."""

    def version(replicas):
        return serving(role(workers=2), replicas=replicas, plugins=[model_route(), plugin("first-worker-serves")])

    def selected(names):
        specs = (bench.get(MODEL_SERVER, name)["spec"] for name in names)
        return sorted(pod for spec in specs for pod in bench.selected(spec["workloadSelector"]["matchLabels"]))

    bench = Bench().up(version(2))
    before = selected(weights(bench))
    assert before == [f"llm-{group}-server-0-{pod}" for group in (0, 1) for pod in (0, 1)]

    bench.apply(version(1))
    bench.rest()

    assert selected(weights(bench)) == selected([SHARED]) == before[:2]
    assert selected(set(bench.names(MODEL_SERVER)) - {SHARED, *weights(bench)}) == before


def test_other_plugins_learn_the_port_but_a_picker_is_not_bound_by_it():
    seen = []

    class Curious(Plugin):
        @hookimpl
        def status_conditions(self, ctx):
            seen.append(ctx.routes())

    render(serving(plugins=[model_route(port=9000), plugin("curious")]), {"curious": Curious})
    assert seen[-1] == (Route(port=9000, plugin="model-route"),)

    made = render(serving(*split_roles(), plugins=[model_route(port=8001), picker()]))
    assert verdict(made, "InferencePoolReady")[0] == "True"
