import pytest

from kthena.k8s.kinds import CONFIG_MAP
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.coscheduling import POD_GROUP
from tests.support.site import POD_GROUP as VOLCANO_POD_GROUP
from tests.support.specs import plugin, role, serving, template

SCHEDULER = "scheduler-plugins-scheduler"
MEMBER = "scheduling.x-k8s.io/pod-group"


def manifest(*roles, group=None, more=(), **config):
    return serving(*roles, group=group, schedulerName=SCHEDULER, plugins=[plugin("coscheduling", **config), *more])


def test_a_group_gets_a_pod_group_and_its_pods_the_label():
    roles, group = (role("prefill", workers=1), role("decode", 3)), {"gangPolicy": {"minRoleReplicas": {"decode": 2}}}

    rendered = check_contract(manifest(*roles, group=group, more=[plugin("gpu-shaping")], scheduleTimeoutSeconds=90))

    (pod_group,) = rendered.of_kind("PodGroup")
    assert (pod_group["apiVersion"], pod_group["metadata"]["name"]) == ("scheduling.x-k8s.io/v1alpha1", "llm-0")
    assert pod_group["spec"] == {"minMember": 4, "minResources": {"nvidia.com/gpu": "4"}, "scheduleTimeoutSeconds": 90}
    assert [pod["metadata"]["labels"][MEMBER] for pod in rendered.pods] == ["llm-0"] * 5


def test_a_gang_of_no_required_pod_is_still_valid():
    rendered = render(manifest(group={"gangPolicy": {"minRoleReplicas": {"server": 0}}}))

    assert rendered.get("PodGroup", "llm-0")["spec"] == {"minMember": 1, "minResources": {}}


def test_what_would_silently_not_be_a_gang_is_refused():
    with pytest.raises(Rejected, match=r"spec.schedulerName: is volcano, which ignores"):
        render(serving(plugins=[plugin("coscheduling")]))
    with pytest.raises(Rejected, match=r"roles\[1\].entryTemplate.spec.priorityClassName: is high, but .* is unset"):
        render(manifest(role("a"), role("b", pod=template(pod={"priorityClassName": "high"}))))
    with pytest.raises(Rejected, match=r"install the CRD podgroups.scheduling.x-k8s.io"):
        render(manifest(), absent=[POD_GROUP])
    with pytest.raises(Rejected, match=r"config.scheduleTimeoutSeconds: must be greater than or equal to 1"):
        render(manifest(scheduleTimeoutSeconds=0))


def test_switching_strategy_or_scheduler_leaves_nothing_stale(site):
    def gangs_become(volcano=(), coscheduling=(), kueue=()):
        def found():
            rosters = [name for name in site.names(CONFIG_MAP) if name.endswith("-kueue")]
            return site.names(VOLCANO_POD_GROUP), site.names(POD_GROUP), rosters

        wanted = list(volcano), list(coscheduling), list(kueue)
        site.until(lambda: found() == wanted, f"the gangs to be {wanted}")

    def two(manifest, **spec):
        return manifest | {"spec": manifest["spec"] | {"replicas": 2} | spec}

    site.up(two(serving()))
    gangs_become(volcano=["llm-0", "llm-1"])

    # A group that has not rolled yet keeps the gang of its own revision.
    site.apply(two(manifest(), rolloutStrategy={"rollingUpdateConfiguration": {"partition": 1}}))
    gangs_become(volcano=["llm-0"], coscheduling=["llm-1"])

    site.up(two(manifest()))
    gangs_become(coscheduling=["llm-0", "llm-1"])
    pods = site.uids()
    site.up(two(manifest(scheduleTimeoutSeconds=30)))
    site.until(lambda: site.get(POD_GROUP, "llm-1")["spec"].get("scheduleTimeoutSeconds") == 30, "the timeout")
    assert site.uids() == pods

    site.up(two(serving(plugins=[plugin("kueue", queue="team-a")])))
    gangs_become(kueue=["llm-0-kueue", "llm-1-kueue"])
    assert not any(MEMBER in pod["metadata"]["labels"] for pod in site.pods().values())

    site.up(two(serving()))
    gangs_become(volcano=["llm-0", "llm-1"])

    site.up(two(serving(schedulerName="default-scheduler")))
    gangs_become()
