"""Accounts and rights: what a ModelServing's author gets, and what takes the operator's word."""

import pytest

from kthena import POD
from kthena.testing import Rejected, render
from tests.builtin.serving_bench import (
    ACCOUNT,
    DEPLOYMENT,
    PICKER,
    Bench,
    message,
    other,
    picker,
    split_roles,
    verdict,
)
from tests.support.specs import role, serving, template

MODEL_ACCOUNT = other(
    ACCOUNT,
    "models",
    metadata={"annotations": {"example.com/identity": "a", "kubectl.kubernetes.io/last-applied-configuration": "{}"}},
    secrets=[{"name": "hub-token"}],
    imagePullSecrets=[{"name": "mirror"}],
)
DEFAULT_ACCOUNT = other(
    ACCOUNT, "default", metadata={"annotations": {"example.com/identity": "b"}}, imagePullSecrets=[{"name": "usual"}]
)


def operator(**settings):
    return {"endpoint-picker": {"settings": settings, "allowClusterScoped": True}}


def as_account(name):
    return template(pod={"serviceAccountName": name})


def bindings(made):
    return {
        each["roleRef"]["name"]: [subject["name"] for subject in each["subjects"]]
        for each in made.objects
        if each["kind"].endswith("RoleBinding")
    }


@pytest.mark.parametrize(("assigned", "users"), [(False, {65534, None}), (True, {None})])
def test_no_container_names_a_user_where_the_cluster_assigns_them(assigned, users):
    manifest = serving(*split_roles(), plugins=[picker(model="oci://registry.example.com/qwen:1")])
    bench = Bench(operator(clusterAssignsUsers=assigned)).up(manifest)

    pod = bench.get(DEPLOYMENT, PICKER)["spec"]["template"]["spec"]
    (sidecar,) = bench.get(POD, "llm-0-decode-0-0")["spec"]["initContainers"]
    contexts = [each["securityContext"] for each in (*pod["initContainers"], *pod["containers"], sidecar)]
    assert {each.get("runAsUser") for each in contexts} == users and all(each["runAsNonRoot"] for each in contexts)


def test_the_roles_only_read_but_for_the_pickers_own_lease():
    def writes(**config):
        made = render(serving(*split_roles(), plugins=[picker(**config)]))
        assert bindings(made) == {"llm-epp-role": ["llm-epp-sa"], "llm-sidecar-role": ["llm-sidecar-sa"]}
        rules = [rule for each in made.of_kind("Role") for rule in each["rules"]]
        assert not {"secrets", "configmaps", "*"} & {name for rule in rules for name in rule["resources"]}
        return [
            (each["resources"], each["resourceNames"]) for each in rules if each["verbs"] != ["get", "list", "watch"]
        ]

    assert writes() == []
    lease = "epp-default-llm-inference-pool.gateway-api-inference-extension.sigs.k8s.io"
    assert writes(replicas=2) == [(["leases"], [lease])]


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize(("named", "pulls"), [("models", "mirror"), (None, "usual"), ("absent", None)])
def test_the_account_inherits_pull_secrets_and_annotations_only_if_the_operator_says(named, pulls, copies):
    made = render(
        serving(role(pod=as_account(named)), plugins=[picker(model="s3://bucket/model")]),
        objects=[MODEL_ACCOUNT, DEFAULT_ACCOUNT],
        settings=operator(copyAccountAnnotations=copies),
    )

    account = made.get("ServiceAccount", "llm-epp-sa")
    assert account.get("imagePullSecrets") == (pulls and [{"name": pulls}])
    copied = {key for key in account["metadata"]["annotations"] if not key.startswith("modelserving.volcano.sh/")}
    assert copied == ({"example.com/identity"} if copies and named == "models" else set())
    fetcher = made.get("Deployment", PICKER)["spec"]["template"]["spec"]["initContainers"][0]
    secrets = [each["secretRef"]["name"] for each in fetcher.get("envFrom", ())]
    assert secrets == [each["name"] for each in account.get("secrets", ())] == ["hub-token"] * (named == "models")


@pytest.mark.parametrize("key", ["serviceAccountName", "serviceAccount"])
def test_an_existing_account_takes_the_operators_word(key):
    manifest = serving(plugins=[picker(template={"spec": {key: "models"}})])
    for settings in (None, operator(existingAccounts=["elsewhere/*", "default/model"])):
        with pytest.raises(Rejected, match="needs the operator to list default/models in the setting existingAccounts"):
            render(manifest, objects=[MODEL_ACCOUNT], settings=settings)
    settings = operator(existingAccounts=["*/models"])

    made = render(manifest, objects=[MODEL_ACCOUNT], settings=settings)

    assert (made.of_kind("ServiceAccount"), bindings(made)) == ([], {"llm-epp-role": ["models"]})
    assert made.get("Deployment", PICKER)["spec"]["template"]["spec"]["serviceAccountName"] == "models"
    assert verdict(render(manifest, settings=settings), "Ready") == ("False", "ServiceAccountNotFound")


def test_the_decode_pods_own_account_is_bound_only_with_the_operators_word():
    manifest = serving(role("prefill"), role("decode", pod=as_account("models")), plugins=[picker()])

    made = render(manifest)
    assert "llm-sidecar-role" not in bindings(made)
    assert "bind the Role llm-sidecar-role" in message(made, "SidecarAccountBound")
    assert made.get("Pod", "llm-0-decode-0-0")["spec"]["serviceAccountName"] == "models"

    made = render(manifest, settings=operator(existingAccounts=["default/models"]))
    assert (bindings(made)["llm-sidecar-role"], verdict(made, "SidecarAccountBound")) == (["models"], None)


def test_someone_elses_account_that_has_our_name_is_neither_bound_nor_used():
    theirs = [other(ACCOUNT, name) for name in ("llm-epp-sa", "llm-sidecar-sa")]

    bench = Bench(operator(authDelegator=True)).up(serving(*split_roles(), plugins=[picker()]), theirs)

    assert [name for kind, name in bench.created if "Binding" in kind.kind] + bench.names(DEPLOYMENT) == []
    assert verdict(bench, "SchedulerWorkloadReady") == ("False", "NameTaken")


def test_the_cluster_wide_binding_is_the_operators_choice_and_its_name_cannot_collide():
    def names(namespace, name, settings):
        manifest = serving(name=name, plugins=[picker()])
        manifest["metadata"]["namespace"] = namespace
        return [each["metadata"]["name"] for each in render(manifest, settings=settings).of_kind("ClusterRoleBinding")]

    assert names("a", "b", None) == names("a", "b", operator()) == []
    assert names("a-b", "c", operator(authDelegator=True)) == ["kthena:epp-auth:a-b:c"]
    assert names("a", "b-c", operator(authDelegator=True)) == ["kthena:epp-auth:a:b-c"]
    with pytest.raises(Rejected, match="needs allowClusterScoped"):
        names("a", "b", {"endpoint-picker": {"settings": {"authDelegator": True}}})


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"hostNetwork": True}, "hostNetwork"),
        ({"hostPID": True}, "hostPID"),
        ({"volumes": [{"name": "node", "hostPath": {"path": "/data"}}]}, "volumes[0].hostPath"),
        ({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}, "securityContext.seccompProfile.type"),
        (
            {"containers": [{"name": "main", "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}}]},
            "containers[0].securityContext.capabilities.add",
        ),
        (
            {"initContainers": [{"name": "own", "image": "own:1", "securityContext": {"privileged": True}}]},
            "initContainers[0].securityContext.privileged",
        ),
        (
            {"containers": [{"name": "main", "ports": [{"containerPort": 1, "hostPort": 1}]}]},
            "containers[0].ports[0].hostPort",
        ),
    ],
)
def test_the_template_gets_no_access_to_the_node(spec, path):
    with pytest.raises(Rejected) as refusal:
        render(serving(plugins=[picker(template={"spec": spec})]))

    assert f"config.template.spec.{path}: is not allowed" in str(refusal.value)


def test_model_pods_cannot_run_as_the_picker_and_decode_pods_need_their_token():
    with pytest.raises(Rejected, match="serviceAccountName: cannot be llm-epp-sa"):
        render(serving(role(pod=as_account("llm-epp-sa")), plugins=[picker()]))
    with pytest.raises(Rejected, match="automountServiceAccountToken: cannot be false"):
        render(serving(*split_roles(pod={"automountServiceAccountToken": False}), plugins=[picker()]))
