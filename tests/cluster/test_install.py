"""`kthena manifests` and the Helm chart."""

import json
import re
import subprocess

import pytest
import yaml

from kthena.install.manifests import Install
from kthena.k8s.kinds import CRD
from kthena.plugins.registry import Registry
from plugins_builtin.autoscaler.role_scale import ROLE_SCALE
from tests.support.chart import CHART, helm
from tests.support.plugins import CLASSES
from tests.support.site import kthena


def by_identity(text):
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {(each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): each for each in objects}


@pytest.mark.parametrize("customised", [False, True], ids=["defaults", "options"])
def test_the_chart_gives_the_same_objects(tmp_path, customised):
    (tmp_path / "settings.yaml").write_text("endpoint-picker: {allowClusterScoped: true}")
    options = ["--image=example.com/kthena:1", "--replicas=3", "--no-crd", "--no-webhook", "--watch-namespace=a,123"]
    options += ["--allow-plugins=endpoint-picker,leaderworkerset", f"--plugin-settings={tmp_path}/settings.yaml"]
    options += ["--run-as-user=1000680000", "--translate=leaderworkerset"]
    flags = ["--namespace=serving", *(options if customised else [])]
    printed = by_identity(kthena("manifests", *flags).stdout)
    (tmp_path / "values.yaml").write_text(kthena("manifests", "--helm-values", *flags).stdout if customised else "")

    charted = by_identity(helm("template", "any", CHART, "-n", "serving", "-f", tmp_path / "values.yaml"))

    del printed["Namespace", None, "serving"]
    for (kind, _, _), each in charted.items():
        if kind == "CustomResourceDefinition":
            assert each["metadata"].pop("annotations") == {"helm.sh/resource-policy": "keep"}
    assert charted == printed, "run tools/chart.py if the CRD or a built-in's kinds have changed"
    assert len(printed) == 10


def test_the_user_can_be_left_to_the_cluster_and_is_still_not_root():
    printed = kthena("manifests", "--run-as-user=none").stdout
    charted = helm("template", "any", CHART, "-n", "kthena-system", "--set", "runAsUser=null")

    for text in (printed, charted):
        pod = by_identity(text)["Deployment", "kthena-system", "kthena-modelserving"]["spec"]["template"]["spec"]
        assert pod["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    # The kubelet cannot tell that a user given by name is not root, and would refuse the pod.
    assert re.findall(r"(?m)^USER (.*)", (CHART.parent.parent / "Dockerfile").read_text())[-1] == "65532"


def test_the_rights_to_translate_come_only_with_the_flag():
    def access(text):
        objects = by_identity(text)
        rules = objects["ClusterRole", None, "kthena-modelserving"]["rules"]
        pod = objects["Deployment", "kthena-system", "kthena-modelserving"]["spec"]["template"]["spec"]
        rights = {(verb, resource) for rule in rules for verb in rule["verbs"] for resource in rule["resources"]}
        return rights | set(pod["containers"][0]["args"])

    off = access(kthena("manifests").stdout)
    on = access(helm("template", "any", CHART, "-n", "kthena-system", "--set", "translate={leaderworkerset}"))

    assert on - off == {
        *((verb, "leaderworkersets") for verb in ("get", "list", "watch")),
        *(("patch", "leaderworkersets/status"), ("update", "leaderworkersets/finalizers")),
        *((verb, "modelservings") for verb in ("create", "update", "delete")),
        "--translate=leaderworkerset",
    }


def test_root_is_refused_as_the_user():
    result = kthena("manifests", "--run-as-user=0")

    assert result.returncode and "other than root" in result.stderr and not result.stdout


def test_the_api_server_accepts_the_manifests_and_the_pod_under_the_restricted_standard(site):
    site.api.apply(
        {"apiVersion": "v1", "kind": "Namespace"}
        | {"metadata": {"name": site.namespace, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    )
    printed = kthena("manifests", "-n", site.namespace).stdout
    command = [site.box.kubectl, "--kubeconfig", site.box.kubeconfig, f"--cache-dir={site.box.folder}"]

    subprocess.run([*command, "apply", "--dry-run=server", "-f", "-"], input=printed, text=True, check=True)

    pod = by_identity(printed)["Deployment", site.namespace, "kthena-modelserving"]["spec"]["template"]
    created = site.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "controller"}, "spec": pod["spec"]})
    (container,) = created["spec"]["containers"]
    assert container["securityContext"]["readOnlyRootFilesystem"] and container["resources"]["requests"]
    dry_run = kthena(*container["args"], "--dry-run", "--kubeconfig", site.box.kubeconfig, "-n", site.namespace)
    assert (dry_run.returncode, dry_run.stdout) == (0, "There is no ModelServing.\n")


def test_rights_follow_the_plugins_that_may_load():
    def resources(registry):
        granted = Install(registry, with_webhook=False).access()
        return {name for each in granted for rule in each.get("rules", ()) for name in rule["resources"]}

    core = resources(Registry(defaults=(), allow=()))

    assert core == {"pods", "configmaps", "controllerrevisions", "events", "leases", "customresourcedefinitions"} | {
        "modelservings", "modelservings/status", "modelservings/finalizers"
    }  # fmt: skip
    assert resources(Registry(allow=())) - core == {"services", "podgroups", "queues"}
    declared = resources(Registry({"declare": CLASSES["declare"]}, defaults=(), allow=()))
    assert declared - core == {"services", "deployments", "secrets"}


def test_installs_in_two_namespaces_share_only_the_plugins_crds():
    first, second = set(), set()
    for found, name in ((first, "a"), (second, "b")):
        for each in Install(Registry(), namespace=name, with_crd=False, watch_namespaces=[f"team-{name}"]).objects():
            found.update(by_identity(json.dumps(each)))

    assert len(first) == 12 and first & second == {("CustomResourceDefinition", None, ROLE_SCALE.resource)}


def test_no_name_is_one_of_upstreams_and_no_right_is_a_wildcard():
    objects = [each for each in Install(Registry()).objects() if each["kind"] not in (CRD.kind, "Namespace")]

    assert all(each["metadata"]["name"].startswith("kthena-modelserving") for each in objects)
    assert "controller-manager" not in json.dumps(objects)
    assert "*" not in json.dumps([each.get("rules") for each in objects])
