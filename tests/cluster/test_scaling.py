"""Bring-up, scaling and status on a real API server."""

import subprocess

from kthena import MODEL_SERVING, Label
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from tests.support.site import POD_GROUP, QUOTA, SERVICE
from tests.support.specs import role, serving, template

COST = "controller.kubernetes.io/pod-deletion-cost"


def test_a_group_comes_up_with_its_companions_status_and_events(site):
    up = site.up(serving(role("prefill", workers=1), role("decode", replicas=2)))

    assert list(site.pods()) == ["llm-0-decode-0-0", "llm-0-decode-1-0", "llm-0-prefill-0-0", "llm-0-prefill-0-1"]
    assert site.names(SERVICE) == ["llm-0-prefill-0-0"]
    assert site.get(POD_GROUP, "llm-0")["spec"]["minMember"] == 4
    status = up["status"]
    assert site.names(CONTROLLER_REVISION) == [f"llm-{status['updateRevision']}"]
    assert (status["currentRevision"], status["currentReplicas"]) == (status["updateRevision"], 1)
    assert site.condition("Available", True)["reason"] == "AllGroupsReady"
    site.until(lambda: len(site.events("RoleRunning")) == len(site.events("RoleCreating")) == 3, "the events")
    assert {event["source"]["component"] for event in site.events()} == {"modelserving-controller"}


def test_the_revision_and_the_gang_exist_before_the_first_pod(site):
    site.up(serving(role(workers=1)))

    created = [each["objectRef"]["resource"] for each in site.requests() if each["verb"] == "create"]
    assert [resource for resource in created if resource != "events"] == [
        *("controllerrevisions", "configmaps", "podgroups", "pods", "pods", "services")
    ]


def test_kubectl_scales_waits_and_shows_readiness(site):
    site.apply(serving(role("idle", replicas=0), role("server", workers=1)))

    def kubectl(*arguments):
        command = [site.box.kubectl, "--kubeconfig", site.box.kubeconfig, "-n", site.namespace, *arguments]
        return subprocess.run(
            [*command, f"--cache-dir={site.box.folder}"], capture_output=True, text=True, check=True
        ).stdout

    kubectl("wait", "--for=condition=Ready", "modelserving/llm")
    kubectl("scale", "modelserving/llm", "--replicas=2")
    site.condition("Reconciling", False)

    header, row = (line.split() for line in kubectl("get", "modelservings").splitlines())
    assert dict(zip(header[:6], row[:6], strict=True)) == {
        "NAME": "llm", "REPLICAS": "2", "AVAILABLE": "2", "UPDATED": "2", "READY": "True", "STATE": "Settled"
    }  # fmt: skip
    selector = kubectl("get", "modelserving/llm", "--subresource=scale", "-o", "jsonpath={.status.selector}")
    assert kubectl("get", "pods", "-l", selector, "-o", "name").split() == [
        "pod/llm-0-server-0-0",
        "pod/llm-1-server-0-0",
    ]


def test_raising_role_replicas_and_then_groups_restarts_nothing(site):
    site.up(serving(role(workers=1)))
    before = site.uids()

    site.up(serving(role(replicas=2, workers=1)))
    site.up(serving(role(replicas=2, workers=1), replicas=2))

    assert len(site.uids()) == 8 and before.items() <= site.uids().items()
    assert [each["spec"]["minMember"] for each in site.list(POD_GROUP)] == [4, 4]
    assert len(site.list(CONTROLLER_REVISION)) == 1


def test_losing_readiness_lowers_available_replicas_and_restarts_nothing(site):
    site.up(serving(role(workers=1), replicas=2))
    before = site.uids()

    site.set_ready("llm-1-server-0-1", False)

    assert site.condition("Available", False)["message"] == "Not ready: group llm-1"
    assert site.status()["availableReplicas"] == 1
    site.set_ready("llm-1-server-0-1")
    site.available()
    assert site.uids() == before


def test_zero_replicas_at_creation_gets_a_full_status(site):
    status = site.up(serving(replicas=0))["status"]

    assert [status[key] for key in ("replicas", "availableReplicas", "updatedReplicas", "currentReplicas")] == [0] * 4
    assert status["updateRevision"] == status["currentRevision"] and status["labelSelector"]
    assert site.condition("Available", True) and site.condition("Ready", True)


def test_quick_edits_to_three_zero_and_three_end_with_three_whole_groups(site):
    site.up(serving(role(workers=1), replicas=3))

    site.scale(0)
    site.seen()
    site.scale(3)
    site.scale(0)
    site.scale(3)
    site.available()

    assert len(site.pods()) == 6 and site.groups() == [0, 1, 2]
    assert len(site.names(SERVICE)) == len(site.names(POD_GROUP)) == 3


def test_scale_down_goes_by_readiness_then_cost_then_ordinal_and_leaves_stable_gaps(site):
    site.up(serving(replicas=5))
    site.patch(POD, "llm-0-server-0-0", {"metadata": {"annotations": {COST: "100"}}})
    site.patch(POD, "llm-2-server-0-0", {"metadata": {"annotations": {COST: "-5"}}})
    site.set_ready("llm-0-server-0-0", False)
    site.condition("Available", False)

    left = []
    for replicas in (4, 3, 2, 3):
        site.scale(replicas)
        site.available()
        left.append(site.groups())

    assert left == [[1, 2, 3, 4], [1, 3, 4], [1, 3], [0, 1, 3]]
    assert site.names(POD_GROUP) == ["llm-0", "llm-1", "llm-3"]


def test_role_scale_down_removes_the_cheapest_replica_and_its_service(site):
    site.up(serving(role(replicas=3, workers=1)))
    site.patch(POD, "llm-0-server-0-1", {"metadata": {"annotations": {COST: "-1"}}})
    site.settled()

    site.up(serving(role(replicas=2, workers=1)))

    site.until(lambda: len(site.pods()) == 4 and site.names(SERVICE) == ["llm-0-server-1-0", "llm-0-server-2-0"])
    assert site.event("RoleDeleting")["message"] == "Role server/server-0 in ServingGroup llm-0 is now Deleting"


def test_a_group_that_is_still_terminating_counts_toward_the_surplus(site):
    site.up(serving(role(pod=template(behaviour="stuck")), replicas=3))
    site.scale(2)
    site.seen()

    site.set_ready("llm-0-server-0-0", False)
    site.settled()

    assert [name for name, pod in site.pods().items() if "deletionTimestamp" in pod["metadata"]] == ["llm-2-server-0-0"]
    assert site.status()["replicas"] == 3


def test_a_pod_with_our_labels_but_not_our_owner_is_never_counted_or_deleted(site):
    def impostor(name):
        labels = {Label.NAME: "llm", Label.GROUP_NAME: "llm-1", Label.ROLE: "server", Label.ROLE_ID: "server-0"}
        return site.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, **template()}
        )

    impostors = [impostor("stranger"), impostor("llm-1-server-0-0")]
    site.apply(serving(replicas=3))

    assert (
        "Pod llm-1-server-0-0 exists and is not this ModelServing's"
        in site.condition("Reconciled", False, "NameTaken")["message"]
    )
    site.until(lambda: site.status()["availableReplicas"] == 2)
    site.scale(0)
    site.available()
    assert site.uids() == {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in impostors}
    assert not any("deletionTimestamp" in pod["metadata"] for pod in site.pods().values())


def test_recreating_a_model_serving_at_once_gives_a_full_set_of_new_children(site):
    manifest = serving(role(workers=1), replicas=2)
    site.up(manifest)

    site.delete(MODEL_SERVING, "llm")
    uid = site.apply(manifest)["metadata"]["uid"]
    site.available()

    def owners(kind):
        return [each["metadata"]["ownerReferences"][0]["uid"] for each in site.list(kind, {Label.NAME: "llm"})]

    expected = {POD: 4, SERVICE: 2, POD_GROUP: 2, CONTROLLER_REVISION: 1, CONFIG_MAP: 1}
    site.until(lambda: all(owners(kind) == [uid] * count for kind, count in expected.items()), "the new children")


def test_deleted_companions_come_back(site):
    site.up(serving(role(workers=1)))
    before = site.uids()

    site.delete(SERVICE, "llm-0-server-0-0")
    site.delete(POD_GROUP, "llm-0")

    site.until(lambda: site.names(SERVICE) and site.names(POD_GROUP), "the companions")
    assert site.uids() == before


def test_a_settled_model_serving_causes_no_request_when_its_pods_are_touched(site):
    site.up(serving(role("prefill", workers=1), role("decode"), replicas=2))

    assert site.requests_after_touching_pods() == []


def test_a_quota_refusal_is_reported_cheaply_and_the_unit_is_completed_in_place(site):
    site.limit_pods(1)

    site.apply(serving(role(workers=2), replicas=20))

    message = site.condition("Reconciled", False, "CreateRefused")["message"]
    assert "llm-0-server-0-" in message and "exceeded quota" in message
    assert sum(each["responseStatus"]["code"] == 403 for each in site.requests()) < 15
    first = site.uids()
    site.delete(QUOTA, "pods")
    site.scale(2)
    site.available()
    assert len(first) == 1 and first.items() <= site.uids().items()
    site.condition("Reconciled", True)
