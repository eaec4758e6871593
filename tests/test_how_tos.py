"""The examples of docs/sglang.md and docs/weights.md, on a real API server."""

import yaml

from kthena import MODEL_SERVING, POD, SERVICE, Label, container
from kthena.testing import check_contract
from plugins_builtin.autoscaler.role_scale import ROLE_SCALE
from plugins_builtin.volume_claims import CLAIM
from tests.support.programs import PROJECT


def bring_up(site, name):
    """With the default scheduler, as the sandbox has no other."""
    documents = list(yaml.safe_load_all((PROJECT / "examples" / name).read_text()))
    for each in documents:
        if each["kind"] == MODEL_SERVING.kind:
            check_contract(each)
            each["spec"]["schedulerName"] = "default-scheduler"
            site.up(each)
        else:
            site.apply(each)
    return documents


def test_each_sglang_router_finds_the_engines_of_its_group_as_they_scale(site):
    def found(group, flag):
        arguments = container(site.pods("sglang")[f"{group}-router-0-0"])["args"]
        terms = arguments[arguments.index(flag) + 1 :][:3]
        labels = dict(term.replace("$(GROUP)", group).split("=") for term in terms)
        assert labels[Label.GROUP_NAME] == group
        return len(site.list(POD, labels))

    bring_up(site, "sglang.yaml")
    behind_the_route = site.list(POD, site.get(SERVICE, "sglang-kthena-workload-svc")["spec"]["selector"])
    assert [each["metadata"]["name"] for each in behind_the_route] == ["sglang-0-router-0-0", "sglang-1-router-0-0"]

    site.patch(ROLE_SCALE, "sglang-decode", {"spec": {"replicas": 12}}, "scale")

    assert "decode gets 8 replicas, not 12" in site.condition("ScalingWithinBounds", False, name="sglang")["message"]
    site.until(lambda: len(site.pods("sglang")) == 12, "the new replicas", "sglang")
    assert [found("sglang-1", flag) for flag in ("--prefill-selector", "--decode-selector")] == [1, 4]


def test_the_ways_to_keep_weights_come_up(site):
    documents = bring_up(site, "weights.yaml")

    assert [len(site.pods(each["metadata"]["name"])) for each in documents] == [2, 2, 2]
    assert {each["metadata"]["name"]: each["status"]["phase"] for each in site.list(CLAIM)} == {
        f"weights-on-claims-{group}-server-0-0": "Bound" for group in (0, 1)
    }
