import pytest

from kthena.k8s.kinds import POD
from kthena.testing import Rejected, check_contract, render
from tests.support.specs import BY_ROLE, plugin, role, serving, template

PREFIX = "kueue.x-k8s.io/"


def manifest(*roles, **more):
    return serving(*roles, plugins=[plugin("kueue", queue="team-a")], **more)


def workloads(pods):
    """Each Workload's pods, checked as Kueue would: they agree on a count, and there are no more than that."""
    found = {}
    for pod in pods:
        found.setdefault(pod["metadata"]["labels"][PREFIX + "pod-group-name"], []).append(pod["metadata"])
    for members in found.values():
        assert {each["annotations"][PREFIX + "pod-group-total-count"] for each in members} == {str(len(members))}
    return {name: len(members) for name, members in found.items()}


def test_each_group_is_one_serving_pod_group_and_volcano_stays_out():
    queued = plugin("kueue", queue="team-a", priorityClass="urgent")

    rendered = check_contract(serving(role("prefill", workers=1), role("decode", 2), replicas=2, plugins=[queued]))

    assert workloads(rendered.pods) == {"llm-0": 4, "llm-1": 4}
    metadata = rendered.pods[0]["metadata"]
    assert {key.removeprefix(PREFIX): value for key, value in metadata["labels"].items() if PREFIX in key} == {
        "queue-name": "team-a", "priority-class": "urgent", "pod-group-name": "llm-0", "managed": "true"
    }  # fmt: skip
    assert {key.removeprefix(PREFIX): value for key, value in metadata["annotations"].items()} == {
        "pod-group-total-count": "4", "pod-group-serving": "true", "pod-suspending-parent": "kthena"
    }  # fmt: skip
    assert not rendered.of_kind("PodGroup")


def test_replicas_beyond_the_gangs_minimum_wait_for_quota_by_themselves():
    roles, group = (role("prefill"), role("decode", 2, 1)), {"gangPolicy": {"minRoleReplicas": {"decode": 1}}}

    assert workloads(render(manifest(*roles, group=group)).pods) == {"llm-0": 3, "llm-0-decode-1": 2}


def test_replicas_that_roll_by_themselves_hold_their_own_quota():
    rendered = render(manifest(role("prefill"), role("decode", workers=1), rolloutStrategy=BY_ROLE))

    assert workloads(rendered.pods) == {"llm-0-prefill-0": 1, "llm-0-decode-0": 2}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (plugin("kueue"), r"config.queue: is required"),
        (plugin("kueue", queue="team a"), r"config.queue: must be a label value"),
        (plugin("kueue", {"target": "Entry"}, queue="a"), r"scope.target: cannot be set"),
    ],
)
def test_bad_config_is_named(entry, message):
    with pytest.raises(Rejected, match=message):
        render(serving(plugins=[entry]))


def test_no_workload_ever_gets_more_pods_than_it_was_made_for(site):
    def up(replicas, image="app:v1", **more):
        site.up(manifest(role("prefill"), role("decode", replicas, 1, template(image)), **more))
        site.until(lambda: len(site.pods()) == 1 + 2 * replicas, "the pods that were scaled away to go")
        return site.pods()

    def workload_of(pod):
        return pod["metadata"]["labels"][PREFIX + "pod-group-name"]

    assert workloads(up(2).values()) == {"llm-0": 5}
    founders = site.uids()

    assert workloads(up(3).values()) == {"llm-0": 5, "llm-0-decode-2": 2}
    assert founders.items() <= site.uids().items()

    site.delete(POD, "llm-0-decode-0-1")
    site.until(lambda: site.uids().get("llm-0-decode-0-1") not in (None, founders["llm-0-decode-0-1"]), "the rebuild")
    assert workloads(up(3).values()) == {"llm-0": 5, "llm-0-decode-2": 2}

    site.apply(manifest(role("prefill"), role("decode", 1, 1)))
    assert "keeps 2 decode replicas where 1 would do" in site.condition("RolesScaled", False)["message"]
    site.until(lambda: len(site.pods()) == 5, "the replica with its own Workload to go")
    assert workloads(site.pods().values()) == {"llm-0": 5}

    assert workloads(up(2, "app:v2").values()) == {"llm-0": 5}

    rolled = up(2, "app:v3", rolloutStrategy=BY_ROLE)
    assert {workload_of(pod) for pod in rolled.values()} == {"llm-0", "llm-0-decode-0", "llm-0-decode-1"}
