"""Bad input that reaches a real API server."""

import json
import subprocess

import pytest

from kthena import MODEL_SERVING, Label
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONFIG_MAP, POD
from tests.support.specs import plugin, role, serving, template
from tests.unit.command_line import kthena

ODD = "\x1b[2J[bold]x[/nope]\nforged,a!=b"
ODD_AS_TEXT = r"\x1b[2J[bold]x[/nope]\nforged,a!=b"


def test_scaling_past_a_limit_is_refused_while_the_pods_stay(site):
    # With one group, the pod names are exactly as long as they may be.
    name = "a" * 50
    site.up(serving(name=name))
    uids = site.uids(name)

    for replicas, cause in ((2_000_000_000, "may have at most 50,000"), (100, "2 over 63 characters")):
        site.scale(replicas, name)
        assert cause in site.condition("SpecValid", False, "InvalidSpec", name)["message"]
        assert (site.uids(name), site.status(name)["availableReplicas"]) == (uids, 1)
    assert site.event("InvalidSpec")["type"] == "Warning"

    site.scale(2, name)
    site.available(name)
    assert len(site.uids(name)) == 2 and uids.items() <= site.uids(name).items()


def test_a_name_too_long_even_for_a_label_is_reported(site):
    name = "a" * 253
    site.apply(serving(name=name))

    assert "203 over 63 characters" in site.condition("SpecValid", False, name=name)["message"]
    assert site.event("InvalidSpec")["involvedObject"]["name"] == name
    assert site.events("CreateRefused") == site.list(POD) == site.list(CONFIG_MAP) == []
    assert "203 over" in kthena("status", name, "--kubeconfig", site.box.kubeconfig, "-n", site.namespace).out


def test_text_from_a_spec_stays_text(site):
    def status(name="llm"):
        return kthena("status", name, "--kubeconfig", site.box.kubeconfig, "-n", site.namespace)

    pod = template(f"{ODD.split()[0]}:v1") | {"metadata": {"labels": {Label.NAME: "other,a!=b"}}}
    selector = site.up(serving(role(pod=pod)))["status"]["labelSelector"]
    selected = site.api.run(site.api.client.list(POD, site.namespace, {"labelSelector": selector}))
    assert [each["metadata"]["name"] for each in selected] == ["llm-0-server-0-0"]

    site.apply(serving(role(pod=pod), plugins=[plugin("stamp", **{ODD: 1})]))
    assert ODD in site.condition("SpecValid", False)["message"]
    site.until(lambda: f"{site.namespace}/llm: InvalidPlugin" in site.box.controller.output(), "the log line")
    shown = status().out
    assert ODD_AS_TEXT in shown and r"\x1b[2J[bold]x[/nope]:v1" in shown
    for text in (shown, site.box.controller.output()):
        assert "\x1b" not in text and "\nforged" not in text
    for name in ("llm,a!=b", "llm?a", "x/../llm"):
        assert name in status(name).errors[0]


def test_the_crd_fills_in_defaults_and_what_kubectl_prints_renders_the_same(site):
    bare = {"name": "server", "workerReplicas": 0, "entryTemplate": template(ports=[{"containerPort": 80}])}
    manifest = serving(bare, plugins=[plugin("stamp")], rolloutStrategy={"rollingUpdateConfiguration": {}})
    del manifest["spec"]["replicas"]
    manifest["spec"]["template"]["networkTopology"] = {"groupPolicy": {}}

    assert site.up(manifest)["spec"] == {
        "replicas": 1,
        "schedulerName": "volcano",
        "recoveryPolicy": "RoleRecreate",
        "rolloutStrategy": {"type": "ServingGroupRollingUpdate", "rollingUpdateConfiguration": {"maxUnavailable": 1}},
        "plugins": [{"name": "stamp", "type": "BuiltIn"}],
        "template": {
            "restartGracePeriodSeconds": 0,
            "networkTopology": {"groupPolicy": {"mode": "hard"}},
            "roles": [bare | {"replicas": 1, "maxUnavailable": 1}],
        },
    }
    kubectl = [site.box.kubectl, "--kubeconfig", site.box.kubeconfig, f"--cache-dir={site.box.folder}"]
    get = ["get", "modelservings", "-n", site.namespace, "-o", "yaml", "--show-managed-fields"]
    saved = subprocess.run([*kubectl, *get], capture_output=True, check=True).stdout
    manifest["metadata"]["namespace"] = site.namespace
    flag = "--plugin=stamp=tests.support.plugins:Stamp"
    written, printed = (
        kthena("render", "-", "-ojson", flag, stdin=each).json for each in (json.dumps(manifest), saved)
    )
    assert written == printed
    assert written["items"][-1]["metadata"]["labels"] == site.pods()["llm-0-server-0-0"]["metadata"]["labels"]


def test_the_crd_keeps_role_names_unique_and_the_gang_policy_as_it_was(site):
    def edit(**template):
        site.patch(MODEL_SERVING, "llm", {"spec": {"template": template}})

    site.apply(serving(replicas=0))
    edit(gangPolicy={})
    edit(gangPolicy={"minRoleReplicas": {"server": 1}})
    for change, message in (
        ({"gangPolicy": None}, "gangPolicy cannot be removed"),
        ({"gangPolicy": {"minRoleReplicas": None}}, "minRoleReplicas cannot be removed"),
        ({"gangPolicy": {"minRoleReplicas": {"server": 0}}}, "minRoleReplicas is immutable"),
        ({"gangPolicy": {"minRoleReplicas": {"server": None}}}, "minRoleReplicas is immutable"),
        ({"roles": [role(), role()]}, "role names must be unique"),
        ({"roles": list(map(role, "abcde"))}, "at most 4 items"),
        ({"roles": [role("a,b=c")]}, "should match"),
    ):
        with pytest.raises(ApiError, match=message):
            edit(**change)
    edit(roles=[role(replicas=2)])


def test_each_warning_gets_one_event_and_costs_nothing_afterwards(site):
    def counts():
        return sorted((each["type"], each["message"][:15], each["count"]) for each in site.events("SpecWarning"))

    site.up(serving(plugins=[plugin("start-order")]))
    site.event("SpecWarning")
    site.stop_controller()
    site.start_controller()
    site.up(serving(replicas=2, plugins=[plugin("start-order"), plugin("volcano-gang", {"target": "Worker"})]))

    assert site.requests_after_touching_pods() == []
    assert counts() == [("Warning", "spec.plugins[0]", 1), ("Warning", "spec.plugins[1]", 1)]
    assert "warning: spec.plugins[0]: has no effect" in site.condition("SpecValid", True)["message"]
    site.up(serving())
    assert site.condition("SpecValid", True)["message"] == ""
