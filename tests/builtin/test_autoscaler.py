import pytest

from kthena import MODEL_SERVING, find_condition
from kthena.api import names
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.autoscaler.health import HPA, SCALED_OBJECT
from tests.support.data import needs_data, real_crd
from tests.support.hpa import start_hpa_controller
from tests.support.specs import plugin, role, serving

TARGET = {"apiVersion": MODEL_SERVING.api_version, "kind": "ModelServing", "name": "llm"}
QUEUE = {
    "type": "External",
    "external": {
        "metric": {"name": "waiting", "selector": {"matchLabels": {"model": "llm"}}},
        "target": {"type": "AverageValue", "averageValue": "5"},
    },
}
CPU = {"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 70}}}
TRIGGER = {"type": "prometheus", "metadata": {"query": "sum(waiting)", "threshold": "5"}}
SLOW_DOWN = {"scaleDown": {"stabilizationWindowSeconds": 900}}
EVERY_RULE = {
    "stabilizationWindowSeconds": 0,
    "selectPolicy": "Min",
    "policies": [{"type": "Pods", "value": 1, "periodSeconds": 60}],
}


def scaled(name="llm", annotations=None, **config):
    chain = [plugin("autoscaler", **{"maxReplicas": 4, **config})]
    return serving(role("a"), name=name, annotations=annotations, plugins=chain)


def keda(**options):
    return {"keda": {"triggers": [TRIGGER], **options}}


def conditions(**statuses):
    return {
        "conditions": [
            {"type": name, "status": str(status), "reason": f"{name}Reason", "message": "100% so"}
            for name, status in statuses.items()
        ]
    }


KEDA_IDLE = {"Active": False, "Fallback": False, "Paused": True}


def test_metrics_make_an_hpa_on_the_scale_subresource():
    rendered = check_contract(scaled(metrics=[QUEUE, CPU], behavior=SLOW_DOWN))

    assert rendered.get(HPA.kind, "llm")["spec"] == {
        "scaleTargetRef": TARGET, "minReplicas": 1, "maxReplicas": 4, "metrics": [QUEUE, CPU], "behavior": SLOW_DOWN
    }  # fmt: skip
    assert rendered.of_kind(SCALED_OBJECT.kind) == []


def test_keda_makes_a_scaled_object_and_no_hpa():
    rendered = check_contract(scaled(minReplicas=0, behavior=SLOW_DOWN, **keda(cooldownPeriod=0)))

    assert rendered.get(SCALED_OBJECT.kind, "llm")["spec"] == {
        "scaleTargetRef": TARGET,
        "minReplicaCount": 0,
        "maxReplicaCount": 4,
        "triggers": [TRIGGER],
        "cooldownPeriod": 0,
        "advanced": {"horizontalPodAutoscalerConfig": {"behavior": SLOW_DOWN}},
    }
    assert rendered.of_kind(HPA.kind) == []


def test_kedas_own_hpa_gets_a_name_that_fits():
    usual, longest = (render(scaled("n" * size, **keda())).of_kind(SCALED_OBJECT.kind)[0]["spec"] for size in (54, 55))

    assert "advanced" not in usual
    assert longest["advanced"] == {"horizontalPodAutoscalerConfig": {"name": "keda-" + "n" * 55}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "give either metrics"),
        ({"metrics": [CPU], **keda()}, "give either metrics"),
        ({"metrics": [CPU], "maxReplicas": None}, "config.maxReplicas: is required"),
        ({"metrics": [CPU], "maxReplicas": True}, "config.maxReplicas: must be a whole number"),
        ({"metrics": [CPU], "minReplicas": 5}, r"minReplicas \(5\) is above maxReplicas \(4\)"),
        ({"metrics": [CPU], "minReplicas": 0}, "scaling to 0 needs a metric that exists without pods"),
        ({"metrics": [CPU | {"type": "Pods"}]}, r"config.metrics\[0\]: type Pods needs pods"),
        (
            {"metrics": [CPU | {"resource": {"name": "cpu", "target": {"type": "AverageValue", "value": 1}}}]},
            r"metrics\[0\].resource.target: type AverageValue needs averageValue",
        ),
        ({"metrics": [CPU], "behavior": {"scaledown": {}}}, "did you mean 'scaleDown'"),
        (keda(triggers=[]), "config.keda.triggers"),
        (keda(triggers=[TRIGGER | {"metadata": {"threshold": 5}}]), "threshold: must be a string; put it in quotes"),
        (keda(idleReplicaCount=1), "idleReplicaCount must be below minReplicas"),
        (keda(idleReplicaCount=0, triggers=[TRIGGER | {"type": "cpu"}]), "scaling to 0 needs"),
    ],
)
def test_bad_config_is_refused_offline(config, message):
    with pytest.raises(Rejected, match=message):
        render(scaled(**config))


def test_cluster_wide_credentials_need_the_operators_consent():
    def naming(**reference):
        return scaled(**keda(triggers=[TRIGGER | {"authenticationRef": reference}]))

    settings = {"autoscaler": {"settings": {"clusterTriggerAuthentications": ["shared"]}}}
    render(naming(name="own"))
    render(naming(name="shared", kind="ClusterTriggerAuthentication"), settings=settings)
    with pytest.raises(Rejected, match="'admin' is not in the operator's clusterTriggerAuthentications"):
        render(naming(name="admin", kind="ClusterTriggerAuthentication"), settings=settings)


HEALTHY = conditions(AbleToScale=True, ScalingActive=True)


@pytest.mark.parametrize(
    ("kind", "patch", "reason"),
    [
        (HPA, {}, "HPAProgressing"),
        (HPA, {"status": conditions(ScalingLimited=True)}, "HPAProgressing"),
        (HPA, {"status": conditions(AbleToScale=True)}, "Ready"),
        (HPA, {"status": conditions(AbleToScale=True, ScalingActive=True, ScalingLimited=False)}, "Ready"),
        (HPA, {"status": conditions(AbleToScale=True, ScalingActive=False)}, "ScalingActiveReason"),
        (HPA, {"status": conditions(ScalingActive=False, AbleToScale=False)}, "AbleToScaleReason"),
        (HPA, {"status": conditions(AbleToScale=True, ScalingActive="Unknown")}, "HPAProgressing"),
        (HPA, {"metadata": {"generation": 2}, "status": HEALTHY | {"observedGeneration": 2}}, "Ready"),
        (HPA, {"metadata": {"generation": 2}, "status": HEALTHY | {"observedGeneration": 1}}, "HPAProgressing"),
        (HPA, {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "status": HEALTHY}, "HPAProgressing"),
        (HPA, {"spec": {"maxReplicas": 3}, "status": HEALTHY}, "HPAProgressing"),
        (HPA, {"spec": {"metrics": [QUEUE, CPU]}, "status": HEALTHY}, "HPAProgressing"),
        (SCALED_OBJECT, {}, "ScaledObjectProgressing"),
        (SCALED_OBJECT, {"status": conditions(Ready=True, Active=True, Fallback=False)}, "ScaledObjectProgressing"),
        (SCALED_OBJECT, {"status": conditions(Ready="Unknown", **KEDA_IDLE)}, "ScaledObjectProgressing"),
        (SCALED_OBJECT, {"status": conditions(Ready=False, **KEDA_IDLE)}, "ReadyReason"),
        (SCALED_OBJECT, {"status": conditions(**KEDA_IDLE, Ready=True)}, "Ready"),
    ],
)
def test_scaling_ready_follows_the_child_and_rolls_up(kind, patch, reason):
    manifest = scaled(metrics=[QUEUE]) if kind == HPA else scaled(**keda())
    child = render(manifest).get(kind.kind, "llm")

    rendered = render(manifest, objects=[child | {key: child.get(key, {}) | patch[key] for key in patch}])

    for name in ("ScalingReady", "WorkloadsReady", "Ready"):
        found = rendered.condition(name)
        assert (found["status"], found["reason"]) == (str(reason == "Ready"), reason)
        assert (found["message"] == "100% so") == reason.endswith("Reason")


def test_a_field_that_the_server_dropped_is_named():
    child = render(scaled(metrics=[QUEUE], behavior=SLOW_DOWN)).get(HPA.kind, "llm") | {"status": HEALTHY}

    rendered = render(scaled(metrics=[QUEUE], behavior={"scaleDown": {"tolerance": 0.05}}), objects=[child])

    assert "differs from the config in spec.behavior.scaleDown.tolerance" in rendered.condition("Ready")["message"]


def test_the_real_hpa_controller_scales_it_and_reports(site):
    start_hpa_controller(site)

    site.apply(scaled(minReplicas=2, metrics=[QUEUE]))

    # The sandbox has no metrics, so the HPA can only enforce its bounds.
    site.until(lambda: site.groups() == [0, 1], "the HPA to scale up")
    site.condition("ScalingReady", False, "FailedGetExternalMetric")
    site.condition("Ready", False, "FailedGetExternalMetric")


def report_healthy(site, kind):
    status = HEALTHY | {"desiredReplicas": 1} if kind == HPA else conditions(Ready=True, **KEDA_IDLE)
    site.until(lambda: site.get(kind), f"the {kind.kind}")
    site.patch(kind, "llm", {"status": status}, "status")
    site.condition("ScalingReady", True)


def test_an_hpa_settles_is_repaired_and_goes_with_a_stop(site):
    half = {"type": "AverageValue", "averageValue": 0.5}
    selector = {"matchLabels": {}, "matchExpressions": [{"key": "a", "operator": "Exists", "values": []}]}
    described = {"apiVersion": "v1", "kind": "Service", "name": "llm"}
    metrics = [
        QUEUE,
        CPU,
        {"type": "Pods", "pods": {"metric": {"name": "kv", "selector": selector}, "target": half}},
        {"type": "ContainerResource", "containerResource": {"name": "memory", "container": "main", "target": half}},
        {
            "type": "Object",
            "object": {
                "describedObject": described,
                "metric": {"name": "bytes", "selector": {}},
                "target": {"type": "Value", "value": "1024000Ki"},
            },
        },
    ]
    site.up(scaled(metrics=metrics, behavior={"scaleUp": EVERY_RULE, "scaleDown": {}}))
    report_healthy(site, HPA)
    site.condition("Ready", True)
    assert site.requests_after_touching_pods() == []
    assert [each["verb"] for each in site.requests() if each["objectRef"]["resource"] == HPA.plural] == ["create"]

    site.patch(HPA, "llm", {"spec": {"maxReplicas": 9}})
    site.until(lambda: site.get(HPA)["spec"]["maxReplicas"] == 4, "the repair")

    site.annotate(names.STOP, "true")
    site.until(lambda: not site.list(HPA) and not find_condition(site.get(), "ScalingReady"), "the HPA and leaf to go")
    site.annotate(names.STOP, None)
    site.condition("ScalingReady", False, "HPAProgressing")
    site.until(lambda: site.list(HPA), "the HPA to come back")


def test_a_missing_keda_heals_and_switching_or_removing_leaves_nothing(site):
    site.remove_crd(SCALED_OBJECT)
    site.up(scaled(**keda()))
    pods = site.uids()
    assert "scaledobjects.keda.sh" in site.condition("ScalingReady", False, "ScalingCRDNotFound")["message"]
    site.condition("Ready", False, "ScalingCRDNotFound")
    assert "scaledobjects.keda.sh" in site.event("KindUnavailable")["message"]

    site.apply(scaled(metrics=[QUEUE]))
    report_healthy(site, HPA)
    site.condition("Reconciled", True)
    site.apply(scaled(**keda()))
    site.condition("ScalingReady", False, "ScalingCRDNotFound")
    # Puts the CRD back.
    site.cleanup.close()
    report_healthy(site, SCALED_OBJECT)
    site.condition("Ready", True)
    assert site.list(HPA) == []

    site.up(serving(role("a")))
    site.until(lambda: not site.list(SCALED_OBJECT), "the ScaledObject to go")
    assert find_condition(site.get(), "ScalingReady") is None
    assert site.uids() == pods


@needs_data
def test_kedas_own_crd_accepts_every_field(site):
    site.use_crd(real_crd("keda-scaledobject"))
    trigger = {"name": "queue", "metricType": "Value", "useCachedMetrics": False, "authenticationRef": {"name": "a"}}
    options = keda(
        triggers=[TRIGGER | trigger],
        pollingInterval=5,
        cooldownPeriod=600,
        initialCooldownPeriod=0,
        idleReplicaCount=0,
        fallback={"failureThreshold": 3, "replicas": 2},
        scalingModifiers={"formula": "queue * 2", "target": "4", "activationTarget": "1", "metricType": "Value"},
    )
    site.up(scaled(behavior={"scaleDown": EVERY_RULE | {"tolerance": 0.05}}, **options))

    report_healthy(site, SCALED_OBJECT)
    # Only the real CRD has this default.
    assert site.get(SCALED_OBJECT)["spec"]["fallback"]["behavior"] == "static"
    assert site.requests_after_touching_pods() == []
