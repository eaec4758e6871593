"""The budget, against the real eviction API and the real disruption controller."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPSConnection
from threading import Barrier
from types import SimpleNamespace

import pytest

from kthena import MODEL_SERVING, Label, ModelServing, find_condition
from kthena.api.names import PAUSE
from kthena.k8s.kinds import POD
from kthena.sandbox.control_plane import ADMIN
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.disruption_budget import BUDGET, DisruptionBudget
from tests.support.specs import plugin, role, rolling, serving, template

EVICTED, REFUSED = 201, 429
APART = {"labelSelector": {"matchLabels": {Label.NAME: "llm"}}, "topologyKey": "kubernetes.io/hostname"}


def manifest(replicas, image="app:v1", behaviour="manual", config=None, **spec):
    """Groups of an entry and a worker, each pod on a node of its own."""
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [APART]}}
    pod = template(image, behaviour=behaviour, pod={"affinity": affinity})
    plugins = [plugin("disruption-budget", **config or {})]
    return serving(role(workers=1, pod=pod), replicas=replicas, plugins=plugins, **spec)


def pods_of(*groups):
    return [f"llm-{group}-server-0-{worker}" for group in groups for worker in (0, 1)]


def start(site, *groups):
    for pod in pods_of(*groups):
        site.set_ready(pod)


def evict(site, pod, together=None):
    """One try. Our own client would wait and retry after a refusal."""
    plane = site.box.plane
    tls = ssl.create_default_context(cafile=plane.certificate)
    headers = {"Authorization": f"Bearer {plane.tokens[ADMIN]}", "Content-Type": "application/json"}
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    with closing(HTTPSConnection("127.0.0.1", plane.port, context=tls, timeout=30)) as connection:
        connection.connect()
        if together:
            together.wait(30)
        connection.request("POST", POD.path(site.namespace, pod) + "/eviction", json.dumps(body), headers)
        return connection.getresponse().status


def drain_all_at_once(site, pods):
    """The groups that lost a pod."""
    together = Barrier(len(pods))
    with ThreadPoolExecutor(len(pods)) as pool:
        answers = list(pool.map(lambda pod: evict(site, pod, together), pods))
    return {int(pod.split("-")[1]) for pod, answer in zip(pods, answers, strict=True) if answer == EVICTED}


def counted(site, *, healthy, needed):
    """Waits until a refusal would be the budget's own, and not one for a status that is out of date."""

    def current():
        budget = site.get(BUDGET, "llm") or {}
        status = budget.get("status", {})
        fresh = budget and status.get("observedGeneration") == budget["metadata"]["generation"]
        return fresh and (status["currentHealthy"], status["desiredHealthy"]) == (healthy, needed)

    site.until(current, f"the budget to count {healthy} healthy pods and need {needed}")


@pytest.mark.parametrize(
    ("replicas", "allowed", "min_available", "reason"),
    [
        (4, 1, 7, "BudgetPending"),
        (4, "60%", 6, "BudgetPending"),
        (4, "100%", 5, "BudgetPending"),
        (4, "20%", 8, "ZeroBudget"),
        (4, 0, 8, "ZeroBudget"),
        (1, 5, 2, "SingleGroup"),
    ],
)
def test_the_budget_spares_one_pod_for_each_group_that_may_go(replicas, allowed, min_available, reason):
    rendered = check_contract(manifest(replicas, behaviour=None, config={"maxUnavailable": allowed}))

    assert rendered.get("PodDisruptionBudget", "llm")["spec"]["minAvailable"] == min_available
    assert find_condition({"status": rendered.status}, "DisruptionAllowed")["reason"] == reason


@pytest.mark.parametrize(
    ("draining", "counted_pods", "min_available"),
    [
        pytest.param([False] * 3, 6, 5, id="settled"),
        pytest.param([False] * 3, 9, 8, id="pods that are about to be scaled away"),
        pytest.param([False] * 2, 4, 4, id="a group that a rollout has yet to add"),
        pytest.param([False, False, True], 6, 6, id="a group that is out of traffic"),
    ],
)
def test_healthy_pods_that_do_not_serve_allow_nothing_more(draining, counted_pods, min_available):
    ctx = SimpleNamespace(
        model_serving=ModelServing.model_validate(manifest(3)),
        groups=[SimpleNamespace(size=2, draining=each) for each in draining],
        plugins={},
        cluster=SimpleNamespace(get=lambda kind, name: {"status": {"expectedPods": counted_pods}}),
    )

    (budget,) = DisruptionBudget().serving_companions(ctx)

    assert budget["spec"]["minAvailable"] == min_available


def test_no_groups_need_no_budget():
    assert not render(manifest(0)).of_kind("PodDisruptionBudget")


@pytest.mark.parametrize("bad", [-1, "1", "101%", 0.5, True])
def test_a_bad_allowance_is_named(bad):
    with pytest.raises(Rejected, match=r"config.maxUnavailable: must be a number of groups"):
        render(manifest(2, config={"maxUnavailable": bad}))


def test_it_cannot_cover_part_of_a_group():
    with pytest.raises(Rejected, match=r"plugins\[0\].scope: cannot be set"):
        render(serving(plugins=[plugin("disruption-budget", {"target": "Entry"})]))


def test_concurrent_drains_of_every_node_take_only_the_groups_allowed(site):
    site.apply(manifest(4))
    start(site, 0, 1, 2, 3)
    site.condition("DisruptionAllowed", True, "WithinBudget")
    counted(site, healthy=8, needed=7)
    assert len({pod["spec"]["nodeName"] for pod in site.pods().values()}) == 8
    history, before = site.history(), site.uids()

    (down,) = drain_all_at_once(site, pods_of(0, 1, 2, 3))

    # Its other pod goes too, on a node that nobody drained, and nothing else may until both are back.
    counted(site, healthy=6, needed=7)
    site.condition("DisruptionAllowed", False, "BudgetSpent")
    site.until(lambda: len(site.uids().items() - before.items()) == 2, "the group to be rebuilt")
    entry, worker = pods_of(down)
    site.set_ready(entry)
    counted(site, healthy=7, needed=7)
    assert {evict(site, pod) for pod in pods_of(*{0, 1, 2, 3} - {down})} == {REFUSED}
    site.set_ready(worker)
    assert history.fewest_ready(2) == 3

    site.apply(manifest(4, config={"maxUnavailable": 2}))
    counted(site, healthy=8, needed=6)
    assert 1 <= len(drain_all_at_once(site, pods_of(0, 1, 2, 3)[1::2])) <= 2
    assert history.fewest_ready(2) >= 2


def test_a_drain_waits_for_a_rollout_and_a_rollout_for_a_drain(site):
    site.apply(manifest(3))
    start(site, 0, 1, 2)
    site.available()
    history = site.history()

    site.apply(manifest(3, "app:v2"))
    site.until(lambda: [site.images().get(pod) for pod in pods_of(2)] == ["app:v2"] * 2, "group 2 to be replaced")
    counted(site, healthy=4, needed=5)
    assert {evict(site, pod) for pod in pods_of(0, 1)} == {REFUSED}

    # The drain gets in between two steps of the rollout, which must then leave the third group alone.
    site.annotate(PAUSE, "true")
    site.seen()
    start(site, 2)
    counted(site, healthy=6, needed=5)
    site.until(lambda: site.status()["availableReplicas"] == 3, "the new group to be seen")
    assert evict(site, "llm-0-server-0-1") == EVICTED
    site.until(lambda: site.status()["availableReplicas"] == 2, "the eviction to be seen")
    site.annotate(PAUSE, None)
    site.until(lambda: [site.images().get(pod) for pod in pods_of(0)] == ["app:v2"] * 2, "group 0 to be replaced")
    assert site.images()["llm-1-server-0-0"] == "app:v1"
    assert history.fewest_ready(2) == 2


def test_a_surge_groups_pods_are_no_licence_to_evict_more(site):
    surging = rolling(maxSurge=1, maxUnavailable=0)
    site.apply(manifest(2, rolloutStrategy=surging))
    start(site, 0, 1)
    site.available()
    site.apply(manifest(2, "app:v2", rolloutStrategy=surging))
    site.until(lambda: len(site.pods()) == 6, "the surge group")
    site.annotate(PAUSE, "true")
    site.seen()
    start(site, 2)
    counted(site, healthy=6, needed=5)

    assert len(drain_all_at_once(site, pods_of(0, 1, 2))) == 1


def test_a_group_that_awaits_its_ready_hooks_counts_as_down(site, tmp_path):
    plugins = [plugin("disruption-budget"), plugin("gate", folder=str(tmp_path))]
    (tmp_path / "open").touch()
    site.up(serving(replicas=2, plugins=plugins))
    counted(site, healthy=2, needed=1)
    (tmp_path / "open").unlink()

    assert evict(site, "llm-0-server-0-0") == EVICTED

    counted(site, healthy=2, needed=2)
    assert evict(site, "llm-1-server-0-0") == REFUSED


def test_a_single_group_allows_none_and_says_so(site):
    site.up(manifest(2, behaviour=None))
    site.condition("DisruptionAllowed", True)

    site.up(manifest(1, behaviour=None))

    counted(site, healthy=2, needed=2)
    assert "allows no eviction" in site.condition("DisruptionAllowed", False, "SingleGroup")["message"]
    assert [evict(site, pod) for pod in pods_of(0)] == [REFUSED, REFUSED]
    assert site.condition("Ready", True)

    site.patch(MODEL_SERVING, "llm", {"spec": {"plugins": []}})
    site.until(lambda: not site.list(BUDGET), "the budget to go with its plugin")
    assert evict(site, "llm-0-server-0-0") == EVICTED
