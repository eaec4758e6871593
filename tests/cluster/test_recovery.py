"""Recovery on a real API server. The back-off's times are in the planner's unit tests."""

import pytest

from kthena import Label
from kthena.api import names
from kthena.k8s.kinds import POD
from kthena.sandbox.pod_status import running_status
from tests.support.site import POD_GROUP, Site
from tests.support.specs import role, serving, template

ENTRY, WORKER = "llm-0-decode-0-0", "llm-0-decode-0-1"
MANUAL = template(behaviour="manual")


def two_roles(**spec):
    return serving(role("prefill"), role("decode", workers=1), replicas=2, **spec)


def replaced(site, before):
    """The names whose pods are new, once the ModelServing is whole again."""
    site.until(lambda: site.uids() != before, "a pod to be replaced")
    site.until(lambda: site.pods().keys() == before.keys() and site.uids() != before, "the pods to be back")
    site.settled()
    site.available()
    return sorted(name for name, uid in site.uids().items() if uid != before[name])


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("RoleRecreate", [ENTRY, WORKER]), ("ServingGroupRecreate", [ENTRY, WORKER, "llm-0-prefill-0-0"])],
)
def test_a_crash_rebuilds_what_the_policy_says_and_leaves_the_evidence_first(site, policy, expected):
    site.up(two_roles(recoveryPolicy=policy))
    before, gang = site.uids(), site.get(POD_GROUP, "llm-0")["metadata"]["uid"]
    node = site.get(POD, WORKER)["spec"]["nodeName"]

    site.crash(WORKER, exit_code=137, reason="OOMKilled", message="CUDA out of memory")

    assert replaced(site, before) == expected
    assert (site.get(POD_GROUP, "llm-0")["metadata"]["uid"] == gang) == (policy == "RoleRecreate")
    evidence = site.event("PodFailed")
    assert evidence["message"].endswith(
        f"pod {WORKER} on node {node}: container main exited with code 137 (OOMKilled): CUDA out of memory"
    )
    order = [each["objectRef"].get("name") for each in site.requests() if each["verb"] in ("create", "delete")]
    assert order.index(evidence["metadata"]["name"]) < len(order) - order[::-1].index(WORKER) - 1


def test_under_policy_none_a_restart_is_left_alone_and_a_deleted_or_finished_pod_alone_is_replaced(site):
    site.up(two_roles(recoveryPolicy="None"))
    before = site.uids()

    site.crash(WORKER)
    site.condition("PodsHealthy", False, "ContainerFailed")
    site.settled()
    assert site.uids() == before

    site.delete(POD, WORKER)
    assert replaced(site, before) == [WORKER]

    before = site.uids()
    site.set_status(ENTRY, {"phase": "Succeeded"})
    assert replaced(site, before) == [ENTRY]


def test_a_pod_that_recovers_within_the_grace_period_stays_and_one_that_does_not_goes(site):
    site.up(two_roles(group={"restartGracePeriodSeconds": 600}))
    before = site.uids()

    site.crash(WORKER)
    site.condition("Available", False)
    site.set_ready(WORKER)
    site.available()
    assert site.uids() == before

    site.crash(ENTRY)
    site.apply(two_roles(group={"restartGracePeriodSeconds": 1}))
    assert replaced(site, before) == [ENTRY, WORKER]


def test_old_restarts_are_no_failure_while_a_model_loads(site):
    pod = template(behaviour="manual", pod={"initContainers": [{"name": "fetch", "image": "fetch"}]})
    pod["spec"]["containers"].append({"name": "sidecar", "image": "proxy"})
    site.apply(serving(role("decode", 3, pod=pod)))
    exited = {"restartCount": 1, "lastState": {"terminated": {"exitCode": 1}}}

    def report(replica, key, index, *, ready):
        name = f"llm-0-decode-{replica}-0"
        status = running_status(site.bound(name), ready=ready)
        status[key][index] |= exited | {"ready": ready or (key, index) != ("containerStatuses", 0)}
        site.set_status(name, status)

    report(0, "initContainerStatuses", 0, ready=False)
    report(1, "containerStatuses", 1, ready=False)
    report(2, "containerStatuses", 0, ready=True)
    site.settled()
    before = site.uids()
    report(2, "containerStatuses", 0, ready=False)
    site.settled()

    assert site.uids() == before and not site.events("PodFailed")
    site.condition("PodsHealthy", True)


def test_a_restart_is_not_rebuilt_while_a_peer_is_still_pulling(site):
    site.apply(serving(role("decode", workers=1, pod=MANUAL)))
    site.set_status(WORKER, site.waiting(WORKER, "ContainerCreating"))
    before = site.uids()

    site.crash(ENTRY)
    site.settled()
    assert site.uids() == before

    site.set_ready(WORKER, False)
    site.until(lambda: len(site.uids().items() - before.items()) == 2, "the rebuild")


def test_each_cause_shows_with_the_pods_name_and_clears(site):
    pod = template(behaviour="manual", pod={"initContainers": [{"name": "fetch", "image": "fetch"}]})
    site.apply(serving(role("decode", pod=pod), group={"restartGracePeriodSeconds": 600}))
    failed_init = site.waiting(ENTRY, "PodInitializing") | {
        "initContainerStatuses": [
            running_status(site.bound(ENTRY))["initContainerStatuses"][0]
            | {"ready": False, "state": {"terminated": {"exitCode": 2}}}
        ]
    }
    causes = {
        "ImagePullBackOff": lambda: site.set_status(ENTRY, site.waiting(ENTRY, "ErrImagePull")),
        "InitContainerFailed": lambda: site.set_status(ENTRY, failed_init),
        "OOMKilled": lambda: site.crash(ENTRY, exit_code=137, reason="OOMKilled"),
    }

    for reason, bring_about in causes.items():
        bring_about()
        assert ENTRY in site.condition("PodsHealthy", False, reason)["message"]
        assert ENTRY in site.condition("Ready", False, reason)["message"] and ENTRY in site.event(reason)["message"]
    site.set_ready(ENTRY)
    assert site.condition("PodsHealthy", True) and site.condition("Ready", True)

    site.apply(serving(role(pod=template(resources={"limits": {"nvidia.com/gpu": 9}})), name="big"))
    message = site.condition("Ready", False, "Unschedulable", name="big")["message"]
    assert "big-0-server-0-0" in message and "Insufficient nvidia.com/gpu" in message


def test_a_dead_node_holds_no_peer_and_its_pod_is_reported_but_never_forced(site):
    stuck = template(behaviour="stuck", pod={"terminationGracePeriodSeconds": 1})
    site.up(serving(role("decode", workers=1) | {"workerTemplate": stuck}))
    before, node = site.uids(), site.get(POD, WORKER)["spec"]["nodeName"]
    site.patch(POD, WORKER, {"metadata": {"finalizers": ["example.com/hold"]}})

    site.delete(POD, WORKER)

    site.until(lambda: list(site.pods()) == [WORKER], "the peer to be released")
    message = site.condition("Reconciled", False, "StuckTerminating")["message"]
    assert f"Pod {WORKER} on node {node}" in message and "example.com/hold" in message
    site.patch(POD, WORKER, {"metadata": {"finalizers": None}})
    site.until(lambda: "--force" in site.condition("Reconciled", False)["message"], "the remedy")
    assert site.uids() == {WORKER: before[WORKER]}
    site.delete(POD, WORKER, gracePeriodSeconds=0)
    assert site.condition("Reconciled", True) and site.until(lambda: len(site.uids().items() - before.items()) == 2)


def test_a_pause_suspends_rollouts_and_recovery(site):
    site.up(two_roles())
    before = site.uids()
    site.kthena("rollout", "pause", "llm")
    site.seen()

    site.crash(WORKER)
    site.apply(serving(role("prefill", pod=template("app:v2")), role("decode", workers=1), replicas=2))
    site.settled()

    assert site.uids() == before and site.condition("Reconciled", True, "Paused")
    site.annotate(names.PAUSE, None)
    assert replaced(site, before) == sorted(before)


def test_what_happened_while_the_controller_was_down_is_caught_up_with(site):
    lost, unfinished, half_deleted = site, Site(site.box), Site(site.box)
    site.cleanup.callback(unfinished.close)
    site.cleanup.callback(half_deleted.close)
    lost.up(two_roles())
    unfinished.limit_pods(1)
    unfinished.apply(serving(role("decode", workers=1)))
    unfinished.condition("Reconciled", False, "CreateRefused")
    half_deleted.up(serving(role("decode", workers=1), replicas=2))
    before, survivor = lost.uids(), unfinished.uids()

    site.stop_controller(kill=True)
    lost.delete(POD, WORKER, gracePeriodSeconds=0)
    unfinished.limit_pods(2)
    half_deleted.scale(1)
    half_deleted.delete(POD, "llm-1-decode-0-0", gracePeriodSeconds=0)
    site.start_controller()

    assert replaced(lost, before) == [ENTRY, WORKER] and WORKER in lost.event("PodLost")["message"]
    unfinished.available()
    assert len(survivor) == 1 and survivor.items() < unfinished.uids().items()
    half_deleted.available()
    assert list(half_deleted.pods()) == [ENTRY, WORKER]


def test_a_pod_that_loses_our_label_gets_it_back_and_costs_no_restart(site):
    site.up(two_roles())
    before = site.uids()

    site.patch(POD, WORKER, {"metadata": {"labels": {Label.NAME: None}}})

    site.until(lambda: WORKER in site.pods(), "the label")
    site.settled()
    assert site.uids() == before


def test_a_status_that_no_kubelet_would_write_does_not_stop_the_simulated_nodes(site):
    site.apply(serving(role("decode", pod=MANUAL)))
    bare = {"name": "main", "image": "app:v1", "imageID": "", "ready": False, "restartCount": 0}
    site.bound(ENTRY)
    site.set_status(ENTRY, {"phase": "Running", "containerStatuses": [bare]})

    site.up(serving(role("decode")))

    assert site.status()["availableReplicas"] == 1
