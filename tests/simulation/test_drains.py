"""How planned stops drain, in the simulated cluster, where the test holds the clock."""

import pytest

from kthena import Drain, Label, Plugin, hookimpl
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.times import format_time
from kthena.plugins.operator_settings import OperatorChoices
from kthena.plugins.registry import Registry
from tests.simulation import cluster
from tests.simulation.cluster import Cool, Simulation, Warm
from tests.simulation.oracle import is_labelled, uid
from tests.simulation.scenarios import running
from tests.support.plugins import CLASSES
from tests.support.site import image
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

ROUTED = plugin("routed", drainSeconds=10)
RESTART = format_time(1_800_000_000)


def model(tag="v1", groups=2, replicas=2, plugins=(ROUTED,), **spec):
    roles = role("a", replicas, workers=1, pod=template(tag)), role("b")
    return serving(*roles, replicas=groups, plugins=list(plugins), **spec)


def in_traffic(simulation):
    return {name for name, pod in simulation.server.pods.items() if is_labelled(pod)}


def uids(simulation):
    return {name: uid(pod) for name, pod in simulation.server.pods.items()}


def after(simulation, seconds):
    simulation.server.now += seconds
    simulation.run()
    return simulation


def edited(simulation, manifest):
    simulation.server.apply(manifest)
    return after(simulation, 0)


def group(number):
    return {f"llm-{number}-{replica}-0" for replica in ("a-0", "a-1", "b-0")}


CHANGES = {
    "group-rollout": (model("v2"), group(1)),
    "role-rollout": (model("v2", rolloutStrategy=BY_ROLE), {"llm-0-a-1-0", "llm-1-a-1-0"}),
    "surge": (model("v2", rolloutStrategy=rolling(maxSurge=1, maxUnavailable=0)), group(1)),
    "restart": (model(annotations={names.RESTARTED_AT: RESTART}), group(1)),
    "role-restart": (model(annotations={names.role_restarted_at("b"): RESTART}), {"llm-1-b-0-0"}),
    "fewer-groups": (model(groups=1), group(1)),
    "fewer-replicas": (model(replicas=1), {"llm-0-a-1-0", "llm-1-a-1-0"}),
    "stop": (model(annotations={names.STOP: "true"}), group(0) | group(1)),
}


@pytest.mark.parametrize(("manifest", "first"), CHANGES.values(), ids=CHANGES)
def test_a_planned_stop_leaves_traffic_and_waits_even_through_a_restart(manifest, first):
    simulation = running(model())
    before, served = uids(simulation), in_traffic(simulation)

    after(edited(simulation, manifest), 6).restart()
    after(simulation, 3.9)

    assert served - in_traffic(simulation) == first
    assert before.items() <= uids(simulation).items(), "workers too stay until the drain is over"
    now = uids(after(simulation, 0.1))
    stopped = {name for name in before if now.get(name) != before[name]}
    assert stopped == first | {name[:-1] + "1" for name in first if "-a-" in name}


@pytest.mark.parametrize("manifest", [each for each, _ in CHANGES.values()], ids=CHANGES)
def test_a_change_that_is_undone_in_mid_drain_restarts_nothing(manifest):
    simulation = running(model())
    before, served = uids(simulation), in_traffic(simulation)
    after(edited(simulation, manifest), 5)

    simulation.server.apply(model())
    simulation.settle()

    assert (uids(simulation), in_traffic(simulation)) == (before, served)


def test_with_no_route_and_no_drain_hook_nothing_waits():
    simulation = running(model(plugins=()))
    before = uids(simulation)

    assert set(uids(edited(simulation, model("v2", plugins=()))).values()).isdisjoint(before.values())


def test_a_unit_that_has_failed_is_not_waited_for():
    simulation = running(model())
    after(edited(simulation, model(replicas=1)), 1)

    simulation.server.report("llm-0-a-1-1", "crashed")
    simulation.quiesce()

    assert "deletionTimestamp" in simulation.server.pods["llm-0-a-1-0"]["metadata"]
    assert "deletionTimestamp" not in simulation.server.pods["llm-1-a-1-0"]["metadata"]


@pytest.mark.parametrize("pod", ["llm-1-a-0-0", "llm-1-a-0-1", "llm-0-a-0-0"])
def test_a_missed_probe_cuts_no_drain_short_and_has_no_unit_stopped_without_one(pod):
    chain = [ROUTED, plugin("cool")]
    simulation = running(serving(role("a", workers=1), replicas=2, plugins=chain))
    simulation.hooks = "hang"
    after(edited(simulation, serving(role("a", workers=1), plugins=chain)), 20)

    simulation.server.report(pod, "unready")
    simulation.quiesce()
    simulation.server.now += 50
    simulation.quiesce()

    assert not any("deletionTimestamp" in each["metadata"] for each in simulation.server.pods.values())


@pytest.mark.parametrize("edit", [{"groups": 1}, {"tag": "v2"}, {"replicas": 1}], ids=str)
@pytest.mark.parametrize(("unready_for", "is_drained"), [(1, True), (290, True), (310, False)])
def test_a_replica_that_missed_a_probe_shortly_before_its_stop_is_drained(edit, unready_for, is_drained):
    def only_a(tag="v1", groups=2, replicas=2):
        return serving(role("a", replicas, pod=template(tag)), replicas=groups, plugins=[ROUTED])

    simulation = running(only_a())
    busy = ["llm-0-a-0-0", "llm-0-a-1-0"][: 1 if "replicas" in edit else 2]
    for name in busy:
        simulation.server.report(name, "unready")
    simulation.quiesce()
    simulation.restart()
    simulation.server.now += unready_for
    simulation.quiesce()

    simulation.server.apply(only_a(**edit))

    assert (f"delete Pod {busy[0]}" in simulation.quiesce()) != is_drained
    simulation.server.now += 10
    assert (f"delete Pod {busy[0]}" in simulation.quiesce()) == is_drained


def behind_router(tag="v1", also=(), groups=2, **spec):
    chain = [ROUTED | {"scope": {"roles": ["router"]}}, *also]
    return serving(role("router"), role("engine", pod=template(tag)), replicas=groups, plugins=chain, **spec)


@pytest.mark.parametrize(
    ("both", "edit"),
    [
        ({}, {"tag": "v2"}),
        ({"also": [plugin("in-place-update")]}, {"tag": "v2"}),
        ({"also": [plugin("role-rollout", maxUnavailableGroups=1)], "rolloutStrategy": BY_ROLE}, {"tag": "v2"}),
        ({}, {"annotations": {names.role_restarted_at("engine"): RESTART}}),
    ],
    ids=["by-group", "in-place", "by-role", "role-restart"],
)
def test_a_router_is_in_traffic_only_while_its_engine_is(both, edit):
    simulation, seen = running(behind_router(**both)), set()
    simulation.server.apply(behind_router(**both, **edit))

    # Engines take longer to start than routers, so each is held back for a step.
    for step in range(40):
        engines = {uid(pod) for name, pod in simulation.server.pods.items() if "engine" in name}
        simulation.stuck = engines if step % 2 else set()
        simulation.run_nodes()
        simulation.quiesce()
        simulation.server.now += 5
        routers, engines = ({name[4] for name in in_traffic(simulation) if of in name} for of in ("router", "engine"))
        assert routers == engines != set()
        seen.add("".join(sorted(routers)))

    assert seen == {"0", "1", "01"} and not simulation.activity()


def test_routers_stay_in_traffic_when_no_group_is_whole():
    simulation = running(behind_router())
    for number, routers in ((0, {"llm-1-router-0-0"}), (1, {"llm-0-router-0-0", "llm-1-router-0-0"})):
        simulation.server.report(f"llm-{number}-engine-0-0", "unready")
        simulation.quiesce()
        assert {name for name in in_traffic(simulation) if "router" in name} == routers


def test_a_pod_that_is_stuck_terminating_with_its_label_holds_up_no_drain():
    simulation = running(model(groups=1))
    simulation.server.delete(POD, "llm-0-a-0-0")
    simulation.server.apply(model(groups=0))
    simulation.quiesce()

    simulation.server.now += 10

    assert "delete Pod llm-0-b-0-0" in simulation.quiesce()


def test_a_lost_record_cuts_no_drain_short():
    simulation = running(model())
    after(edited(simulation, model(groups=1)), 1)

    simulation.server.remove(CONFIG_MAP, "llm-kthena-record")

    assert group(1) <= uids(after(simulation, 9)).keys()


def test_a_stop_keeps_the_partition_when_groups_finish_draining_one_by_one():
    spec = {"groups": 3, "rolloutStrategy": rolling(partition=1)}
    simulation = running(model(**spec))
    simulation.server.apply(model("v2", **spec))
    simulation.settle()
    simulation.server.report("llm-0-b-0-0", "crashed")

    for manifest in (model("v2", annotations={names.STOP: "true"}, **spec), model("v2", **spec)):
        simulation.server.apply(manifest)
        simulation.settle()

    assert [image(simulation.server.pods[f"llm-{n}-a-0-0"]) for n in range(3)] == ["v1", "v2", "v2"]


def test_the_steering_plugins_drain_time_rules_a_stop_too():
    chain = [ROUTED, plugin("progressive-rollout", drainSeconds=120)]
    simulation = running(model(plugins=chain))

    edited(simulation, model(plugins=chain, annotations={names.STOP: "true"}))

    assert uids(after(simulation, 119)) and not uids(after(simulation, 1))


class ShapingCool(Cool):
    @hookimpl
    def on_pod_create(self, pod):
        pod["metadata"]["annotations"]["cooled"] = "yes"


def test_a_plugin_that_shapes_pods_drains_them_in_the_rollout_that_removes_it(monkeypatch):
    monkeypatch.setattr(cluster, "REGISTRY", Registry({"cool": ShapingCool}))
    simulation = running(model(plugins=[plugin("cool")]))
    before = set(uids(simulation).values())

    edited(simulation, model(plugins=()))

    assert simulation.warmed == before and before.isdisjoint(uids(simulation).values())


def test_a_group_whose_ready_hooks_must_run_again_is_taken_back_all_the_same():
    spec = {"groups": 3, "plugins": [ROUTED, plugin("warm"), plugin("cool")]}
    simulation = running(model(**spec))
    after(edited(simulation, model("v2", **spec)), 1)

    simulation.server.report("llm-0-a-1-0", "unready")
    simulation.quiesce()

    assert group(1) | group(2) <= in_traffic(simulation)


def test_a_draining_group_goes_back_into_traffic_when_another_fails():
    simulation = running(model(groups=3))
    kept = uids(after(edited(simulation, model("v2", groups=3)), 1))["llm-2-b-0-0"]

    simulation.server.report("llm-0-b-0-0", "unready")
    simulation.quiesce()

    assert group(1) | group(2) <= in_traffic(simulation) and uids(simulation)["llm-2-b-0-0"] == kept


def test_workers_that_take_requests_get_the_serving_label_and_are_drained():
    pod = template() | {"metadata": {"labels": {Label.TAKES_REQUESTS: "true"}}}
    simulation = running(serving(role(workers=1, pod=pod), role("b", workers=1), plugins=[ROUTED]))
    assert in_traffic(simulation) == {"llm-0-server-0-0", "llm-0-server-0-1", "llm-0-b-0-0"}

    edited(simulation, serving(role(workers=1, pod=pod), role("b", workers=1), plugins=[ROUTED], replicas=0))

    assert in_traffic(simulation) == set() and len(simulation.server.pods) == 4


class SlowGateway(Plugin):
    routes_traffic = True
    reads = (CONFIG_MAP,)

    @hookimpl
    def drain_traffic(self, ctx):
        assert [each.serving for each in ctx.groups] == [True, False]
        return Drain(seconds=5, waiting=None if ctx.cluster.get(CONFIG_MAP, "accepted") else "the new weights")


@pytest.mark.parametrize(("accepts_after", "leaves_after"), [(12, 12), (None, 30)])
def test_the_clock_starts_once_the_route_is_accepted_or_after_a_bound(monkeypatch, accepts_after, leaves_after):
    monkeypatch.setattr(cluster, "REGISTRY", Registry({"slow": SlowGateway}))
    simulation = running(model(plugins=[plugin("slow")]))

    after(edited(simulation, model(groups=1, plugins=[plugin("slow")])), leaves_after - 1)
    assert group(1) <= in_traffic(simulation)
    if accepts_after:
        simulation.server.put(CONFIG_MAP, {"metadata": {"name": "accepted"}})

    assert in_traffic(after(simulation, 1)) == group(0)
    assert group(1) <= uids(after(simulation, 4.9)).keys()
    assert group(1).isdisjoint(uids(after(simulation, 0.1)))


def test_no_group_leaves_traffic_before_its_replacement_is_seen_in_it():
    surge = rolling(maxSurge=1, maxUnavailable=0)
    simulation = running(serving(plugins=[ROUTED], rolloutStrategy=surge))
    simulation.server.apply(serving(role(pod=template("v2")), plugins=[ROUTED], rolloutStrategy=surge))
    simulation.quiesce()
    simulation.run_nodes()
    simulation.caches.deliver()

    simulation.reconcile(["ok", "refused"])

    assert in_traffic(simulation) == {"llm-0-server-0-0"}
    simulation.quiesce()
    assert in_traffic(simulation) == {"llm-1-server-0-0"}


@pytest.mark.parametrize(("cap", "limit"), [(3600, 100), (40, 40)])
@pytest.mark.parametrize("calls", ["hang", "fail"])
def test_a_hook_holds_a_unit_for_its_limit_under_the_operators_cap(monkeypatch, calls, cap, limit):
    choices = {"cool": OperatorChoices(max_drain_seconds=cap)}
    monkeypatch.setattr(cluster, "REGISTRY", Registry(CLASSES | {"warm": Warm, "cool": Cool}, choices=choices))
    chain = [ROUTED, plugin("cool")]
    simulation = running(model(plugins=chain))
    simulation.hooks = calls

    after(after(edited(simulation, model(groups=1, plugins=chain)), 10), limit - 0.1)

    assert group(1) <= uids(simulation).keys()
    assert group(1).isdisjoint(uids(after(simulation, 0.1)))


def test_a_refused_deletion_does_not_start_the_drain_again():
    simulation = Simulation()
    edited(simulation, serving(plugins=[ROUTED]))
    edited(simulation, serving(plugins=[ROUTED], replicas=0)).server.now += 10

    simulation.reconcile(["ok", "refused", "refused"])
    assert "deletionTimestamp" not in simulation.server.pods["llm-0-server-0-0"]["metadata"]

    assert after(simulation, 0).server.objects[POD] == {}
