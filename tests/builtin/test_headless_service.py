from kthena import Label, container
from kthena.k8s.kinds import POD
from kthena.testing import check_contract, render
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving, template


def services(manifest):
    return [each["metadata"]["name"] for each in render(manifest).of_kind("Service")]


def test_each_pods_entry_address_is_a_service_that_selects_its_entry_pod_alone():
    rendered = check_contract(serving(role("a", replicas=2, workers=1), role("b", workers=2), replicas=2))

    assert len(rendered.of_kind("Service")) == 6
    for pod in rendered.pods:
        (address,) = (each["value"] for each in container(pod)["env"] if each["name"] == "ENTRY_ADDRESS")
        spec = dict(rendered.get("Service", address.removesuffix(".default"))["spec"])
        selector = spec.pop("selector")
        assert spec == {"clusterIP": "None", "publishNotReadyAddresses": True}
        assert selector.keys() == {Label.GROUP_NAME, Label.ROLE, Label.ROLE_ID, Label.ENTRY}
        selected = [
            each["metadata"] for each in rendered.pods if selector.items() <= each["metadata"]["labels"].items()
        ]
        assert [each["name"] for each in selected] == [pod["metadata"]["name"].rpartition("-")[0] + "-0"]


def test_stable_names_cover_each_role_and_each_replica_without_workers():
    rendered = check_contract(serving(role("a", 2), plugins=[plugin("headless-service", stableNames=True)]))

    def selected(service):
        wanted = service["spec"]["selector"].items()
        return [pod["metadata"]["name"] for pod in rendered.pods if wanted <= pod["metadata"]["labels"].items()]

    assert {each["metadata"]["name"]: selected(each) for each in rendered.of_kind("Service")} == {
        "llm-0-a": ["llm-0-a-0-0", "llm-0-a-1-0"], "llm-0-a-0-0": ["llm-0-a-0-0"], "llm-0-a-1-0": ["llm-0-a-1-0"]
    }  # fmt: skip


def test_the_worker_template_decides_and_not_the_number_of_workers():
    assert services(serving(role("with", workerTemplate=template()), role("without"))) == ["llm-0-with-0-0"]


def test_a_scope_limits_it_to_some_roles():
    chain = [plugin("headless-service", {"roles": ["b"]})]

    assert services(serving(role("a", workers=1), role("b", workers=1), plugins=chain)) == ["llm-0-b-0-0"]


def test_a_service_is_made_again_and_goes_with_its_role_replica(site):
    site.up(serving(role(replicas=2, workers=1)))
    name = "llm-0-server-0-0"
    uid = site.until(lambda: site.get(SERVICE, name), "the Service")["metadata"]["uid"]
    pod = site.get(POD, name)["metadata"]["uid"]

    site.delete(SERVICE, name)
    site.up(serving(role(workers=1)))

    site.until(lambda: site.names(SERVICE) == [name], "one Service")
    assert site.get(SERVICE, name)["metadata"]["uid"] != uid
    assert site.get(POD, name)["metadata"]["uid"] == pod
