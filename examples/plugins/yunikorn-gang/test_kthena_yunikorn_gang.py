import json
from pathlib import Path

import pytest
import yaml

from kthena.testing import Rejected, check_contract, render

EXAMPLE = Path(__file__).with_name("example.yaml")


def manifest(metadata=None, **spec):
    serving = yaml.safe_load(EXAMPLE.read_text())
    serving["metadata"] |= metadata or {}
    serving["spec"] |= spec
    return serving


def annotation(pod, key):
    return pod["metadata"]["annotations"].get(f"yunikorn.apache.org/{key}")


def applications(serving):
    return {pod["metadata"]["labels"]["applicationId"] for pod in check_contract(serving).pods}


def test_every_pod_describes_the_whole_gang():
    entry, worker = check_contract(EXAMPLE).pods[:2]

    assert [annotation(pod, "task-group-name") for pod in (entry, worker)] == ["server-entry", "server-worker"]
    for pod in (entry, worker):
        assert annotation(pod, "queue") == "root.inference"
        assert (
            annotation(pod, "schedulingPolicyParameters") == "placeholderTimeoutInSeconds=900 gangSchedulingStyle=Soft"
        )
        assert json.loads(annotation(pod, "task-groups")) == [
            {"name": "server-entry", "minMember": 1, "minResource": {"nvidia.com/gpu": "8"}},
            {"name": "server-worker", "minMember": 1, "minResource": {"nvidia.com/gpu": "8"}},
        ]


def test_the_gang_follows_the_minimums_and_the_placement():
    serving = manifest(replicas=1)
    template = serving["spec"]["template"]
    server = template["roles"][0]
    server["entryTemplate"]["spec"]["nodeSelector"] = {"pool": "h100"}
    template["roles"] = [server | {"replicas": 3, "workerReplicas": 2}, server | {"name": "spare"}]
    template["gangPolicy"] = {"minRoleReplicas": {"server": 2, "spare": 0}}

    spare = render(serving).get("Pod", "qwen-0-spare-0-0")

    groups = json.loads(annotation(spare, "task-groups"))
    assert [(each["name"], each["minMember"]) for each in groups] == [("server-entry", 2), ("server-worker", 4)]
    assert groups[0]["nodeSelector"] == {"pool": "h100"}
    assert annotation(spare, "task-group-name") is None


def test_each_group_is_an_application_of_its_own():
    others = (manifest({"namespace": "other"}), manifest({"name": "q" * 50}))

    assert len(applications(manifest()).union(*map(applications, others))) == 6


@pytest.mark.parametrize(("strategy", "is_new"), [("ServingGroupRollingUpdate", True), ("RoleRollingUpdate", False)])
def test_only_a_group_that_is_replaced_whole_reserves_again(strategy, is_new):
    old, new = (manifest(rolloutStrategy={"type": strategy}) for _ in range(2))
    new["spec"]["template"]["roles"][0]["entryTemplate"]["spec"]["containers"][0]["image"] = "engine:2"

    assert applications(old).isdisjoint(applications(new)) == is_new


def test_another_scheduler_is_refused():
    with pytest.raises(Rejected, match="schedulerName: must be yunikorn"):
        render(manifest(schedulerName="volcano"))
