"""`kthena convert` of LeaderWorkerSets."""

import pytest
import yaml

from kthena import MODEL_SERVING, POD, Label
from kthena.testing import check_contract, render
from tests.support.data import files, needs_data
from tests.support.specs import leader_worker_set, plugin, template
from tests.unit.command_line import kthena

LWS = "leaderworkerset.sigs.k8s.io/"
GROUP = "spec.leaderWorkerTemplate"
CLAIM = {
    "metadata": {"name": "w"},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": 1}}},
}


def run(*documents, flags=()):
    return kthena("convert", *flags, "-", stdin=yaml.safe_dump_all(documents, sort_keys=False))


def converted(*documents):
    result = run(*documents)
    assert result.code == 0, result.err
    return list(yaml.safe_load_all(result.out)), result.err


def other(kind, namespace=None, **spec):
    metadata = {"name": "x", "labels": {LWS + "name": "llm"}} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}


def test_the_plainest_one_keeps_the_default_scheduler_and_the_operators_defaults_and_needs_no_note():
    (serving,), notes = converted(leader_worker_set())

    assert (serving["metadata"], notes) == ({"name": "llm"}, "")
    role = {"name": "default", "replicas": 1, "workerReplicas": 1}
    assert serving["spec"] == {
        "schedulerName": "default-scheduler",
        "recoveryPolicy": "ServingGroupRecreate",
        "rolloutStrategy": {"type": "ServingGroupRollingUpdate", "rollingUpdateConfiguration": {"maxUnavailable": 1}},
        "plugins": [{"name": "leaderworkerset"}],
        "template": {"roles": [role | {"entryTemplate": template(), "workerTemplate": template()}]},
    }
    check_contract(serving)


def test_policies_the_scheduler_placement_claims_and_metadata_are_carried_over():
    budget = {"maxUnavailable": 0, "maxSurge": "50%", "partition": 1}
    annotations = {LWS + "exclusive-topology": "rack", "scheduling.volcano.sh/queue-name": "a"}
    annotations["kubectl.kubernetes.io/last-applied-configuration"] = "{}"
    source = leader_worker_set(
        template(pod={"schedulerName": "volcano"}, volumeMounts=[{"name": "w", "mountPath": "/w"}]),
        metadata={"namespace": "team", "uid": "1", "labels": {"app": "chat"}, "annotations": annotations},
        spec={"replicas": 3, "startupPolicy": "LeaderReady", "rolloutStrategy": {"rollingUpdateConfiguration": budget}},
        restartPolicy="Default",
        volumeClaimTemplates=[CLAIM | {"status": {}}],
        persistentVolumeClaimRetentionPolicy={"whenDeleted": "Delete"},
    )

    (serving,), _ = converted(source | {"status": {"replicas": 3}})

    spec, kept = serving["spec"], {"labels": {"app": "chat"}, "annotations": {"scheduling.volcano.sh/queue-name": "a"}}
    assert serving["metadata"] == {"name": "llm", "namespace": "team", **kept}
    assert (spec["replicas"], spec["schedulerName"], spec["recoveryPolicy"]) == (3, "volcano", "None")
    assert spec["rolloutStrategy"]["rollingUpdateConfiguration"] == budget
    assert spec["plugins"] == [
        plugin("leaderworkerset", exclusiveTopology="rack"),
        plugin("start-order", workersAfterEntry="Ready"),
        plugin("volume-claims", templates=[CLAIM], whenScaled="Retain", whenDeleted="Delete"),
    ]
    assert [each["spec"]["queue"] for each in render(serving).of_kind("PodGroup")] == ["a"] * 3


@pytest.mark.parametrize(
    ("replicas", "written", "carried"), [(2, "25%", 1), (4, "25%", "25%"), (0, "25%", "25%"), (0, 0, 1), (2, 5, 5)]
)
def test_a_budget_that_scaling_has_brought_to_nothing_becomes_one_as_with_the_operator(replicas, written, carried):
    strategy = {"rollingUpdateConfiguration": {"maxUnavailable": written, "maxSurge": 0}}

    (serving,), notes = converted(leader_worker_set(spec={"replicas": replicas, "rolloutStrategy": strategy}))

    assert serving["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"] == {"maxUnavailable": carried}
    assert ("so it becomes 1" in notes) == (carried != written)


def test_kueue_goes_on_admitting_the_groups():
    (serving,), _ = converted(leader_worker_set(metadata={"labels": {"kueue.x-k8s.io/queue-name": "team"}}))
    assert plugin("kueue", queue="team") in serving["spec"]["plugins"]


def test_pods_get_the_operators_variables_ahead_of_their_use_and_never_the_label_that_the_operator_acts_on():
    def field(path):
        return {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{path}']"}}}

    env = [{"name": "MASTER", "value": "$(LWS_LEADER_ADDRESS):1"}, {"name": "SET"} | field(LWS + "name")]
    env += [{"name": "LWS_WORKER_INDEX"} | field(LWS + "worker-index")]
    worker = template(env=env, pod={"initContainers": [{"name": "wait", "image": "wait"}]})
    worker["metadata"] = {"labels": {LWS + "name": "llm"}}
    (serving,), _ = converted(leader_worker_set(worker, size=3, spec={"replicas": 2}))

    rendered = render(serving)

    pod = next(each for each in rendered.pods if each["metadata"]["name"] == "llm-1-default-0-2")
    expected = {"LWS_LEADER_ADDRESS": "llm-1-default-0-0.default", "LWS_GROUP_SIZE": "3", "LWS_WORKER_INDEX": "2"}
    for container in (*pod["spec"]["initContainers"], *pod["spec"]["containers"]):
        values = {each["name"]: each.get("value") for each in container["env"]}
        assert expected.items() <= values.items()
    assert list(values).index("LWS_LEADER_ADDRESS") < list(values).index("MASTER")
    assert {"name": "SET"} | field(Label.NAME) in container["env"]
    assert [pod["metadata"]["labels"][LWS + key] for key in ("group-index", "worker-index")] == ["1", "2"]
    assert not any(LWS + "name" in each["metadata"]["labels"] for each in rendered.pods)
    assert "llm-1-default-0-0" in [each["metadata"]["name"] for each in rendered.of_kind("Service")]


def test_plugins_that_read_the_leaders_command_for_a_worker_know_the_operators_variables():
    leader = template(command=["sh", "-c", "vllm serve m -tp 4 -pp $(LWS_GROUP_SIZE)"])
    worker = template(command=["ray", "start", "--address=$(LWS_LEADER_ADDRESS):6379"])
    (serving,), _ = converted(leader_worker_set(worker, size=3, leaderTemplate=leader))
    serving["spec"]["plugins"] += [plugin("gpu-shaping", count="auto")]

    limits = [each["spec"]["containers"][0]["resources"]["limits"] for each in render(serving).pods]

    assert limits == [{"nvidia.com/gpu": "4"}] * 3


def test_selectors_and_autoscalers_follow_and_everything_else_passes_through_in_order():
    def documents(key, target):
        return [
            other("Service", selector={key: "llm", LWS + "worker-index": "0"}, clusterIP=None),
            other("PodDisruptionBudget", selector={"matchLabels": {key: "llm"}}),
            other("NetworkPolicy", podSelector={"matchExpressions": [{"key": key, "values": ["llm"]}]}),
            other("HorizontalPodAutoscaler", scaleTargetRef=target | {"name": "llm"}),
            other("Service", selector={LWS + "name": "another"}),
            other("Service", "elsewhere", selector={LWS + "name": "llm"}),
            other("ServiceMonitor", selector={"matchLabels": {LWS + "name": "llm"}}),
        ]

    source = leader_worker_set(metadata={"namespace": "team"})
    before = documents(LWS + "name", {key: source[key] for key in ("apiVersion", "kind")})

    printed, notes = converted(*before, source)

    assert printed[:-1] == documents(Label.NAME, {"apiVersion": MODEL_SERVING.api_version, "kind": MODEL_SERVING.kind})
    assert (notes.count("now refers to the ModelServing"), notes.count("is left as it is")) == (4, 2)
    assert list(yaml.safe_load_all(run(*before, source, flags=["--models-only"]).out)) == printed[-1:]


@pytest.mark.parametrize(
    ("fields", "path", "said"),
    [
        ({"subGroupPolicy": {"subGroupSize": 2}}, f"{GROUP}.subGroupPolicy", "is not carried over"),
        ({"restartPolicy": "RecreateGroupAfterStart"}, f"{GROUP}.restartPolicy", "in part"),
        ({"sise": 4}, f"{GROUP}.sise", "check its spelling"),
        ({"volumeClaimTemplates": [CLAIM]}, f"{GROUP}.volumeClaimTemplates", "the data"),
        ({"spec": {"networkConfig": {"subdomainPolicy": "UniquePerReplica"}}}, "spec.networkConfig", "only the leader"),
        ({"metadata": {"annotations": {LWS + "subgroup-exclusive-topology": "a"}}}, "metadata.annotations", "subgroup"),
        ({"metadata": {"finalizers": ["a/b"]}}, "metadata.finalizers", "is not carried over"),
        ({"leaderTemplate": template(pod={"schedulerName": "x"})}, "workerTemplate.spec.schedulerName", "leader's, x"),
        ({"worker": template(args=["--to=llm-${G}-1.llm.team"])}, "containers[0].args[0]", "will not resolve"),
        ({"worker": template(args=["apps.kubernetes.io/pod-index"])}, "args[0]", "pod-index is not carried over"),
        ({"worker": template(pod={"hostname": "one"})}, "spec.hostname", "the operator overwrites it"),
        ({"metadata": {"annotations": {"volcano.sh/preemptable": "true"}}}, "metadata.annotations", "PodGroups"),
        ({"metadata": {"labels": {LWS + "name": "llm"}}}, "metadata.labels", "is not carried over"),
        ({"spec": {"networkConfig": {"policy": "Shared"}}}, "spec.networkConfig.policy", "check its spelling"),
        ({"worker": template(resources={"limits": {"google.com/tpu": 4}})}, "resources.limits", "TPU_*"),
        ({"worker": template(args=[LWS + "subgroup-index"])}, "args[0]", "subgroup-index is not carried over"),
        ({"worker": template() | {"metadata": {"finalizers": ["a/b"]}}}, "metadata.finalizers", "not carried over"),
    ],
)
def test_what_cannot_be_carried_is_named_with_its_place(fields, path, said):
    _, notes = converted(leader_worker_set(**fields))
    assert any(f"{path}: " in line and said in line and line.startswith("<stdin>:") for line in notes.splitlines())


@pytest.mark.parametrize(
    ("source", "error"),
    [
        (leader_worker_set(size="2"), f"<stdin>:7: {GROUP}.size: must be a whole number; remove the quotes"),
        (leader_worker_set(size=0), f"<stdin>:7: {GROUP}.size: must be greater than or equal to 1"),
        (leader_worker_set(template(imag="x")), f"<stdin>:13: {GROUP}.workerTemplate.spec.containers[0].imag: unknown"),
        (leader_worker_set(name="a" * 60), "<stdin>:4: metadata.name: "),
        (leader_worker_set() | {"spec": {}}, f"<stdin>:5: {GROUP}: is required"),
        (leader_worker_set() | {"metadata": []}, "<stdin>:3: metadata.name: is required"),
        (leader_worker_set() | {"apiVersion": "v2"}, "<stdin>:1: apiVersion: must be leaderworkerset.x-k8s.io/v1"),
        (leader_worker_set({"metadata": {}}), f"<stdin>:8: {GROUP}.workerTemplate.spec.containers: must list"),
        (leader_worker_set() | {"kind": "LeaderworkerSet"}, "<stdin>:2: kind: did you mean 'LeaderWorkerSet'?"),
        (["a"], "<stdin>:1: kind: is required"),
    ],
)
def test_bad_input_is_refused_at_its_line_and_nothing_is_printed(source, error):
    [line] = run(source).errors
    assert line.startswith(error)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"selector": {"statefulset.kubernetes.io/pod-name": "llm-0"}}, "pod-name is not carried over"),
        ({"url": "http://llm-0.llm.team:8000"}, "llm-0.llm will not resolve"),
        ({"sourceLabels": ["__meta_kubernetes_pod_label_leaderworkerset_sigs_k8s_io_name"]}, "is not carried over"),
    ],
)
def test_what_another_document_would_miss_is_named(spec, said):
    assert said in converted(leader_worker_set(), other("Any", **spec))[1]


def test_what_kubectl_get_prints_can_be_applied_later_and_the_operators_own_objects_are_left_alone():
    ours, theirs = (other("Service", selector={LWS + "name": "llm"}) for _ in range(2))
    theirs["metadata"]["ownerReferences"] = [{"kind": "LeaderWorkerSet", "name": "llm"}]
    stored = ours | {"metadata": {"name": "x", "resourceVersion": "7", "managedFields": [{}]}}
    unnamed = {"kind": MODEL_SERVING.kind, "metadata": None}

    (_, *printed), notes = converted({"kind": "List", "items": [leader_worker_set(), stored, theirs, unnamed]})

    assert (printed[0]["metadata"], printed[1:]) == ({"name": "x"}, [theirs, unnamed])
    assert "goes with that" in notes


def test_two_that_would_be_one_modelserving_are_refused():
    (serving,), _ = converted(leader_worker_set())
    for first in (serving, leader_worker_set()):
        assert "metadata.name: is already used at <stdin>:4" in run(first, leader_worker_set()).errors[0]
    converted(serving, leader_worker_set(metadata={"namespace": "team"}))


def test_blank_policies_and_an_empty_template_for_no_workers_are_accepted_as_by_the_operator():
    leader = template(pod={"hostname": "one"})
    source = leader_worker_set(size=1, leaderTemplate=leader, workerTemplate={}, restartPolicy="")

    (serving,), _ = converted(source)

    assert serving["spec"]["recoveryPolicy"] == "ServingGroupRecreate"
    assert ["hostname" in each["spec"] for each in render(serving).pods] == [False]


def test_a_file_with_nothing_to_convert_passes_through_and_says_so():
    assert converted(other("Service")) == (
        [other("Service")],
        "<stdin>: holds no LeaderWorkerSet, so nothing changes\n",
    )


@needs_data
def test_every_public_file_comes_up_and_its_service_finds_the_leaders(site):
    paths = files("public-lws/*.yaml")
    assert len(paths) == 4
    for path in paths:
        serving, *services = yaml.safe_load_all(kthena("convert", path).out)
        name, spec = serving["metadata"]["name"], serving["spec"]
        site.up(serving)
        assert len(site.pods(name)) == spec["replicas"] * (1 + spec["template"]["roles"][0]["workerReplicas"])
        for service in services:
            found = [each["metadata"]["name"] for each in site.list(POD, service["spec"]["selector"])]
            assert found == [f"{name}-{group}-default-0-0" for group in range(spec["replicas"])]
        # The next needs whole nodes.
        site.scale(0, name)
        site.until(lambda name=name: not site.pods(name), "the pods to go", name)


def test_with_exclusive_placement_the_real_scheduler_gives_each_group_a_domain_of_its_own(site):
    exclusive = {"annotations": {LWS + "exclusive-topology": "kubernetes.io/hostname"}}
    (serving,), _ = converted(leader_worker_set(size=3, metadata=exclusive, spec={"replicas": 9}))

    site.apply(serving)

    site.until(lambda: site.status().get("availableReplicas") == 8, "a group on each of the eight nodes")
    site.condition("PodsHealthy", False, "Unschedulable")
    places = {
        (pod["metadata"]["labels"][Label.GROUP_NAME], pod["spec"].get("nodeName")) for pod in site.pods().values()
    }
    assert len(places) == len({node for _, node in places}) == 9
