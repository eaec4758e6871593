"""The HTTPRoute, its weights and its conditions, in memory."""

import random
from collections import Counter

import pytest

from kthena import Label, find_condition
from kthena.api.names import STOP
from kthena.k8s.times import parse_time
from kthena.plugins.cluster import StaticSource
from kthena.testing import Rejected, check_contract, render
from tests.builtin.serving_bench import (
    ALPHA_POOL,
    DEPLOYMENT,
    GATEWAY,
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
    other,
    parent,
    picker,
    programmed_gateway,
    route,
    split_roles,
    verdict,
    weights,
)
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving, template


def version(image, *plugins, replicas=3):
    return serving(role(pod=template(image)), replicas=replicas, plugins=list(plugins))


def service(revision):
    return f"llm-{revision}-kthena-workload-svc"


def pool(revision):
    return f"llm-{revision}-inference-pool"


def paths(http_route):
    return [
        (
            rule["matches"][0]["path"]["value"],
            next((each["urlRewrite"]["path"]["replacePrefixMatch"] for each in rule.get("filters", ())), None),
            rule["backendRefs"][0]["name"],
        )
        for rule in http_route["spec"]["rules"]
    ]


def test_with_no_picker_everything_goes_to_a_service_over_the_serving_entry_pods():
    gateways = [{"name": "gw", "namespace": "edge", "sectionName": "https"}]
    manifest = serving(role(workers=1), plugins=[route(gateways=gateways, hostnames=["*.example.com"], port=9000)])
    check_contract(manifest)
    bench = Bench().up(manifest)

    spec = bench.get(HTTP_ROUTE, ROUTE)["spec"]
    assert spec["parentRefs"] == [{"group": GATEWAY.group, "kind": "Gateway", **gateways[0]}]
    assert spec["hostnames"] == ["*.example.com"]
    (rule,) = spec["rules"]
    assert paths({"spec": spec}) == [("/default/llm", "/", SHARED_SERVICE)]
    assert (rule["backendRefs"][0]["port"], rule["timeouts"]) == (9000, {"request": "0s", "backendRequest": "0s"})
    backend = bench.get(SERVICE, SHARED_SERVICE)["spec"]
    assert (backend["ports"][0]["targetPort"], bench.selected(backend["selector"])) == (9000, ["llm-0-server-0-0"])


@pytest.mark.parametrize(
    ("written", "prefix"), [(None, "/default/llm"), ("/team/chat", "/team/chat"), ("/chat/", "/chat"), ("/", "")]
)
def test_with_a_picker_the_inference_paths_go_to_the_pool_and_the_rest_to_decode_pods(written, prefix):
    bench = Bench().up(serving(*split_roles(), plugins=[route(pathPrefix=written), picker()]))

    assert paths(bench.get(HTTP_ROUTE, ROUTE)) == [
        *(
            (prefix + path, path if prefix else None, SHARED_POOL)
            for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses")
        ),
        (prefix or "/", "/" if prefix else None, SHARED_SERVICE),
    ]
    assert bench.selected(bench.get(SERVICE, SHARED_SERVICE)["spec"]["selector"]) == ["llm-0-decode-0-0"]


def test_the_services_reach_the_workers_that_take_requests():
    bench = Bench().up(serving(role(workers=2), plugins=[route(), plugin("first-worker-serves"), hold(1)]))

    for name in (SHARED_SERVICE, service(bench.revision)):
        assert bench.selected(bench.get(SERVICE, name)["spec"]["selector"]) == ["llm-0-server-0-0", "llm-0-server-0-1"]


def test_a_scope_of_one_role_sends_requests_only_to_that_role():
    bench = Bench().up(serving(role("router"), *split_roles(), plugins=[route() | {"scope": {"roles": ["router"]}}]))

    assert bench.selected(bench.get(SERVICE, SHARED_SERVICE)["spec"]["selector"]) == ["llm-0-router-0-0"]


def test_the_operators_gateways_serve_a_route_that_names_none():
    settings = {"gateway-route": {"settings": {"defaultGateways": [{"name": "shared", "namespace": "edge"}]}}}

    def parents(entry):
        made = render(serving(plugins=[entry]), settings=settings).get("HTTPRoute", ROUTE)
        return [each["name"] for each in made["spec"]["parentRefs"]]

    assert (parents(plugin("gateway-route")), parents(route())) == (["shared"], ["gw"])


@pytest.mark.parametrize(
    ("plugins", "error"),
    [
        ([route(gateways=[])], r"config.gateways: is required"),
        ([route(gateways=[{"name": "Gw"}])], r"config.gateways\[0\].name"),
        ([route(gateways=[{"name": "gw"}, {"name": "gw", "namespace": "default"}])], r"gateways\[1\]: repeats"),
        ([route(gateways=[{"name": "gw", "sectionName": "a"}, {"name": "gw"}])], r"gateways\[1\]: repeats"),
        ([route(hostnames=["example.com:443"])], r"hostnames\[0\]: must be a lower-case host name"),
        *(
            ([route(pathPrefix=path)], "pathPrefix: must be a URL path")
            for path in ("", "llm", "//", "/a//b", "/a/..", "/a b", "/a%2Fb", "/a?b", "/a\n")
        ),
        ([route(port=0)], "config.port"),
        ([route(), route(port=1)], r"plugins\[1\]: can be listed only once"),
        ([route() | {"scope": {"roles": ["a", "b"]}}], "scope.roles: must name one role or all"),
        ([route() | {"scope": {"target": "Worker"}}], "scope.target: cannot be Worker"),
    ],
)
def test_bad_config_is_refused_with_its_place(plugins, error):
    with pytest.raises(Rejected, match=error):
        render(serving(role("a"), role("b"), role("c"), plugins=plugins))


def test_adding_editing_and_removing_the_route_replaces_no_pod_and_leaves_nothing():
    bench = Bench().up(version("app:v1"))
    uids = bench.uids()

    for plugins in ([route()], [route(port=1, pathPrefix="/x"), hold(3)], []):
        assert bench.up(version("app:v1", *plugins)).uids() == uids

    assert bench.names(HTTP_ROUTE) + bench.names(SERVICE) + bench.selected({Label.SERVING: "true"}) == []
    assert verdict(bench, "HTTPRoutesReady") is None


# Weights


def test_a_service_joins_when_a_group_serves_and_leaves_with_the_last_one():
    bench = Bench().up(version("app:v1", route(), hold(3)))
    old = bench.revision
    assert bench.weights() == {service(old): 100}

    bench.unready = {"llm-3-server-0-0"}
    new = bench.up(version("app:v2", route(), hold(1, 3))).revision
    assert service(new) in bench.names(SERVICE)
    assert bench.weights() == {service(old): 100}

    bench.unready = set()
    bench.settle()
    assert bench.weights() == {service(old): 75, service(new): 25}
    assert bench.selected(bench.get(SERVICE, service(new))["spec"]["selector"]) == ["llm-3-server-0-0"]

    bench.up(version("app:v2", route(), hold(3, 0)))
    assert bench.weights() == {service(new): 100}
    assert bench.names(SERVICE) == sorted([service(new), SHARED_SERVICE])


def test_a_group_that_has_lost_a_replica_keeps_its_weight():
    bench = Bench().up(serving(role(replicas=2), plugins=[route(), hold(1)]))
    before = bench.weights()

    bench.unready = {"llm-0-server-1-0"}
    bench.settle()

    assert bench.weights() == before and SHARED_SERVICE not in before
    assert bench.selected(bench.get(SERVICE, *before)["spec"]["selector"]) == ["llm-0-server-0-0"]


def test_what_is_left_of_the_only_group_goes_on_serving():
    bench = Bench().up(serving(role(), role("other"), plugins=[route(), hold(1)]))

    bench.unready = {"llm-0-other-0-0"}
    bench.settle()

    assert bench.weights() == {SHARED_SERVICE: 100}
    assert bench.selected(bench.get(SERVICE, SHARED_SERVICE)["spec"]["selector"]) == ["llm-0-server-0-0"]


@pytest.mark.parametrize("seed", range(8))
def test_weights_follow_the_serving_pods_after_every_pass(seed):
    chance, bench = random.Random(seed), Bench()
    bench.up(version("app:0", route(), hold(6), replicas=6))

    for step in range(1, 7):
        bench.unready = {name for name in bench.uids() if chance.random() < 0.3}
        counts = [chance.randrange(4) for _ in range(3)]
        bench.apply(version(f"app:{chance.randrange(step + 1)}", route(), hold(*counts), replicas=6))
        for _ in bench.plans():
            shares, pods = bench.weights(), Counter(pod.serving for pod in bench.world.pods() if pod.serving)
            assert sum(shares.values()) == 100
            assert set(shares) <= set(bench.names(SERVICE))
            assert set(shares) == (set(map(service, pods)) or {SHARED_SERVICE})
            assert all(abs(shares[service(key)] - 100 * count / pods.total()) < 1 for key, count in pods.items())


def test_a_pool_joins_when_its_picker_is_up_and_stays_while_that_restarts():
    bench = Bench().up(version("app:v1", route(), picker(), hold(3)))
    old = bench.revision
    assert bench.weights() == {SHARED_SERVICE: 100}
    bench.start_picker(old)
    assert bench.weights() == {pool(old): 100}

    new = bench.up(version("app:v2", route(), picker(), hold(1, 2))).revision
    assert bench.weights() == {pool(old): 100}
    assert verdict(bench, "SchedulerWorkloadReady") == ("True", "Ready")
    bench.start_picker(new)
    assert bench.weights() == bench.weights(2) == {pool(old): 67, pool(new): 33}
    assert bench.selected(bench.get(POOL, pool(new))["spec"]["selector"]["matchLabels"]) == bench.pods_of(new)

    bench.start_picker(old, replicas=0)
    assert bench.weights() == {pool(old): 67, pool(new): 33}

    bench.up(version("app:v2", route(), picker(), hold(3, 0)))
    assert bench.weights() == {pool(new): 100}
    assert (bench.names(POOL), bench.names(DEPLOYMENT)) == ([pool(new)], [f"llm-{new}-kthena-router-scheduler"])


def test_the_only_revision_keeps_its_pool_while_a_role_scales_up():
    bench = Bench().up(serving(role(replicas=1), plugins=[route(), picker(), hold(1)]))
    bench.start_picker(bench.revision)
    bench.unready = {"llm-0-server-1-0"}

    bench.up(serving(role(replicas=2), plugins=[route(), picker(), hold(1)]))

    assert (bench.status["availableReplicas"], bench.weights()) == (0, {pool(bench.revision): 100})


def test_the_one_picker_serves_until_every_revisions_own_is_up():
    bench = Bench().up(version("app:v1", route(), picker()))
    old, new = bench.revision, bench.up(version("app:v2", route(), picker(), hold(1, 2))).revision

    bench.start_picker(new)
    assert bench.weights() == {SHARED_POOL: 100}
    assert PICKER in bench.names(DEPLOYMENT)

    bench.start_picker(old)
    assert bench.weights() == {pool(old): 67, pool(new): 33}
    assert PICKER not in bench.names(DEPLOYMENT)

    bench.up(version("app:v2", route(), picker())).start_picker()
    assert (bench.weights(), bench.names(DEPLOYMENT)) == ({SHARED_POOL: 100}, [PICKER])


def test_a_steered_service_scaled_to_zero_has_no_revision_in_its_route():
    bench = Bench().up(version("app:v1", route(), picker(), hold(3)))
    bench.start_picker(bench.revision)

    bench.up(version("app:v1", route(), picker(), hold(0), replicas=0))

    assert (bench.weights(), bench.names(DEPLOYMENT)) == ({SHARED_SERVICE: 100}, [])


def test_an_external_pool_takes_all_the_traffic_even_when_steered():
    made = render(version("app:v1", route(), picker(poolRef={"name": "theirs"}), plugin("progressive-rollout")))

    assert weights(made.get("HTTPRoute", ROUTE)) == {"theirs": 100}


def test_the_route_prefers_v1_pools_tries_v1alpha2_once_if_refused_and_then_stays_put():
    manifest = serving(plugins=[route(), picker()])

    def group(bench):
        return bench.get(HTTP_ROUTE, ROUTE)["spec"]["rules"][0]["backendRefs"][0]["group"]

    assert group(Bench().up(manifest, absent=[POOL])) == ALPHA_POOL.group
    bench = Bench().up(manifest)
    groups = [group(bench)]
    for _ in range(3):
        generation = bench.get(HTTP_ROUTE, ROUTE)["metadata"]["generation"]
        refusal = entry("ResolvedRefs", "False", "InvalidKind", observedGeneration=generation)
        bench.patch(HTTP_ROUTE, ROUTE, status={"parents": [parent(entry("Accepted"), refusal)]})
        groups.append(group(bench))
    assert groups == [POOL.group, ALPHA_POOL.group, POOL.group, POOL.group]


def test_with_no_pool_crd_requests_go_to_the_service():
    bench = Bench().up(serving(plugins=[route(), picker()]), absent=[POOL, ALPHA_POOL])

    assert bench.weights() == {SHARED_SERVICE: 100}


# Conditions


@pytest.mark.parametrize(
    ("conditions", "expected", "text"),
    [
        (None, ("False", "RefsInvalid"), "Gateway default/gw does not exist"),
        ([], ("False", "GatewaysNotReady"), "Programmed is not reported yet"),
        ([entry("Programmed", "False", "NoAddress")], ("False", "GatewaysNotReady"), "False (NoAddress)"),
        ([entry("Programmed", observedGeneration=1)], ("False", "GatewaysNotReady"), "for generation 2"),
        ([entry("Programmed", observedGeneration=2)], ("True", "Ready"), ""),
        ([entry("Programmed")], ("True", "Ready"), ""),
    ],
)
def test_gateways_ready(conditions, expected, text):
    gateway = other(GATEWAY, "gw", metadata={"generation": 2}, status={"conditions": conditions})

    made = render(serving(plugins=[route()]), objects=[] if conditions is None else [gateway])

    assert verdict(made, "GatewaysReady") == expected
    assert text in message(made, "GatewaysReady")


GOOD = (entry("Accepted"), entry("ResolvedRefs"))


@pytest.mark.parametrize(
    ("parents", "text"),
    [
        ([], "gw has not accepted it yet"),
        ([parent(*GOOD)], None),
        ([parent(*GOOD, namespace="default", kind="Gateway", group=GATEWAY.group)], None),
        ([parent(*GOOD, namespace="edge")], "has not accepted"),
        ([parent(*GOOD, sectionName="https")], "has not accepted"),
        ([parent(entry("PolicyAffected")), parent(*GOOD)], None),
        ([parent(entry("Accepted", "False"), name="former"), parent(*GOOD)], None),
        ([parent(*GOOD), parent(entry("Accepted", "False", "NotAllowedByListeners"))], "NotAllowedByListeners"),
        ([parent(entry("Accepted"), entry("ResolvedRefs", "False", "BackendNotFound"))], "BackendNotFound"),
        (accepted(observedGeneration=1)["parents"], "for generation 2"),
    ],
)
def test_routes_ready(parents, text):
    bench = Bench().up(serving(plugins=[route()]), [programmed_gateway()])

    bench.patch(HTTP_ROUTE, ROUTE, metadata={"generation": 2}, status={"parents": parents})

    assert verdict(bench, "Ready") == (("False", "HTTPRoutesNotReady") if text else ("True", "Ready"))
    assert (text or "") in message(bench, "Ready")


def test_the_status_of_the_route_as_it_was_does_not_vouch_for_an_edit():
    bench = Bench().up(serving(plugins=[route()]), [programmed_gateway()])
    bench.patch(HTTP_ROUTE, ROUTE, status=accepted(observedGeneration=1))
    assert verdict(bench, "Ready") == ("True", "Ready")

    bench.apply(serving(plugins=[route(pathPrefix="/new")]), StaticSource([programmed_gateway()]))

    assert {verdict(bench, "Ready") for _ in bench.plans()} == {("False", "HTTPRoutesNotReady")}


def reweighed():
    """A route that the gateway had accepted, just after its weights changed. Gives each `Ready` since then, too."""
    bench = Bench().up(version("app:v1", route(), hold(3)), [programmed_gateway()])
    bench.accept_route()
    bench.apply(version("app:v2", route(), hold(1, 3)), StaticSource([programmed_gateway()]))
    seen = set()
    for _ in bench.plans():
        seen.add(verdict(bench, "Ready")[0])
        if "generation" in message(bench, "HTTPRoutesReady"):
            return bench, seen
    raise AssertionError("the weights did not change")


def test_ready_stays_true_while_the_gateway_takes_up_new_weights():
    bench, seen = reweighed()
    assert (seen, len(bench.weights())) == ({"True"}, 2)

    bench.accept_route()

    assert verdict(bench, "HTTPRoutesReady") == verdict(bench, "Ready") == ("True", "Ready")


def test_a_long_silence_about_new_weights_turns_ready_false():
    bench, _ = reweighed()
    start = bench.now

    bench.settle()

    turned = parse_time(find_condition({"status": bench.status}, "Ready")["lastTransitionTime"])
    assert (turned - start, verdict(bench, "Ready")) == (30, ("False", "HTTPRoutesNotReady"))


@pytest.mark.parametrize("refused", ["Accepted", "ResolvedRefs"])
def test_a_refusal_of_new_weights_turns_ready_false_at_once(refused):
    bench, _ = reweighed()
    conditions = [entry(each, str(each != refused)) for each in ("Accepted", "ResolvedRefs")]

    bench.report(HTTP_ROUTE, ROUTE, {"parents": [parent(*conditions)]})

    assert verdict(bench, "Ready") == ("False", "HTTPRoutesNotReady")


@pytest.mark.parametrize(("kind", "condition"), [(GATEWAY, "GatewaysReady"), (HTTP_ROUTE, "HTTPRoutesReady")])
def test_a_missing_crd_is_named_and_the_pods_run(kind, condition):
    bench = Bench().up(serving(plugins=[route()]), absent=[kind])

    assert verdict(bench, condition) == ("False", "CRDNotFound")
    assert kind.resource in message(bench, condition)
    assert verdict(bench, "WorkloadsReady") == ("True", "Ready")


@pytest.mark.parametrize("plugins", [[route(), picker()], [picker(), route()]])
def test_ready_carries_the_first_cause_on_the_way_in_whatever_the_chains_order(plugins):
    manifest = serving(plugins=plugins)
    bench = Bench().up(manifest)
    reasons = [verdict(bench, "Ready")[1]]

    for step in (
        lambda: bench.up(manifest, [programmed_gateway()]),
        lambda: bench.patch(HTTP_ROUTE, ROUTE, status=accepted()),
        lambda: bench.patch(POOL, SHARED_POOL, status=accepted()),
        bench.start_picker,
    ):
        step()
        reasons.append(verdict(bench, "Ready")[1])

    assert reasons == ["RefsInvalid", "HTTPRoutesNotReady", "WaitingForGateway", "Progressing", "Ready"]


def test_stopping_frees_every_object_and_says_so_on_each_leaf():
    plugins = [route(), picker(replicas=2), plugin("model-route")]
    bench = Bench().up(serving(*split_roles(), plugins=plugins))
    before = set(bench.created)

    bench.up(serving(*split_roles(), plugins=plugins, annotations={STOP: "true"}))

    assert {kind.kind for kind, _ in bench.created} == {"ConfigMap", "ControllerRevision"}
    leaves = ("GatewaysReady", "HTTPRoutesReady", "InferencePoolReady", "SchedulerWorkloadReady", "ModelRouteReady")
    assert {verdict(bench, leaf) for leaf in leaves} == {("False", "Stopped")}
    assert set(bench.up(serving(*split_roles(), plugins=plugins)).created) == before
