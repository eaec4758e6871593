"""gpu-shaping's edits to a pod. `count: auto` has a file of its own."""

import pytest

from kthena.k8s.kinds import POD
from kthena.testing import Rejected, check_contract, render
from tests.support.site import POD_GROUP
from tests.support.specs import plugin, role, serving, template

GPU = "nvidia.com/gpu"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
SIDECAR = {"name": "proxy", "image": "proxy:v1"}
EVERYTHING = {
    "count": 4,
    "products": ["NVIDIA-H200"],
    "runtimeClassName": "nvidia",
    "cpuPerGpu": "1500m",
    "memoryPerGpu": "32Gi",
    "shmSize": "8Gi",
    "rdma": {"resource": "rdma/hca"},
}


def manifest(pod=None, workers=0, **config):
    return serving(role(pod=pod, workers=workers), plugins=[plugin("gpu-shaping", **config)])


def shaped(pod=None, **config):
    spec = check_contract(manifest(pod, **config)).pods[0]["spec"]
    return spec, spec["containers"][0]


def env(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_with_no_config_a_pod_gets_one_gpu_a_toleration_and_shared_memory():
    spec, engine = shaped()

    assert engine["resources"] == {"limits": {GPU: "1"}}
    assert spec["tolerations"] == [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    assert spec["volumes"] == [{"name": "kthena-shm", "emptyDir": {"medium": "Memory"}}]
    assert engine["volumeMounts"] == [{"name": "kthena-shm", "mountPath": "/dev/shm"}]
    assert {"runtimeClassName", "nodeSelector"}.isdisjoint(spec) and "securityContext" not in engine


def test_every_option_shapes_the_engine_container_and_no_other():
    pod = template(pod={"initContainers": [SIDECAR | {"name": "fetch"}]})
    pod["spec"]["containers"].insert(0, SIDECAR)

    spec, sidecar = shaped(pod, container="main", **EVERYTHING)

    engine = spec["containers"][1]
    assert engine["resources"] == {
        "requests": {"cpu": "6", "memory": "128Gi"},
        "limits": {GPU: "4", "memory": "128Gi", "rdma/hca": "1"},
    }
    assert engine["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
    assert (spec["runtimeClassName"], spec["nodeSelector"]) == ("nvidia", {"nvidia.com/gpu.product": "NVIDIA-H200"})
    assert spec["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"}
    untouched = render(serving(role(pod=pod))).pods[0]["spec"]
    assert (sidecar, spec["initContainers"]) == (untouched["containers"][0], untouched["initContainers"])


def test_what_the_template_sets_is_kept():
    pod = template(
        resources={"limits": {GPU: 2, "cpu": "3", "rdma/hca": 2}, "requests": {"memory": "1Gi"}},
        volumeMounts=[{"name": "own", "mountPath": "/dev/shm/"}],
        securityContext={"capabilities": {"drop": ["IPC_LOCK"]}},
        pod={
            "volumes": [{"name": "own", "emptyDir": {}}],
            "runtimeClassName": "kata",
            "nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-L4"},
            "tolerations": [{"key": GPU, "value": "present"}],
        },
    )

    assert shaped(pod, **EVERYTHING, claimTemplate="gpus")[0] == render(serving(role(pod=pod))).pods[0]["spec"]


def test_a_count_in_the_template_scales_cpu_and_a_lone_request_gets_its_limit():
    _, engine = shaped(template(resources={"requests": {GPU: 2}}), count=8, cpuPerGpu=4)

    assert engine["resources"] == {"requests": {GPU: 2, "cpu": "8"}, "limits": {GPU: "2"}}


def test_listing_it_twice_changes_nothing_more():
    config = EVERYTHING | {"products": ["A", "B"], "claimTemplate": "gpus"}
    twice = serving(plugins=[plugin("gpu-shaping", **config)] * 2)

    assert check_contract(twice).pods[0]["spec"] == shaped(**config)[0]


@pytest.mark.parametrize(
    ("resource", "label"),
    [
        ("nvidia.com/mig-3g.40gb", "nvidia.com/gpu.product"),
        ("amd.com/gpu", "amd.com/gpu.product-name"),
        ("amd.com/cpx_nps4", "amd.com/gpu.product-name"),
        ("huawei.com/Ascend910", "accelerator"),
        ("google.com/tpu", "cloud.google.com/gke-tpu-accelerator"),
    ],
)
def test_each_vendor_has_its_taint_and_product_label(resource, label):
    spec, engine = shaped(resource=resource, count=2, products=["Model-X"])

    assert engine["resources"] == {"limits": {resource: "2"}}
    assert ([each["key"] for each in spec["tolerations"]], spec["nodeSelector"]) == ([resource], {label: "Model-X"})


def test_gaudi_and_vgpu_take_extra_resources_that_are_not_multiplied():
    spec, gaudi = shaped(
        resource="habana.ai/gaudi",
        count=8,
        extraResources={"hugepages-2Mi": "4Gi"},
        products=["gaudi3"],
        productLabel="example.com/model",
        taints=["site/accelerated"],
    )
    _, vgpu = shaped(resource="volcano.sh/vgpu-number", count=2, extraResources={"volcano.sh/vgpu-cores": 50})

    assert gaudi["resources"]["limits"] == {"habana.ai/gaudi": "8", "hugepages-2Mi": "4Gi"}
    assert (spec["nodeSelector"], spec["tolerations"][0]["key"]) == (
        {"example.com/model": "gaudi3"},
        "site/accelerated",
    )
    assert vgpu["resources"]["limits"] == {"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-cores": "50"}


def test_several_products_narrow_each_alternative_of_the_node_affinity():
    zones = [{"key": "zone", "operator": "In", "values": [zone]} for zone in "ab"]
    wanted = {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["H100", "H200"]}

    def terms(*written):
        affinity = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(written)}}}} if written else {}
        spec, _ = shaped(template(pod=affinity), products=["H200", "H100"])
        return [term["matchExpressions"] for term in spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]]

    assert terms() == [[wanted]]
    assert terms(*({"matchExpressions": [zone]} for zone in zones)) == [[zone, wanted] for zone in zones]
    assert terms({"matchExpressions": [wanted | {"values": ["L4"]}]}) == [[wanted | {"values": ["L4"]}]]


def test_a_claim_template_replaces_the_extended_resource():
    spec, engine = shaped(claimTemplate="two-gpus", count=2, cpuPerGpu=4)

    assert spec["resourceClaims"] == [{"name": "kthena-gpus", "resourceClaimTemplateName": "two-gpus"}]
    assert engine["resources"] == {"claims": [{"name": "kthena-gpus"}], "requests": {"cpu": "8"}}


def test_a_pod_with_no_gpu_stays_off_gpu_nodes_and_sees_none():
    spec, engine = shaped(**EVERYTHING | {"count": 0})

    assert "resources" not in engine and {"tolerations", "nodeSelector", "runtimeClassName"}.isdisjoint(spec)
    assert env(engine)["NVIDIA_VISIBLE_DEVICES"] == "void"


def test_the_nodes_shared_memory_is_not_hidden():
    assert "volumes" not in shaped(template(pod={"hostIPC": True}))[0]


def test_the_hosts_of_a_tpu_slice_get_names_that_resolve():
    rendered = check_contract(manifest(workers=1, resource="google.com/tpu", count=4))

    service = rendered.get("Service", "llm-0-server-0-t")
    hosts = [f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}" for pod in rendered.pods]
    assert hosts == ["llm-0-server-0-0.llm-0-server-0-t", "llm-0-server-0-1.llm-0-server-0-t"]
    for index, pod in enumerate(rendered.pods):
        variables = env(pod["spec"]["containers"][0])
        assert (variables["TPU_WORKER_ID"], variables["TPU_WORKER_HOSTNAMES"]) == (str(index), ",".join(hosts))
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert len(render(manifest(workers=1)).of_kind("Service")) == 1


def test_tpu_hosts_on_the_hosts_network_ask_the_clusters_dns():
    shape = role(workers=1, pod=template(pod={"hostNetwork": True}))

    pods = render(serving(shape, plugins=[plugin("gpu-shaping", resource="google.com/tpu")])).pods

    assert [pod["spec"]["dnsPolicy"] for pod in pods] == ["ClusterFirstWithHostNet"] * 2


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"count": -1}, r"config.count: must be a whole number from 0, or auto"),
        ({"count": 0.5}, r"config.count: must be a whole number"),
        ({"count": True}, r"config.count: must be a whole number"),
        ({"resource": "gpu"}, r"config.resource: must be a resource with a domain"),
        ({"container": "mian"}, r"entryTemplate: .*no container 'mian'; did you mean 'main'"),
        ({"products": ["NVIDIA H100"]}, r"config.products\[0\]: must be a label value"),
        ({"resource": "habana.ai/gaudi", "products": ["a"]}, r"config.productLabel: is needed"),
        ({"memoryPerGpu": "8GB"}, r"config.memoryPerGpu: '8GB' is not a quantity"),
        ({"cpuPerGpu": -1}, r"config.cpuPerGpu: must be more than 0"),
        ({"rdma": {}}, r"config.rdma.resource: is required"),
        ({"extraResources": {GPU: 1}}, r"config.extraResources: cannot have nvidia.com/gpu"),
        ({"extraResources": {"cpu": 1}}, r"config.extraResources: takes extended resources and huge pages, not cpu"),
    ],
)
def test_bad_config_is_named(config, message):
    with pytest.raises(Rejected, match=message):
        render(manifest(**config))


def test_a_template_that_cannot_work_is_refused():
    with pytest.raises(Rejected, match=r"asks for amd.com/gpu, and would get nvidia.com/gpu too"):
        render(manifest(template(resources={"limits": {"amd.com/gpu": 1}})))
    with pytest.raises(Rejected, match="must be a whole number from 0, not 500m"):
        render(manifest(template(resources={"limits": {GPU: "500m"}})))
    with pytest.raises(Rejected, match=r"needs spec.schedulerName to be volcano"):
        render(serving(plugins=[plugin("gpu-shaping", resource="volcano.sh/vgpu-number")], schedulerName="other"))


def test_the_api_server_accepts_what_it_makes(site):
    engine = template(command=["vllm", "serve", "model", "-tp", "4", "-pp", "2"])
    roles = [role("auto", workers=1, pod=engine), role("dra"), role("tpu", workers=1)]
    rich = {key: value for key, value in EVERYTHING.items() if key != "runtimeClassName"}
    plugins = [
        plugin("gpu-shaping", {"roles": ["auto"]}, count="auto", memoryPerGpu="1Gi"),
        plugin("engine-rendezvous", {"roles": ["auto"]}),
        plugin("gpu-shaping", {"roles": ["dra"]}, **rich | {"products": ["A", "B"], "claimTemplate": "gpus"}),
        plugin("gpu-shaping", {"roles": ["tpu"]}, resource="google.com/tpu", extraResources={"example.com/x": 8000}),
    ]

    site.apply(serving(*roles, plugins=plugins))

    site.until(lambda: len(site.pods()) == 5, "every pod to be admitted")
    site.condition("AutoRoleReady", True)
    assert site.get(POD, "llm-0-auto-0-1")["spec"]["containers"][0]["resources"]["requests"][GPU] == "4"
    assert site.get(POD_GROUP, "llm-0")["spec"]["minResources"][GPU] == "8"
    assert site.condition("Reconciled", True)
