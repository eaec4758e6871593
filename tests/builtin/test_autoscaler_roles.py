"""`autoscaler` with `scope.roles`."""

import random
from collections import Counter

import pytest

from kthena import MODEL_SERVING, Label
from kthena.api import names
from kthena.client.store import State
from kthena.k8s.kinds import CONFIG_MAP, EVENT, POD
from kthena.k8s.objects import merge_patch
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.autoscaler.health import HPA, SCALED_OBJECT
from plugins_builtin.autoscaler.role_scale import ROLE_SCALE
from tests.builtin.test_autoscaler import CPU, QUEUE, keda
from tests.simulation.cluster import Simulation, is_ready
from tests.simulation.oracle import is_labelled, place, uid
from tests.simulation.scenarios import condition, each_state, running, uids
from tests.support.hpa import MetricsApi, start_hpa_controller
from tests.support.site import POD_GROUP, image
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template
from tests.unit.command_line import kthena


def of(name, **config):
    return plugin("autoscaler", name and {"roles": [name]}, **{"maxReplicas": 12} | config)


def model(*chain, groups=2, tag="v1", decodes=1, **spec):
    roles = role("prefill"), role("decode", decodes, 1, template(tag))
    return serving(*roles, replicas=groups, plugins=list(chain), **spec)


def ask(simulation, count, name="decode"):
    scale = simulation.server.objects[ROLE_SCALE][f"llm-{name}"]
    simulation.server.put(ROLE_SCALE, scale | {"spec": {"replicas": count}})


def counts(simulation, name="decode"):
    """In each group, largest first."""
    replicas = {place(pod) for pod in simulation.server.pods.values() if place(pod)[1] == name}
    return sorted(Counter(group for group, _, _ in replicas).values(), reverse=True)


def selected(simulation, selector):
    wanted = dict(term.split("=") for term in selector.split(",")).items()
    return sorted(name for name, pod in simulation.server.pods.items() if wanted <= pod["metadata"]["labels"].items())


@pytest.mark.parametrize(("kind", "config"), [(HPA, {"metrics": [QUEUE]}), (SCALED_OBJECT, keda())])
def test_a_role_gets_a_scale_target_and_a_scaler_that_points_at_it(kind, config):
    rendered = check_contract(model(of("decode", **config)))

    target = {"apiVersion": ROLE_SCALE.api_version, "kind": "RoleScale", "name": "llm-decode"}
    assert rendered.get(kind.kind, "llm-decode")["spec"]["scaleTargetRef"] == target
    assert rendered.get("RoleScale", "llm-decode")["spec"] == {"replicas": 2}


def test_manifests_bring_the_crd_even_without_the_model_serving_crd():
    printed = kthena("manifests", "--image", "x", "--no-crd").out

    assert f"name: {ROLE_SCALE.resource}" in printed and printed.count("kind: CustomResourceDefinition") == 1


@pytest.mark.parametrize("seed", range(6))
def test_the_count_is_a_total_that_is_spread_evenly_and_restarts_no_survivor(seed):
    pick = random.Random(seed)
    groups = pick.randint(1, 4)
    simulation = running(model(of("decode"), plugin("routed"), groups=groups))

    for total in pick.sample(range(groups, 13), 5):
        before = uids(simulation).items()
        ask(simulation, total)
        for _ in each_state(simulation, restarting=seed % 2):
            pass

        now, status = uids(simulation).items(), simulation.server.objects[ROLE_SCALE]["llm-decode"]["status"]
        assert before <= now or now <= before
        assert counts(simulation)[0] - counts(simulation)[-1] <= 1 and counts(simulation, "prefill") == [1] * groups
        assert sum(counts(simulation)) == status["replicas"] == len(selected(simulation, status["selector"])) == total
        assert simulation.status["availableReplicas"] == groups


@pytest.mark.parametrize("strategy", [{}, {"rolloutStrategy": BY_ROLE}])
def test_the_count_survives_a_rollout_a_stop_and_an_invalid_spec(strategy):
    simulation = running(model(of("decode"), **strategy))
    ask(simulation, 5)

    for manifest, expected in (
        (model(of("decode"), tag="v2", **strategy), [3, 2]),
        (model(of("decode", maxReplicas="many"), tag="v2", **strategy), [3, 2]),
        (model(of("decode"), tag="v2", annotations={names.STOP: "true"}, **strategy), []),
        (model(of("decode"), tag="v2", **strategy), [3, 2]),
        (model(of("decode"), tag="v2", groups=3, **strategy), [2, 2, 1]),
    ):
        simulation.settle()
        simulation.server.apply(manifest)
        simulation.restart()
        simulation.settle()
        assert counts(simulation) == expected


def test_removing_the_plugin_returns_to_the_specs_count_through_a_drain():
    simulation = running(model(of("decode"), route := plugin("routed", drainSeconds=10)))
    ask(simulation, 5)
    simulation.settle()

    simulation.server.apply(model(route))
    simulation.run()
    assert counts(simulation) == [3, 2] and sum(map(is_labelled, simulation.server.pods.values())) == 4

    simulation.settle()
    assert counts(simulation) == [1, 1] and not simulation.server.objects[ROLE_SCALE]


@pytest.mark.parametrize(
    ("config", "spec", "asked", "total"),
    [
        ({}, {}, 0, 2),
        ({}, {"decodes": 3, "group": {"gangPolicy": {"minRoleReplicas": {"decode": 2}}}}, 1, 4),
        ({}, {}, 99, 12),
        ({"ratio": {"role": "prefill", "max": 2.5}}, {}, 9, 5),
        ({"ratio": {"role": "prefill", "min": 1.5}}, {}, 2, 3),
    ],
    ids=["one-in-each-group", "min-role-replicas", "max-replicas", "max-ratio", "min-ratio"],
)
def test_a_count_is_held_within_bounds_and_says_so(config, spec, asked, total):
    simulation = running(model(of("decode", **config), **spec))

    ask(simulation, asked)
    simulation.settle()

    assert sum(counts(simulation)) == total
    assert f"decode gets {total} replicas, not {asked}" in condition(simulation, "ScalingWithinBounds")["message"]


def test_a_count_never_makes_the_spec_invalid(site):
    # A tenth replica would make a pod's name too long, by the rule that goes by the counts.
    name = "n" * 50
    site.up(serving(role("decode"), plugins=[of("decode")], name=name))

    site.patch(ROLE_SCALE, f"{name}-decode", {"spec": {"replicas": 12}}, "scale")

    assert "decode gets 9 replicas, not 12" in site.condition("ScalingWithinBounds", False, name=name)["message"]
    site.until(lambda: len(site.uids(name)) == 9, "nine pods", name)
    site.condition("Ready", True, name=name)


@pytest.mark.parametrize("order", [1, -1])
def test_a_ratio_follows_the_other_role_whichever_entry_is_first(order):
    simulation = running(model(*[of("prefill"), of("decode", ratio={"role": "prefill", "min": 2})][::order]))

    ask(simulation, 3, "prefill")
    simulation.settle()

    assert (counts(simulation, "prefill"), counts(simulation)) == ([2, 1], [3, 3])


@pytest.mark.parametrize("order", [1, -1])
def test_adding_a_ratio_that_the_new_counts_meet_removes_no_replica(order):
    simulation = running(model(decodes=4))
    before = uids(simulation)

    chain = [of("decode", ratio={"role": "prefill", "max": 2}), of("prefill", minReplicas=4)][::order]
    simulation.server.apply(model(*chain, decodes=4))
    simulation.settle()

    assert counts(simulation) == [4, 4] and before.items() <= uids(simulation).items()


def test_with_no_groups_the_count_starts_at_one_groups():
    simulation = running(model(of("decode"), groups=0, decodes=3))

    simulation.server.apply(model(of("decode"), groups=1, decodes=3))
    simulation.settle()

    assert counts(simulation) == [3]


def test_a_group_keeps_its_replicas_until_a_new_groups_fit_and_says_so():
    simulation = running(model(of("decode"), groups=1, decodes=6))
    simulation.room = 0

    simulation.server.apply(model(of("decode"), groups=2))
    simulation.run()
    assert "llm-0 keeps 6 decode replicas where 3 would do" in condition(simulation, "RolesScaled")["message"]
    assert condition(simulation, "RolesScaled")["reason"] == "HandingOver" and "Reconciling" in simulation.activity()

    simulation.room = None
    simulation.settle()
    assert counts(simulation) == [3, 3] and not condition(simulation, "RolesScaled")


def kept(simulation):
    """By group, the decode replicas that are not being deleted."""
    pods = (pod for pod in simulation.server.pods.values() if "deletionTimestamp" not in pod["metadata"])
    return Counter(group for group, name, _ in set(map(place, pods)) if name == "decode")


def handing_over(tag):
    simulation = running(model(of("decode"), groups=1, decodes=6, rolloutStrategy=BY_ROLE))
    simulation.room = 0 if tag == "v1" else None
    before = uids(simulation)
    simulation.server.apply(model(of("decode"), groups=2, decodes=6, tag=tag, rolloutStrategy=BY_ROLE))
    simulation.run_for(100)
    return simulation, before


@pytest.mark.parametrize("pod", ["llm-0-prefill-0-0", "llm-0-decode-5-0"])
def test_a_missed_probe_ends_no_hand_over(pod):
    simulation, before = handing_over("v1")

    simulation.server.report(pod, "unready")
    simulation.quiesce()

    assert not any("deletionTimestamp" in each["metadata"] for each in simulation.server.pods.values())
    assert before.items() <= uids(simulation).items()


@pytest.mark.parametrize(("groups", "total"), [(3, 6), (2, 4)])
def test_a_further_scaling_beside_a_missed_probe_takes_no_replica_that_has_no_successor(groups, total):
    simulation, _ = handing_over("v1")
    simulation.server.report("llm-0-prefill-0-0", "unready")
    simulation.quiesce()

    simulation.server.apply(model(of("decode"), groups=groups, decodes=6, rolloutStrategy=BY_ROLE))
    ask(simulation, total)
    simulation.quiesce()

    assert kept(simulation)["llm-0"] == total


def start_loading(simulation, name):
    pod = simulation.server.pods[name]
    simulation.server.put(POD, pod | {"spec": pod["spec"] | {"nodeName": "node"}})
    simulation.server.report(name, "unready")


@pytest.mark.parametrize(("groups", "decodes"), [(1, 6), (2, 2), (3, 2), (2, 5)])
def test_a_missed_probe_ends_no_hand_over_to_a_group_that_is_still_loading(groups, decodes):
    simulation = running(model(of("decode"), groups=groups, decodes=decodes))
    before = uids(simulation)
    simulation.server.apply(model(of("decode"), groups=groups + 1, decodes=decodes))
    simulation.quiesce()
    for name in uids(simulation).keys() - before.keys():
        start_loading(simulation, name)
    simulation.quiesce()

    simulation.server.report(f"llm-{groups - 1}-prefill-0-0", "unready")
    simulation.quiesce()

    assert [kept(simulation)[f"llm-{each}"] for each in range(groups)] == [decodes] * groups
    assert condition(simulation, "RolesScaled")["reason"] == "HandingOver"


def test_a_group_that_a_rollout_replaces_goes_on_handing_over():
    simulation = running(model(of("decode"), groups=1, decodes=6))

    for tag in ("v1", "v2"):
        simulation.server.apply(model(of("decode"), decodes=6, tag=tag, rolloutStrategy=rolling(maxUnavailable=2)))
        for _ in range(20):
            simulation.quiesce()
            pods = simulation.server.pods.items()
            simulation.stuck = {
                uid(x) for name, x in pods if "llm-1" in name and "deletionTimestamp" not in x["metadata"]
            }
            simulation.run_nodes()

    assert kept(simulation)["llm-0"] == 6 and image(simulation.server.pods["llm-0-decode-5-0"]) == "v2"


def test_with_no_role_counted_finding_a_node_costs_no_write():
    simulation = Simulation()
    simulation.server.apply(model(groups=3))
    simulation.quiesce()

    for name in uids(simulation):
        start_loading(simulation, name)

    assert not any("ConfigMap" in each for each in simulation.quiesce())


def test_the_odd_replica_of_a_total_is_not_kept_for_a_broken_one_when_it_is_broken_too():
    simulation = running(model(of("decode"), decodes=3))
    ask(simulation, 5)
    simulation.settle()
    for name in ("llm-0-decode-0-0", "llm-1-decode-0-0"):
        simulation.server.report(name, "unready")
        simulation.stuck.add(uids(simulation)[name])

    ask(simulation, 4)
    simulation.run_for(30)

    assert kept(simulation) == {"llm-0": 2, "llm-1": 2}


def test_a_bad_image_costs_a_hand_over_no_more_than_the_roles_budget():
    simulation, before = handing_over("bad")

    assert {name.rpartition("-")[0] for name, _ in before.items() - uids(simulation).items()} == {"llm-0-decode-5"}


@pytest.mark.parametrize(("broken", "left"), [((0, 1), [2, 2]), ((0,), [4, 2])])
def test_a_scale_down_keeps_no_broken_replica_and_lets_sound_ones_stand_in(broken, left):
    simulation = running(model(of("decode"), decodes=4))
    for group in broken:
        simulation.server.report(name := f"llm-{group}-prefill-0-0", "unready")
        simulation.stuck.add(uids(simulation)[name])

    ask(simulation, 4)
    simulation.run_for(30)

    assert counts(simulation) == left


@pytest.mark.parametrize(("groups", "total"), [(2, 5), (3, 7), (3, 8)])
@pytest.mark.parametrize(
    ("also", "spec"),
    [([], {"rolloutStrategy": rolling(maxSurge=1, maxUnavailable=0)}), ([plugin("progressive-rollout")], {})],
)
def test_a_rollout_that_loses_no_capacity_keeps_an_uneven_total(also, spec, groups, total):
    simulation = running(model(of("decode"), *also, groups=groups, **spec))
    ask(simulation, total)
    simulation.settle()

    simulation.server.apply(model(of("decode"), *also, groups=groups, tag="v2", **spec))
    for _ in each_state(simulation):
        ready = [name for name, pod in simulation.server.pods.items() if is_ready(pod)]
        assert sum("decode" in name and name.endswith("-0") for name in ready) >= total

    assert sum(counts(simulation)) == total and simulation.status["updatedReplicas"] == groups


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_gang_does_not_wait_for_a_replica_that_does_not_fit(by_hand):
    def members():
        return simulation.server.objects[POD_GROUP]["llm-0"]["spec"]["minMember"]

    simulation = running(model(*[of("decode")] * (not by_hand), groups=1))
    simulation.room = 0

    simulation.server.apply(model(groups=1, decodes=2)) if by_hand else ask(simulation, 2)
    simulation.run()
    simulation.server.remove(POD, "llm-0-prefill-0-0")
    simulation.restart()
    simulation.run()
    assert (len(simulation.server.pods), members()) == (5, 3)

    simulation.room = None
    simulation.settle()
    # Replicas above the spec's count are never part of the gang.
    assert members() == (5 if by_hand else 3)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_scale_down_spares_the_workload_that_kueue_admitted(by_hand):
    chain = [*[of("decode")] * (not by_hand), plugin("kueue", queue="a")]
    simulation = running(model(*chain, groups=1, decodes=2))

    for count in (3, 1):
        simulation.server.apply(model(*chain, groups=1, decodes=count)) if by_hand else ask(simulation, count)
        simulation.settle()

    assert counts(simulation) == [2]
    assert "Workload llm-0 cannot shrink" in condition(simulation, "RolesScaled")["message"]
    assert not simulation.activity() and condition(simulation, "Reconciling")["reason"] == "ScaleDownHeld"


@pytest.mark.parametrize(("groups", "ready"), [(0, "True"), (1, "False")])
def test_a_roles_scaler_that_finds_no_pod_is_no_fault_at_zero_groups(groups, ready):
    simulation = Simulation()
    simulation.server.apply(model(of("decode", metrics=[CPU]), groups=groups))
    simulation.run()
    inactive = {"type": "ScalingActive", "status": "False", "reason": "FailedGetResourceMetric", "message": "no pods"}
    status = {"conditions": [{"type": "AbleToScale", "status": "True"}, inactive]}
    simulation.server.put(HPA, simulation.server.objects[HPA]["llm-decode"] | {"status": status})

    simulation.run_for(2000)

    assert (condition(simulation, "Ready")["status"], bool(simulation.activity())) == (ready, bool(groups))


@pytest.mark.parametrize("mishap", ["unlistable", "orphaned"])
def test_with_the_record_lost_and_no_count_to_read_the_replicas_that_run_are_kept(mishap):
    simulation = running(model(of("decode")))
    ask(simulation, 6)
    simulation.settle()
    before, server = uids(simulation), simulation.server

    server.remove(CONFIG_MAP, names.record_name("llm"))
    if mishap == "unlistable":
        server.unlistable = {ROLE_SCALE: State.FAILING}
    else:
        server.remove(MODEL_SERVING, "llm")
        for kind, found in [(kind, each) for kind, objects in server.objects.items() for each in objects.values()]:
            server.put(kind, merge_patch(found, {"metadata": {"ownerReferences": None}}))
        server.apply(model(of("decode")))
    simulation.restart()
    simulation.run()

    assert uids(simulation) == before and counts(simulation) == [3, 3]

    server.apply(model(of("decode"), groups=1))
    simulation.run()
    assert (counts(simulation), counts(simulation, "prefill")) == ([6], [1])


def test_with_the_record_lost_a_role_that_no_failing_entry_counts_follows_the_spec():
    chain = (of("decode"), of(None, metrics=[CPU]))
    simulation = running(model(*chain))
    ask(simulation, 6)
    simulation.settle()
    server = simulation.server

    server.remove(CONFIG_MAP, names.record_name("llm"))
    server.remove(POD, "llm-1-prefill-0-0")
    server.unlistable = {ROLE_SCALE: State.FAILING}
    simulation.restart()
    simulation.run()
    server.apply(model(*chain, groups=1))
    simulation.run()

    assert (counts(simulation), counts(simulation, "prefill")) == ([6], [1])


def test_the_groups_selector_finds_one_pod_in_each_group_and_none_of_an_autoscaled_role():
    simulation = running(model(of("prefill"), of(None, metrics=[CPU]), decodes=2))
    simulation.server.report("llm-1-decode-0-0", "unready")

    simulation.server.apply(model(of("prefill"), of(None, metrics=[CPU]), decodes=1))
    simulation.quiesce()
    simulation.settle()

    assert selected(simulation, simulation.status["labelSelector"]) == ["llm-0-decode-0-0", "llm-1-decode-1-0"]


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ([of("decode"), of("prefill"), of(None, metrics=[CPU])], "HPAs whose selectors find the same pod all stop"),
        ([of("decode"), of("decode", maxReplicas=3)], r"plugins\[1\].scope.roles: a second autoscaler of decode"),
        ([of(None, metrics=[CPU]), of(None, metrics=[QUEUE])], r"plugins\[1\].config: a second autoscaler"),
        ([of("decode", minReplicas=0, metrics=[QUEUE])], "a role cannot scale to 0"),
        ([of("decode", ratio={"role": "decoder", "min": 1})], "config.ratio.role: 'decoder' names no role"),
        ([of("decode", ratio={"role": "decode", "min": 1})], "decode has a ratio itself"),
        ([of("decode", ratio={"role": "prefill", "min": 2, "max": 1})], "min no higher than max"),
        ([of(None, metrics=[CPU], ratio={"role": "prefill", "min": 1})], "config.ratio: needs scope.roles"),
    ],
)
def test_bad_config_is_named(chain, message):
    with pytest.raises(Rejected, match=message):
        render(model(*chain))


@pytest.mark.last
def test_the_real_hpa_controller_makes_decode_follow_its_queue(site, tmp_path):
    def decodes(name):
        return len(site.list(POD, {Label.NAME: name, Label.ROLE: "decode", Label.ENTRY: "true"}))

    queue = {"metric": {"name": "waiting"}, "target": {"type": "AverageValue", "averageValue": "5"}}
    metrics = {"pods": {"type": "Pods", "pods": queue}, "external": {"type": "External", "external": queue}}
    api = MetricsApi(site, tmp_path, waiting=10)
    start_hpa_controller(site)
    for name, metric in metrics.items():
        scaler = of("decode", metrics=[metric], behavior={"scaleDown": {"stabilizationWindowSeconds": 2}})
        site.up(model(scaler, name=name))
    first, history = site.uids("pods") | site.uids("external"), site.history()

    for api.totals["waiting"], expected in ((25, 5), (15, 3), (10, 2)):
        site.until(lambda: set(map(decodes, metrics)) == {expected}, f"{expected} decode replicas", "pods")  # noqa: B023
        for name in metrics:
            site.condition("Ready", True, name=name)

    assert site.uids("pods") | site.uids("external") == first
    assert list(history.created().values()) == [1] * 12
    rescales = [each for each in site.list(EVENT) if each["reason"] == "SuccessfulRescale"]
    assert sorted(each["message"].partition(";")[0] for each in rescales) == [f"New size: {n}" for n in "223355"]
    assert [site.get(name=name)["metadata"]["generation"] for name in metrics] == [1, 1]
