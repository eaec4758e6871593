"""Recovery from failures that a real kubelet reports."""

import pytest

from kthena import MODEL_SERVING, find_condition
from tests.e2e.real_site import STAY, passes, pod_of, shell, until_told
from tests.support.specs import role, serving

ENTRY, WORKER, BYSTANDER = "llm-0-decode-0-0", "llm-0-decode-0-1", "llm-0-prefill-0-0"


def with_worker(worker, grace=0):
    decode = role("decode", workers=1, pod=pod_of()) | {"workerTemplate": worker}
    return serving(role("prefill", pod=pod_of()), decode, group={"restartGracePeriodSeconds": grace})


def is_rebuilt(site, before):
    """Waits for new pods in the worker's replica, and checks that the other role was left alone."""
    site.until(lambda: len(site.uids().items() - before.items()) == 2, "the rebuild")
    return site.uids()[BYSTANDER] == before[BYSTANDER]


def test_a_crash_rebuilds_its_replica_and_leaves_the_evidence(site):
    last_words = "trap 'echo out of memory > /dev/termination-log' EXIT; "
    site.up(with_worker(pod_of(shell(last_words + until_told(3)))))
    before = site.uids()

    site.touch(WORKER, "/tmp/exit")

    assert is_rebuilt(site, before) and site.available()
    evidence = f"pod {WORKER} on node real-node: container main exited with code 3 (Error): out of memory"
    assert site.event("PodFailed")["message"].endswith(evidence)


def test_a_failing_init_container_is_named_and_rebuilt_until_it_works(site):
    flag = {"name": "flag", "configMap": {"name": "fixed", "optional": True}}
    fetch = shell("test -e /flag/yes || exit 2", "fetch", volumeMounts=[{"name": "flag", "mountPath": "/flag"}])
    site.apply(with_worker(pod_of(initContainers=[fetch], volumes=[flag]), grace=3))

    message = site.condition("PodsHealthy", False, "InitContainerFailed")["message"]
    assert f"pod {WORKER}: container fetch exited with code 2" in message
    assert is_rebuilt(site, site.uids())

    site.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "fixed"}, "data": {"yes": ""}})
    assert site.available() and site.condition("PodsHealthy", True)


def test_a_sidecar_that_restarts_while_the_model_loads_costs_no_pod(site):
    loading = shell(readinessProbe=passes("test -e /tmp/loaded"))
    sidecar = shell(until_told(1), "proxy", restartPolicy="Always")
    site.apply(with_worker(pod_of(loading, initContainers=[sidecar]), grace=600))
    site.until(lambda: site.container_status(WORKER).get("started"), "the worker to run")
    before = site.uids()

    site.touch(WORKER, "/tmp/exit", "proxy")
    restarted = {"restartCount": 1, "ready": True}.items()
    site.until(lambda: restarted <= site.container_status(WORKER, "proxy").items(), "the sidecar's restart")
    site.settled()
    assert find_condition(site.get(), "PodsHealthy")["reason"] in ("NoPodInTrouble", "ProbeFailing")
    # With no grace left, a pod that still counted as failing would go at once.
    site.patch(MODEL_SERVING, "llm", {"spec": {"template": {"restartGracePeriodSeconds": 0}}})
    site.seen()
    site.run_in(WORKER, "touch /tmp/loaded")

    assert site.available() and site.uids() == before and not site.events("PodFailed")


@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_sidecar_that_keeps_exiting_is_named_and_rebuilt(site, exit_code):
    told = {"name": "told", "emptyDir": {}}
    mounts = [{"name": "told", "mountPath": "/tmp"}]
    sidecar = shell(until_told(exit_code), "proxy", restartPolicy="Always", volumeMounts=mounts)
    site.up(with_worker(pod_of(shell(volumeMounts=mounts), initContainers=[sidecar], volumes=[told]), grace=3))
    before = site.uids()

    site.touch(WORKER, "/tmp/exit")

    message = site.condition("PodsHealthy", False, "ContainerFailed")["message"]
    assert f"container proxy exited with code {exit_code}" in message
    assert is_rebuilt(site, before) and site.available()


def test_a_liveness_kill_rebuilds_the_replica_although_the_container_exits_cleanly(site):
    alive = passes("test ! -e /tmp/hung", failureThreshold=1)
    site.up(with_worker(pod_of(shell(STAY, livenessProbe=alive, readinessProbe=passes("true", initialDelaySeconds=2)))))
    before = site.uids()

    site.touch(WORKER, "/tmp/hung")

    assert is_rebuilt(site, before) and site.available()
    assert "container main exited with code 0 (Completed)" in site.event("PodFailed")["message"]
    [kill] = site.until(lambda: [each for each in site.record().failures if each.reason == "LivenessProbeFailed"])
    assert f"pod {WORKER}: container main was killed by its liveness probe" in kill.message


def test_the_status_names_a_missing_volume_and_a_wrong_probe_and_a_crashs_log_outlives_its_pod(site):
    mounted = shell(volumeMounts=[{"name": "config", "mountPath": "/config"}])
    models = {
        "mount": pod_of(mounted, volumes=[{"name": "config", "configMap": {"name": "absent"}}]),
        "probe": pod_of(shell(readinessProbe={"tcpSocket": {"port": 81}, "periodSeconds": 1})),
        "crash": pod_of(shell("echo 'CUDA error: no kernel image'; exit 1")),
    }
    for name, pod in models.items():
        site.apply(serving(role(pod=pod), name=name))

    assert 'configmap "absent" not found' in site.condition("PodsHealthy", False, "FailedMount", "mount")["message"]
    assert (
        ":81: connect: connection refused" in site.condition("PodsHealthy", False, "ProbeFailing", "probe")["message"]
    )
    first = site.until(lambda: site.record("crash").failures[1:] and site.record("crash").failures[0], name="crash")
    assert (first.log, first.node) == ("CUDA error: no kernel image", "real-node")
    assert first.uid not in site.uids("crash").values()
    assert "CUDA error: no kernel image" in site.kthena("status", "crash").stdout


def test_a_bad_image_stops_the_rollout_at_one_group_and_going_back_repairs_it(site):
    def version(**image):
        return serving(role(pod=pod_of(shell(**image))), replicas=2)

    site.up(version())
    before, history = site.uids(), site.history()

    site.apply(version(image="127.0.0.1:1/none:v1"))
    message = site.condition("PodsHealthy", False, "ImagePullBackOff")["message"]
    assert "pod llm-1-server-0-0 cannot pull the image 127.0.0.1:1/none:v1" in message
    site.until(lambda: "ImagePullBackOff" in str(site.container_status("llm-1-server-0-0")), "the kubelet's back-off")
    assert history.created() == {"llm-1-server-0-0": 1}

    site.up(version())
    assert site.uids()["llm-0-server-0-0"] == before["llm-0-server-0-0"] and history.fewest_ready(1) == 1
