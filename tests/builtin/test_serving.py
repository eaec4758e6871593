"""The routing plugins together, on a real API server. The test plays the gateway and the Deployment controller."""

import json
from pathlib import Path

import pytest
import yaml

from kthena import MODEL_SERVING, Kind, Label, container, find_condition, parse_quantity
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.plugins.operator_settings import OperatorChoices
from kthena.plugins.registry import Registry
from kthena.sandbox.stub_crds import stand_in_crds
from kthena.testing import check_contract, render
from plugins_builtin.endpoint_picker.istio import DESTINATION_RULE
from plugins_builtin.endpoint_picker.rbac import CLUSTER_BINDING, ROLE, ROLE_BINDING
from plugins_builtin.endpoint_picker.workload import LEASE
from tests.builtin.serving_bench import (
    ACCOUNT,
    ALPHA_POOL,
    DEPLOYMENT,
    GATEWAY,
    HTTP_ROUTE,
    MODEL_ROUTE,
    MODEL_SERVER,
    PICKER,
    POOL,
    ROUTE,
    accepted,
    entry,
    other,
    picker,
    route,
    split_roles,
    weights,
)
from tests.support.data import needs_data, real_crd
from tests.support.plugins import CLASSES
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving, template

EXAMPLE = Path(__file__).parents[2] / "examples" / "prefill-decode.yaml"
HPA = Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
NAMESPACE = Kind("v1", "Namespace", "namespaces", namespaced=False)
KINDS = (
    ACCOUNT,
    ROLE,
    ROLE_BINDING,
    LEASE,
    DEPLOYMENT,
    SERVICE,
    DESTINATION_RULE,
    POOL,
    ALPHA_POOL,
    HTTP_ROUTE,
    MODEL_ROUTE,
    MODEL_SERVER,
)
REAL_CRDS = "gateway httproute inferencepool-v1 inferencepool-v1alpha2 kthena-modelroute kthena-modelserver"


def example():
    return list(yaml.safe_load_all(EXAMPLE.read_text()))


def companions(site):
    return {(kind, name) for kind in KINDS for name in site.names(kind)}


def start_pickers(site):
    for each in site.list(DEPLOYMENT):
        counts = {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}
        status = {"observedGeneration": each["metadata"]["generation"], **counts}
        site.patch(DEPLOYMENT, each["metadata"]["name"], {"status": status}, "status")


def make_ready(site, name):
    """Answers as the other controllers would, until the ModelServing is Ready."""

    def answered():
        start_pickers(site)
        for kind in (GATEWAY, HTTP_ROUTE, POOL):
            for each in site.list(kind):
                fresh = {"observedGeneration": each["metadata"]["generation"]}
                status = {"conditions": [entry("Programmed", **fresh)]} if kind == GATEWAY else accepted(**fresh)
                for parent in status.get("parents", ()):
                    parent["parentRef"]["name"] = "inference"
                site.patch(kind, each["metadata"]["name"], {"status": status}, "status")
        return (find_condition(site.get(name=name), "Ready") or {}).get("status") == "True"

    site.until(answered, "Ready", name)


def writes(site):
    return [
        f"{each['verb']} {each['requestURI']}"
        for each in site.requests()
        if each["objectRef"]["resource"] in {kind.plural for kind in KINDS}
    ]


def test_the_example_renders_as_its_comments_and_the_docs_say():
    made = check_contract(EXAMPLE)

    gpus = [parse_quantity(container(pod)["resources"]["limits"]["nvidia.com/gpu"]) for pod in made.pods]
    assert (len(gpus), sum(gpus)) == (6, 8)
    revision = made.status["updateRevision"]
    assert weights(made.get("HTTPRoute", "qwen-kthena-route")) == {f"qwen-{revision}-inference-pool": 100}


@pytest.mark.parametrize("crds", ["stand-ins", pytest.param("real", marks=needs_data)])
def test_with_every_plugin_the_example_turns_ready_costs_nothing_and_leaves_nothing(site, crds):
    for name in REAL_CRDS.split() if crds == "real" else ():
        site.use_crd(real_crd(name))
    gateway, manifest = example()
    queue = {"metric": {"name": "queue"}, "target": {"type": "AverageValue", "averageValue": "5"}}
    preset = [
        picker(replicas=2, model="hf://Qwen/Qwen3-8B"),
        plugin("autoscaler", maxReplicas=4, metrics=[{"type": "Pods", "pods": queue}]),
        plugin("model-route", kvConnector="nixl", gateways=[{"name": "inference"}], trafficPolicy={"timeout": "9s"}),
    ]
    site.apply(other(CONFIG_MAP, "production", data={"plugins": yaml.safe_dump(preset)}))
    manifest["spec"]["plugins"].insert(0, {"name": "preset", "config": {"name": "production"}})
    site.apply(gateway)

    revision = site.up(manifest)["status"]["updateRevision"]
    scaling = {
        "observedGeneration": 1,
        "desiredReplicas": 2,
        "conditions": [entry("AbleToScale"), entry("ScalingActive")],
    }
    site.patch(HPA, "qwen", {"status": scaling}, "status")
    make_ready(site, "qwen")

    site.condition("Reconciled", True, name="qwen")
    assert {kind for kind, _ in companions(site)} == set(KINDS)
    assert weights(site.get(HTTP_ROUTE, "qwen-kthena-route")) == {f"qwen-{revision}-inference-pool": 100}
    pool = site.get(POOL, f"qwen-{revision}-inference-pool")["spec"]
    assert len(site.list(POD, pool["selector"]["matchLabels"])) == 6
    assert ("appProtocol" in pool) == (crds == "real"), "only the real schema fills this in"
    # Touching them makes the controller compare each with what it wants, defaults and all.
    before = len(writes(site))
    for kind, name in companions(site):
        site.patch(kind, name, {"metadata": {"annotations": {"example.com/touched": "yes"}}})
    make_ready(site, "qwen")
    assert site.requests_after_touching_pods("qwen") == []
    assert writes(site)[before:] == []

    site.patch(MODEL_SERVING, "qwen", {"spec": {"plugins": []}})
    site.until(lambda: not companions(site), "the companions to go", "qwen")
    site.condition("RouterReady", True, name="qwen")


@needs_data
def test_the_real_crd_accepts_each_form_of_the_route(site):
    site.use_crd(real_crd("httproute"))
    listeners = [{"name": "gw", "sectionName": "http"}, {"name": "gw", "sectionName": "https", "port": 443}]
    forms = [
        ([route(pathPrefix="/", hostnames=["*.example.com"], gateways=listeners)], []),
        ([route(pathPrefix="/a.b/%41~!$&'()*+,;=:@/...")], []),
        ([route(pathPrefix="/" + "a" * 999), picker()], [POOL]),
        ([route(), picker(poolRef={"name": "theirs"})], []),
        ([route(), plugin("progressive-rollout")], []),
    ]

    for plugins, absent in forms:
        made = render(serving(plugins=plugins), absent=absent).get("HTTPRoute", ROUTE)
        site.apply(made | {"metadata": {"name": ROUTE}})

    with pytest.raises(ApiError, match="hostnames"):
        site.patch(HTTP_ROUTE, ROUTE, {"spec": {"hostnames": ["Not a host"]}})


def test_a_missing_crd_or_config_map_is_a_condition_that_heals_and_harms_no_pod(site):
    site.remove_crd(HTTP_ROUTE)
    site.apply(other(CONFIG_MAP, "epp", data={"epp": "first: 1"}))
    site.up(serving(plugins=[route(), picker(config={"ref": {"name": "epp"}})]))
    uids = site.uids()

    def config():
        return container(site.get(DEPLOYMENT, PICKER)["spec"]["template"])["args"][-1]

    assert HTTP_ROUTE.resource in site.condition("HTTPRoutesReady", False, "CRDNotFound")["message"]
    site.box.install_crds(stand_in_crds([HTTP_ROUTE]))
    site.condition("HTTPRoutesReady", False, "HTTPRoutesNotReady")
    site.until(lambda: site.get(HTTP_ROUTE, ROUTE), "the route")

    site.delete(CONFIG_MAP, "epp")
    assert "no ConfigMap epp" in site.condition("SchedulerWorkloadReady", False, "ConfigNotFound")["message"]
    site.scale(2)
    site.available()
    assert config() == "first: 1"
    site.apply(other(CONFIG_MAP, "epp", data={"epp": "second: 2"}))
    site.until(lambda: config() == "second: 2", "the new config")
    assert uids.items() < site.uids().items()


def test_a_staged_rollout_waits_for_the_new_revisions_picker(site):
    def version(image):
        staged = plugin("progressive-rollout", drainSeconds=0)
        return serving(role(pod=template(image)), plugins=[route(), picker(), staged])

    def routes_to(revision):
        return lambda: weights(site.get(HTTP_ROUTE, ROUTE)) == {f"llm-{revision}-inference-pool": 100}

    old = site.up(version("app:v1"))["status"]["updateRevision"]
    start_pickers(site)
    site.until(routes_to(old), "the old pool")

    site.apply(version("app:v2"))
    site.until(lambda: "the picker" in site.condition("RolledOut", "Unknown")["message"], "the picker's check")
    assert routes_to(old)() and len(site.list(POD, {Label.SERVING: "true"})) == 2

    start_pickers(site)
    new = site.available()["status"]["updateRevision"]
    site.until(routes_to(new), "the new pool")
    site.until(lambda: not [name for _, name in companions(site) if old in name], "the old revision's objects to go")


def test_the_accounts_can_do_only_their_jobs_and_the_cluster_binding_goes_with_its_owner(site, tmp_path):
    choices = {"settings": {"authDelegator": True}, "allowClusterScoped": True}
    (tmp_path / "settings.json").write_text(json.dumps({"endpoint-picker": choices}))
    site.box.admit(Registry(CLASSES, choices={"endpoint-picker": OperatorChoices.model_validate(choices)}))
    site.cleanup.callback(site.box.admit, Registry(CLASSES))
    site.start_controller(f"--plugin-settings={tmp_path / 'settings.json'}")
    site.up(serving(*split_roles(), plugins=[picker(replicas=2, model="oci://registry.example.com/model:1")]))

    def may(account, verb, resource, group="", name="", namespace=site.namespace):
        asked = {"verb": verb, "group": group, "resource": resource, "name": name, "namespace": namespace}
        spec = {"user": f"system:serviceaccount:{site.namespace}:llm-{account}-sa", "resourceAttributes": asked}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "metadata": {}, "spec": spec}
        return site.api.create(review)["status"]["allowed"]

    (lease,) = site.names(LEASE)
    jobs = [
        ("epp", "create", "tokenreviews", "authentication.k8s.io", "", ""),
        ("epp", "update", "leases", LEASE.group, lease),
        ("epp", "watch", "pods"),
        ("sidecar", "watch", "inferencepools", POOL.group),
    ]
    site.until(lambda: all(may(*job) for job in jobs), "the rights")
    assert not may("epp", "update", "leases", LEASE.group, "another") and not may(
        "epp", "create", "leases", LEASE.group
    )
    assert not may("epp", "get", "secrets") and not may("epp", "list", "pods", namespace="default")
    assert not may("sidecar", "update", "leases", LEASE.group, lease)

    site.api.patch(
        NAMESPACE, site.namespace, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    )
    pod = site.get(DEPLOYMENT, PICKER)["spec"]["template"]
    pod |= {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "picker"}}
    assert site.api.run(site.api.client.create(POD, site.namespace, pod, dry_run=True))["spec"]["initContainers"]

    binding = f"kthena:epp-auth:{site.namespace}:llm"
    assert site.get(CLUSTER_BINDING, binding) and not site.get()["metadata"].get("finalizers")
    site.delete(MODEL_SERVING, "llm")
    site.until(lambda: site.get(CLUSTER_BINDING, binding) is None, "the binding to go")
