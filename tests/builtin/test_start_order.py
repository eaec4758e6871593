import pytest

from kthena.k8s.kinds import POD
from kthena.testing import Rejected, check_contract, render
from tests.builtin.test_kueue import workloads
from tests.simulation.cluster import Simulation
from tests.simulation.scenarios import condition, each_state, running, uids
from tests.support.site import POD_GROUP
from tests.support.specs import BY_ROLE, plugin, role, serving, template
from tests.unit.command_line import diff

ROUTER_LAST = {"router": ["prefill", "decode"]}


def ordered(*more, pod=None, spec=None, **config):
    roles = role("router"), role("prefill", pod=pod), role("decode", workers=1, pod=pod)
    return serving(*roles, plugins=[plugin("start-order", **config), *more], **spec or {})


def waves(manifest, **how):
    """The pods that each move of the controller adds, and the cluster after it."""
    simulation, seen = Simulation(), set()
    simulation.server.apply(manifest)
    for _ in each_state(simulation, **how):
        if new := simulation.server.pods.keys() - seen:
            seen |= new
            yield sorted(name.removeprefix("llm-0-") for name in new), simulation


@pytest.mark.parametrize("restarting", [False, True])
def test_each_wave_starts_when_the_last_is_up_and_the_gang_never_waits_for_a_later_one(restarting):
    manifest = ordered(after=ROUTER_LAST, workersAfterEntry="Running")

    found = [
        (pods, simulation.server.objects[POD_GROUP]["llm-0"]["spec"]["minMember"])
        for pods, simulation in waves(manifest, restarting=restarting)
    ]

    assert found == [(["decode-0-0", "prefill-0-0"], 2), (["decode-0-1"], 3), (["router-0-0"], 4)]
    assert len(check_contract(manifest).pods) == 4


def test_a_kueue_workload_holds_only_pods_that_are_made_together():
    manifest = ordered(plugin("kueue", queue="a"), after=ROUTER_LAST, workersAfterEntry="Running")

    found = [workloads(simulation.server.pods.values()) for _, simulation in waves(manifest)]

    assert found[0] == {"llm-0": 2}
    assert found[-1] == {"llm-0": 2, "llm-0-decode-0-workers": 1, "llm-0-router-0": 1}


def test_a_kueue_group_that_began_with_no_order_does_not_wait_for_held_pods_after_losing_all():
    simulation = running(ordered(queue := plugin("kueue", queue="a"), after={"router": []}))
    simulation.server.apply(ordered(queue, after=ROUTER_LAST))
    simulation.settle()
    assert workloads(simulation.server.pods.values()) == {"llm-0": 4}

    for name in list(simulation.server.pods):
        simulation.server.remove(POD, name)
    simulation.settle()

    assert workloads(simulation.server.pods.values()) == {"llm-0": 3, "llm-0-router-0": 1}


@pytest.mark.parametrize(("needed", "has_worker"), [("Running", True), ("Ready", False)])
def test_an_entry_that_runs_but_is_not_ready_lets_workers_start_only_on_running(needed, has_worker):
    simulation = running(ordered(pod=template("bad"), workersAfterEntry=needed))

    assert ("llm-0-decode-0-1" in simulation.server.pods) == has_worker
    assert bool(condition(simulation, "RolesStarted")) != has_worker


def test_a_later_failure_of_a_dependency_restarts_nothing_else():
    simulation = running(ordered(after=ROUTER_LAST))
    before = uids(simulation)

    simulation.server.report("llm-0-prefill-0-0", "evicted")
    simulation.settle()

    assert {name for name, _ in uids(simulation).items() - before.items()} == {"llm-0-prefill-0-0"}


def test_a_role_that_is_turned_off_holds_nothing_back():
    manifest = serving(role("a"), role("b", 0), plugins=[plugin("start-order", after={"a": ["b"]})])

    assert list(running(manifest).server.pods) == ["llm-0-a-0-0"]


@pytest.mark.parametrize("strategy", [{}, {"rolloutStrategy": BY_ROLE}])
def test_a_rollout_ends_and_adding_the_plugin_replaces_nothing(strategy, tmp_path):
    old, new = (ordered(pod=template(tag), spec=strategy, after=ROUTER_LAST) for tag in ("v1", "v2"))
    simulation = running(old)

    simulation.server.apply(new)
    simulation.settle()

    assert simulation.status["updatedReplicas"] == simulation.status["availableReplicas"] == 1
    assert "no pod is replaced" in diff(tmp_path, old | {"spec": old["spec"] | {"plugins": []}}, old).out


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (ordered(after={"router": ["router"]}), "has a cycle, .*: router after router"),
        (ordered(plugin("start-order", after={"decode": ["router"]}), after=ROUTER_LAST), "has a cycle"),
        (ordered(after={"router": ["decoder"]}), r"plugins\[0\].config.after.router: 'decoder' names no role"),
        (ordered(plugin("start-order", {"roles": ["decode"]}, after=ROUTER_LAST)), "has no effect"),
        (ordered(workersAfterEntry="Up"), "config.workersAfterEntry"),
    ],
)
def test_bad_config_is_named(manifest, message):
    with pytest.raises(Rejected, match=message):
        render(manifest)


def test_the_status_says_what_a_role_waits_for_until_it_starts(site):
    site.apply(ordered(pod=template(behaviour="manual"), after=ROUTER_LAST))
    assert "llm-0 waits for prefill and decode to serve" in site.condition("RolesStarted", False)["message"]
    site.set_ready("llm-0-prefill-0-0")
    site.until(lambda: "waits for decode to serve" in site.condition("RolesStarted", False)["message"], "the message")
    assert "waits for decode to serve" in site.kthena("status", "llm").stdout
    assert site.get(POD, "llm-0-router-0-0") is None

    site.set_ready("llm-0-decode-0-0")
    site.set_ready("llm-0-decode-0-1")

    site.condition("Ready", True)
    assert site.get(POD_GROUP, "llm-0")["spec"]["minMember"] == 4
