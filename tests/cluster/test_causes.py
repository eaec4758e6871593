"""What the status says of pods in trouble, and `kubectl get` of a release that has failed."""

from kthena import find_condition
from kthena.api import names
from kthena.k8s.kinds import EVENT, POD
from tests.support.programs import kubectl
from tests.support.specs import role, rolling, serving, template

NAME = "llm-0-server-0-0"


def tell(site, pod, reason, message, kind="Warning", field=""):
    """Writes an event as Kubernetes' own components do."""
    metadata = site.bound(pod)["metadata"]
    about = {"kind": "Pod", "name": pod, "namespace": site.namespace, "uid": metadata["uid"], "fieldPath": field}
    event = {"involvedObject": about, "type": kind, "reason": reason, "message": message}
    site.api.create({"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": pod}} | event, site.namespace)


def columns(site):
    """STATE and REASON, by the short name."""
    head, row = kubectl(site.box, "get", "msv", "llm", "-n", site.namespace).splitlines()
    shown = dict(zip(head.split(), row.split(), strict=True))
    return shown["READY"], shown["STATE"], shown["REASON"]


def test_a_release_that_cannot_pull_its_image_is_ready_and_stalled_and_a_dead_node_is_named_from_events(site):
    def version(image):
        deadline = {names.PROGRESS_DEADLINE: "3"}
        strategy = rolling(maxUnavailable=0, maxSurge=1)
        return serving(role(pod=template(image)), replicas=2, rolloutStrategy=strategy, annotations=deadline)

    # It runs beside the rollout, since events are read only when a pod has been unready for a while.
    site.up(serving(name="lost"))
    site.set_ready("lost-0-server-0-0", False)
    tell(site, "lost-0-server-0-0", "NodeNotReady", "Node is not ready")

    site.up(version("app:v1"))
    site.condition("Reconciling", False, "Settled")
    assert columns(site) == ("True", "Settled", "Ready")

    site.apply(version("missing:v2"))
    site.condition("PodsHealthy", False, "ImagePullBackOff")
    message = site.condition("Stalled", True, "ProgressDeadlineExceeded")["message"]
    assert "cannot pull the image missing:v2" in message and site.event("ProgressDeadlineExceeded")
    assert columns(site)[1:] == ("Stalled", "ProgressDeadlineExceeded")
    assert find_condition(site.get(), "Reconciling")["status"] == "False"

    site.up(version("app:v1"))
    site.condition("Stalled", False)

    node = site.get(POD, "lost-0-server-0-0")["spec"]["nodeName"]
    message = site.condition("PodsHealthy", False, "NodeNotReady", name="lost")["message"]
    assert message == f"pod lost-0-server-0-0: its node {node} is not ready"
    site.set_ready("lost-0-server-0-0")
    site.condition("PodsHealthy", True, name="lost")
    assert site.count("list", EVENT) <= 3


def test_a_liveness_kill_is_named_in_the_history_and_log_text_stays_out_of_the_controllers_log(site):
    site.up(serving())
    tell(site, NAME, "Unhealthy", "Liveness probe failed: timeout", field="spec.containers{main}")
    tell(
        site,
        NAME,
        "Killing",
        "Container main failed liveness probe, will be restarted",
        "Normal",
        "spec.containers{main}",
    )

    site.crash(NAME, exit_code=137, message="prompt: my private question")

    [failure] = site.until(lambda: [each for each in site.record().failures if each.reason == "LivenessProbeFailed"])
    assert failure.message.endswith("container main was killed by its liveness probe (Liveness probe failed: timeout)")
    assert failure.log == "prompt: my private question" and "private" in site.event("PodFailed")["message"]
    assert "private question" not in site.box.controller.output() + str(site.status())
