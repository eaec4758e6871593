import pytest

from kthena import Kind, find_condition
from kthena.install.manifests import NAME
from kthena.k8s.kinds import CRD
from kthena.sandbox.stub_crds import stand_in_crds
from kthena.testing import Rejected, check_contract, render
from plugins_builtin import volcano_gang
from tests.support.data import needs_data, real_crd
from tests.support.site import POD_GROUP
from tests.support.specs import plugin, role, serving, template

LABEL = "modelserving.volcano.sh/"
QUEUE = "scheduling.volcano.sh/queue-name"
GROUP = "scheduling.k8s.io/group-name"
TOPOLOGY = {"groupPolicy": {"highestTierName": "spine"}, "rolePolicy": {"mode": "soft", "highestTierAllowed": 1}}
QUEUES = volcano_gang.QUEUE
CLUSTER_ROLE = Kind("rbac.authorization.k8s.io/v1", "ClusterRole", "clusterroles", namespaced=False)
NO_ROOM = {"type": "Unschedulable", "status": "True", "reason": "NotEnoughResources"}
PASS_ON = plugin("volcano-gang", passPriorityClass=True)


def two_roles(**more):
    group = {"gangPolicy": {"minRoleReplicas": {"decode": 2}}, "networkTopology": TOPOLOGY}
    return serving(role("prefill", workers=1), role("decode", replicas=3, workers=2), group=group, **more)


def spec_of(manifest, **how):
    return check_contract(manifest, **how).get("PodGroup", "llm-0")["spec"]


def of_class(name, priority):
    return role(name, pod=template(pod={"priorityClassName": priority} if priority else {}))


def test_the_pod_group_and_its_pods():
    rendered = check_contract(two_roles(annotations={QUEUE: "team-a"}, plugins=[plugin("gpu-shaping", count=2)]))

    pod_group = rendered.get("PodGroup", "llm-0")
    assert pod_group["metadata"]["annotations"][GROUP] == "llm-0"
    assert pod_group["spec"] == {
        "minMember": 8,
        "minResources": {"nvidia.com/gpu": "16"},
        "queue": "team-a",
        "networkTopology": {"mode": "hard", "highestTierName": "spine"},
        "subGroupPolicy": [
            {
                "name": name,
                "labelSelector": {"matchLabels": {LABEL + "name": "llm", LABEL + "role": name}},
                "matchLabelKeys": [LABEL + "role-id"],
                "subGroupSize": size,
                "minSubGroups": minimum,
                "networkTopology": TOPOLOGY["rolePolicy"],
            }
            for name, size, minimum in (("prefill", 2, 1), ("decode", 3, 2))
        ],
    }
    annotations = rendered.get("Pod", "llm-0-decode-2-1")["metadata"]["annotations"]
    assert annotations == {GROUP: "llm-0", "volcano.sh/task-spec": "decode-2"}


def test_min_resources_are_what_the_scheduler_would_reserve_after_plugins():
    def init(name, cpu, **more):
        return {"name": name, "image": "a", "resources": {"requests": {"cpu": cpu, "memory": "1Gi"}}, **more}

    pod = template(
        resources={"requests": {"cpu": "1"}, "limits": {"cpu": "9", "ephemeral-storage": "5G"}},
        pod={
            "initContainers": [init("sidecar", "250m", restartPolicy="Always"), init("download", "4")],
            "overhead": {"cpu": "100m"},
        },
    )

    spec = spec_of(serving(role(workers=1, pod=pod), plugins=[plugin("gpu-shaping", count=4, memoryPerGpu="2Gi")]))

    assert spec["minResources"] == {"cpu": "8700m", "memory": "18Gi", "ephemeral-storage": "10G", "nvidia.com/gpu": "8"}


def test_another_scheduler_or_no_crd_means_no_gang():
    for rendered in (render(serving(schedulerName="default-scheduler")), render(serving(), absent=[POD_GROUP])):
        assert not rendered.of_kind("PodGroup") and "annotations" not in rendered.pods[0]["metadata"]


def test_fields_that_an_older_schema_lacks_are_left_out_and_reported():
    (old,) = stand_in_crds([POD_GROUP])
    fields = {"networkTopology": {"properties": {"mode": {}, "highestTierAllowed": {}}}}
    old["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = {"properties": {"spec": {"properties": fields}}}

    rendered = render(two_roles(), objects=[old])

    spec = rendered.get("PodGroup", "llm-0")["spec"]
    assert spec == {"minMember": 8, "minResources": {}, "queue": "default"}
    by_number = {"mode": "soft", "highestTierAllowed": 2}
    numbered = serving(group={"networkTopology": {"groupPolicy": by_number}})
    assert spec_of(numbered, objects=[old])["networkTopology"] == by_number
    message = find_condition({"status": rendered.status}, "TopologyApplied")["message"]
    assert "networkTopology.groupPolicy or networkTopology.rolePolicy" in message
    assert find_condition({"status": render(two_roles()).status}, "TopologyApplied") is None


def test_the_priority_class_is_passed_on_only_when_asked():
    roles = of_class("router", None), of_class("decode", "high")

    assert "priorityClassName" not in spec_of(serving(*roles))
    assert spec_of(serving(*roles, plugins=[PASS_ON]))["priorityClassName"] == "high"
    with pytest.raises(Rejected, match=r"roles\[2\].entryTemplate.spec.priorityClassName: is low, but .* is high"):
        render(serving(*roles, of_class("batch", "low"), plugins=[PASS_ON]))


def test_edits_reach_the_pod_group_in_place_and_it_comes_back_when_deleted(site):
    priority = site.api.create(
        {
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": {"name": site.namespace},
            "value": 1,
        }
    )
    site.cleanup.callback(site.api.delete, site.api.kind_of(priority), site.namespace)
    server = of_class("server", site.namespace)
    site.up(serving(server, group={"networkTopology": TOPOLOGY}))
    pods, first = site.uids(), site.get(POD_GROUP, "llm-0")

    def spec_becomes(**wanted):
        def matches():
            found = site.get(POD_GROUP, "llm-0")
            return found and all(found["spec"].get(key) == value for key, value in wanted.items()) and found

        return site.until(matches, f"the PodGroup to have {wanted}")

    site.annotate(QUEUE, "team-a")
    spec_becomes(queue="team-a")
    site.annotate(QUEUE, "")
    site.up(serving(server, plugins=[PASS_ON]))
    edited = spec_becomes(queue="default", networkTopology=None, priorityClassName=site.namespace)
    assert edited["metadata"]["uid"] == first["metadata"]["uid"]
    assert "networkTopology" not in edited["spec"]["subGroupPolicy"][0]
    site.delete(POD_GROUP, "llm-0")
    spec_becomes(minMember=1)
    assert site.uids() == pods


def test_volcanos_reason_is_shown_until_it_has_placed_the_gang(site):
    site.apply(serving(role(pod=template(behaviour="manual")), replicas=2))
    site.until(lambda: len(site.pods()) == 2, "the pods")
    unschedulable = {
        "type": "Unschedulable",
        "status": "True",
        "reason": "NotEnoughResources",
        "message": "queue resource quota insufficient",
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }
    scheduled = {"type": "Scheduled", "status": "True", "lastTransitionTime": "2026-01-01T00:00:05Z"}

    def report(name, phase, *conditions):
        site.patch(POD_GROUP, name, {"status": {"phase": phase, "conditions": conditions}}, "status")

    def shows(message):
        site.until(lambda: (find_condition(site.get(), "GangScheduled") or {}).get("message") == message, message)

    report("llm-0", "Pending", unschedulable)
    report("llm-1", "Pending", unschedulable)
    shows("PodGroup llm-0 (and 1 more): queue resource quota insufficient")
    site.condition("GangScheduled", False, "NotEnoughResources")
    report("llm-0", "Inqueue", unschedulable, scheduled)
    shows("PodGroup llm-1: queue resource quota insufficient")
    report("llm-1", "Running", unschedulable)
    shows(None)


def make_queue(site, name, state):
    site.api.apply({"apiVersion": QUEUES.api_version, "kind": QUEUES.kind, "metadata": {"name": name}})
    site.cleanup.callback(site.api.delete, QUEUES, name)
    site.api.patch(QUEUES, name, {"status": {"state": state}}, None, "status")


def until_nothing_is_said(site):
    site.until(lambda: find_condition(site.get(), "GangScheduled") is None, "GangScheduled to go")


def test_a_missing_or_closed_queue_is_named_while_a_group_waits(site):
    queue = site.namespace
    site.apply(serving(role(pod=template("unready")), annotations={QUEUE: queue}))

    message = site.condition("GangScheduled", False, "QueueNotFound")["message"]
    assert message == f"PodGroup llm-0: its queue '{queue}' does not exist, so Volcano ignores it"
    make_queue(site, queue, "Closing")
    assert "is Closing" in site.condition("GangScheduled", False, "QueueClosed")["message"]
    site.patch(POD_GROUP, "llm-0", {"status": {"phase": "Running"}}, "status")
    until_nothing_is_said(site)

    # Volcano leaves the status of a PodGroup with no queue as it was.
    site.annotate(QUEUE, "mistyped")
    site.condition("GangScheduled", False, "QueueNotFound")
    site.set_ready("llm-0-server-0-0")
    until_nothing_is_said(site)


def test_the_default_queue_is_never_missing_but_can_be_closed(site):
    site.apply(serving(role(pod=template("unready"))))
    site.until(site.pods, "the pod")

    site.patch(POD_GROUP, "llm-0", {"status": {"phase": "Pending", "conditions": [NO_ROOM]}}, "status")

    site.condition("GangScheduled", False, "NotEnoughResources")
    make_queue(site, "default", "Closed")
    site.condition("GangScheduled", False, "QueueClosed")


def test_a_crd_that_is_absent_and_arrives_later_restarts_nothing(site):
    """The Queue's CRD is tried here too, since each test that removes a CRD costs seconds."""
    site.remove_crd(POD_GROUP)
    site.remove_crd(QUEUES)
    site.up(serving())
    before = site.uids()
    assert GROUP not in site.pods()["llm-0-server-0-0"]["metadata"].get("annotations", {})

    site.use_crd(stand_in_crds([POD_GROUP])[0])

    site.until(lambda: site.get(POD_GROUP, "llm-0"), "the running group's PodGroup")
    site.up(serving(replicas=2))
    assert site.pods()["llm-1-server-0-0"]["metadata"]["annotations"][GROUP] == "llm-1"
    assert before.items() <= site.uids().items()
    only_the_hint_is_lost(site, "no-crd")

    rules = site.api.get(CLUSTER_ROLE, NAME)["rules"]
    site.cleanup.callback(site.api.patch, CLUSTER_ROLE, NAME, {"rules": rules})
    site.api.patch(CLUSTER_ROLE, NAME, {"rules": [rule for rule in rules if rule["resources"] != ["queues"]]})
    site.use_crd(stand_in_crds([QUEUES])[0])
    site.until(lambda: is_refused_queues(site), "a list of Queues to be refused")
    only_the_hint_is_lost(site, "no-right")


def is_refused_queues(site):
    lists = (each for each in site.box.controller_requests() if "/queues" in each["requestURI"])
    return any(each.get("responseStatus", {}).get("code") == 403 for each in lists)


def only_the_hint_is_lost(site, name):
    site.apply(serving(role(pod=template("unready")), name=name, annotations={QUEUE: "mistyped"}))
    site.until(lambda: site.get(POD_GROUP, f"{name}-0"), "its PodGroup", name)
    site.patch(POD_GROUP, f"{name}-0", {"status": {"phase": "Pending", "conditions": [NO_ROOM]}}, "status")

    site.condition("GangScheduled", False, "NotEnoughResources", name)
    site.condition("Ready", False, "Progressing", name)
    site.condition("Reconciled", True, name=name)


@needs_data
def test_both_real_schemas_accept_it_and_an_upgrade_is_noticed(site):
    site.use_crd(real_crd("volcano-podgroup-1.13"))
    site.up(two_roles(plugins=[plugin("gpu-shaping")]))
    before, old = site.uids(), site.get(POD_GROUP, "llm-0")["spec"]
    assert (old["minMember"], old["minResources"]) == (8, {"nvidia.com/gpu": "8"})
    assert {"subGroupPolicy", "minTaskMember"}.isdisjoint(old)
    site.condition("TopologyApplied", False, "UnsupportedByVolcano")

    site.api.patch(CRD, POD_GROUP.resource, {"spec": real_crd("volcano-podgroup")["spec"]})

    site.until(lambda: "subGroupPolicy" in site.get(POD_GROUP, "llm-0")["spec"], "the new fields")
    assert site.get(POD_GROUP, "llm-0")["spec"] == spec_of(two_roles(plugins=[plugin("gpu-shaping")]))
    site.until(lambda: find_condition(site.get(), "TopologyApplied") is None, "the condition to go")
    assert site.uids() == before
