"""`kthena render`, `validate`, `diff` and `crd`."""

import json
import subprocess
import sys

import pytest
import yaml

from kthena.api.crd import crd
from tests.support.data import files, needs_data
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template
from tests.unit.command_line import kthena

ROUTE = plugin("gateway-route", gateways=[{"name": "edge"}])


def test_render_prints_the_revision_then_companions_then_pods_as_yaml_or_json():
    manifest = serving(role(workers=1), replicas=2)
    objects = list(yaml.safe_load_all(kthena("render", "-", stdin=manifest).out))

    assert objects[0]["kind"] == "ControllerRevision"
    assert sorted((each["kind"], each["metadata"]["name"]) for each in objects[1:5]) == [
        *(
            ("PodGroup", "llm-0"),
            ("PodGroup", "llm-1"),
            ("Service", "llm-0-server-0-0"),
            ("Service", "llm-1-server-0-0"),
        )
    ]
    assert [each["metadata"]["name"] for each in objects[5:]] == [f"llm-{g}-server-0-{w}" for g in "01" for w in "01"]
    assert kthena("render", "-", "-o", "json", stdin=manifest).json == {
        "apiVersion": "v1",
        "kind": "List",
        "items": objects,
    }


def test_a_podgroup_crd_in_the_stream_is_what_plugins_see():
    schema = {"openAPIV3Schema": {"properties": {"spec": {"properties": {"minMember": {}}}}}}
    older = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podgroups.scheduling.volcano.sh"},
        "spec": {"versions": [{"name": "v1beta1", "served": True, "schema": schema}]},
    }
    for others, expected in (([], True), ([older], False)):
        group = kthena("render", "-", "-ojson", stdin={"kind": "List", "items": [*others, serving()]}).json["items"][1]
        assert ("subGroupPolicy" in group["spec"]) == expected


def test_explain_says_which_plugin_changed_which_field():
    chain = [
        plugin("demo-pod-tweaks", runtimeClassName="first"),
        plugin("demo-pod-tweaks", {"target": "Worker"}, runtimeClassName="second"),
    ]
    manifest = serving(role(workers=2), plugins=chain, schedulerName="default-scheduler")

    assert kthena("render", "-", "--explain", stdin=manifest).out.splitlines() == [
        "llm-0-server-0-0",
        '  demo-pod-tweaks  spec.runtimeClassName  + "first"',
        "llm-0-server-0-1",
        '  demo-pod-tweaks  spec.runtimeClassName  + "first"',
        '  demo-pod-tweaks  spec.runtimeClassName  "first" -> "second"',
    ]
    assert kthena("render", "-", "--explain", "-ojson", stdin=serving(replicas=0)).json[0] == {
        "pod": "llm-0-server-0-0",
        "plugin": "volcano-gang",
        "hook": "podgroup_strategy",
        "path": "metadata.annotations.scheduling.k8s.io/group-name",
        "old": None,
        "new": "llm-0",
    }
    unshaped = serving(schedulerName="default-scheduler")
    assert kthena("render", "-", "--explain", stdin=unshaped).out == "No plugin changes a pod.\n"


def test_validate_gives_a_verdict_and_an_exit_code():
    both = {"kind": "List", "items": [serving(), serving(name="other")]}
    assert kthena("validate", "-", stdin=both) == (0, "llm: valid\nother: valid\n", "")
    good = kthena("validate", "-", "-o", "json", stdin=both)
    assert (good.code, good.json) == (0, {"valid": True, "errors": [], "warnings": []})

    error = "<stdin>:1: spec.replicas: must be 0 or more"
    for command in ("validate", "render"):
        assert kthena(command, "-", stdin=serving(replicas=-1)).errors == [error]
    bad = kthena("validate", "-", "-o", "json", stdin=serving(replicas=-1))
    assert (bad.code, bad.json) == (1, {"valid": False, "errors": [error], "warnings": []})


def test_validate_finds_an_invalid_pod_that_a_plugins_config_makes():
    tweak = plugin("demo-pod-tweaks", env=[{"name": "A", "valueFrom": {"feildRef": {}}}])
    (error,) = kthena("validate", "-", stdin=serving(plugins=[tweak], replicas=3)).errors
    assert error.endswith("env[3].valueFrom.feildRef: unknown field; did you mean 'fieldRef'?")


def test_several_files_and_folders_are_one_stream(tmp_path):
    preset = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shared"}, "data": {"plugins": "[]"}}
    contents = {
        "models/b.yml": serving(name="b", plugins=[plugin("preset") | {"config": {"name": "shared"}}]),
        "models/a/deep.json": serving(name="a"),
        "models/.git/hidden.yaml": "{",
        "models/README.md": "{",
        "preset.txt": preset,
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    (tmp_path / "models/loop").symlink_to(tmp_path / "models")
    paths = tmp_path / "models", tmp_path / "preset.txt", tmp_path / "models/b.yml", "-"

    assert kthena("validate", *paths, stdin=serving(name="c")) == (0, "a: valid\nb: valid\nc: valid\n", "")
    rendered = kthena("render", *paths, "-ojson", stdin=serving(name="c")).json["items"]
    assert [each["metadata"]["name"][0] for each in rendered if each["kind"] == "Pod"] == ["a", "b", "c"]
    assert kthena("validate", paths[0]).errors[0].startswith(f"{tmp_path}/models/b.yml:1: spec.plugins[0]")


def test_errors_in_several_files_name_each_file_and_line(tmp_path):
    (tmp_path / "a.yaml").write_text("\n" * 9 + json.dumps(serving(replicas=-1)))
    (tmp_path / "longer.yaml").write_text("\n" + json.dumps(serving()))
    assert [each.replace(f"{tmp_path}/", "") for each in kthena("validate", tmp_path).errors] == [
        "a.yaml:10: spec.replicas: must be 0 or more",
        "longer.yaml:2: metadata.name: is already used at a.yaml:10, and this one would overwrite it; rename one",
    ]

    (tmp_path / "a.yaml").write_text("a:\n\tb: 1")
    assert kthena("validate", tmp_path, tmp_path / "gone", "-ojson").json["errors"] == [
        f"{tmp_path}/a.yaml:2: is indented with a tab; YAML needs spaces",
        f"{tmp_path}/gone: No such file or directory",
    ]


def test_a_file_that_cannot_be_read_is_a_short_message(tmp_path):
    assert kthena("render", tmp_path / "gone").errors == [f"{tmp_path}/gone: No such file or directory"]
    assert kthena("validate", tmp_path).errors == [f"{tmp_path}: is empty; expected a ModelServing"]
    assert kthena("validate", "\udcff", "-ojson").json["errors"] == [r"\udcff: No such file or directory"]
    assert kthena("render", "-", "-o", "xml").code == kthena("render").code == 2


@needs_data
def test_the_public_manifests_are_valid():
    verdicts = {path.name: kthena("validate", path).err for path in files("public-manifests/*.yaml")}
    assert verdicts and not any(verdicts.values()), verdicts


def test_the_documented_example_renders_as_described(pytestconfig):
    example = (pytestconfig.rootpath / "docs" / "manifests.md").read_text().split("```yaml\n")[1].split("```")[0]
    assert kthena("render", "-", "-ojson", stdin=example).json["items"][-1]["metadata"]["name"] == "llama-2-decode-0-1"


def test_crd_prints_yaml_or_json():
    assert yaml.safe_load(kthena("crd").out) == kthena("crd", "-o", "json").json == crd()


def test_offline_commands_import_no_network_library(tmp_path):
    (tmp_path / "llm.json").write_text(json.dumps(serving()))
    script = """if True:
        import sys
        from kthena.cli import app
        for arguments in ("--help", "render llm.json", "validate llm.json", "diff llm.json llm.json", "plugins", "crd"):
            assert not app(arguments.split(), standalone_mode=False)
        print(sorted({"kubernetes", "aiohttp"} & sys.modules.keys()), file=sys.stderr)
    """
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    # On a busy machine, a warning about a slow hook may come first.
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, "[]")


@pytest.fixture
def diff(tmp_path):
    def run(old, new, *flags):
        (tmp_path / "old.json").write_text(json.dumps(old))
        return kthena("diff", tmp_path / "old.json", "-", *flags, stdin=new)

    return run


def two_roles(image="app:v1", decode=None, **spec):
    return serving(role("prefill"), role("decode", pod=template(image), **decode or {}), **{"replicas": 4} | spec)


def test_diff_shows_what_is_replaced_why_and_how_it_renders(diff):
    lines = diff(two_roles(), two_roles("app:v2")).out.splitlines()

    assert lines[:5] == [
        "llm:",
        "  prefill: 4 pods replaced",
        "    because its group is replaced as a whole; RoleRollingUpdate would spare it",
        "  decode: 4 pods replaced",
        "    because entryTemplate.spec.containers[0].image changed",
    ]
    assert [line.split() for line in lines if "app:v" in line] == [["-", "image:", "app:v1"], ["+", "image:", "app:v2"]]
    assert lines[-1] == "  groups: at least 3 serving, at most 4 in existence"


@pytest.mark.parametrize(
    ("spec", "replaced", "fewest", "most"),
    [
        ({"rolloutStrategy": rolling(maxUnavailable="50%")}, [4, 4], 2, 4),
        ({"rolloutStrategy": rolling(maxUnavailable=0, maxSurge=2)}, [4, 4], 4, 6),
        ({"rolloutStrategy": rolling(maxUnavailable=4, partition=3)}, [1, 1], 3, 4),
        ({"replicas": 1}, [1, 1], 0, 1),
        ({"rolloutStrategy": BY_ROLE}, [0, 4], 0, 4),
        ({"rolloutStrategy": BY_ROLE, "decode": {"replicas": 2}}, [0, 8], 4, 4),
        ({"rolloutStrategy": BY_ROLE, "decode": {"maxUnavailable": 0, "maxSurge": 1}}, [0, 4], 4, 4),
    ],
)
def test_diff_counts_groups_and_warns_of_an_outage(diff, spec, replaced, fewest, most):
    old, new = two_roles(**spec), two_roles("app:v2", **spec)
    result = diff(old, new, "-o", "json").json["llm"]

    assert [each["replaced"] for each in result["roles"]] == replaced
    assert (result["fewestServing"], result["mostExisting"], result["outage"]) == (fewest, most, fewest == 0)
    assert ("WARNING: this edit means an outage" in diff(old, new).out) == (fewest == 0)


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        ({}, "none, so pods are stopped at once"),
        ({"plugins": [ROUTE]}, "4 groups, each with 10 s out of traffic\n"),
        (
            {"plugins": [ROUTE, plugin("request-drain")], "rolloutStrategy": BY_ROLE},
            "4 role replicas, each with 10 s out of traffic, then up to 300 s for drain hooks",
        ),
    ],
)
def test_diff_includes_the_drains(diff, spec, line):
    assert f"  drains: {line}" in diff(two_roles(**spec), two_roles("app:v2", **spec)).out
    assert "drains:" not in diff(two_roles(**spec), two_roles(**spec)).out


def test_diff_blames_a_plugin_only_for_the_roles_in_its_scope(diff):
    tweak = plugin("demo-pod-tweaks", {"roles": ["decode"]}, runtimeClassName="nvidia")
    old, new = two_roles(rolloutStrategy=BY_ROLE), two_roles(rolloutStrategy=BY_ROLE, plugins=[tweak])
    prefill, decode = diff(old, new, "-ojson").json["llm"]["roles"]

    assert (prefill["replaced"], decode["reasons"]) == (0, ["plugin demo-pod-tweaks changed"])
    assert "+  runtimeClassName: nvidia" in decode["diff"]


def test_diff_of_scaling_and_respelling_replaces_nothing(diff):
    decode = role("decode", replicas=2, pod=template(imagePullPolicy="IfNotPresent", env=[]))
    assert diff(two_roles(), serving(decode, role("prefill"), replicas=4)).out.splitlines() == [
        "llm: no pod is replaced",
        "  decode: 4 pods added",
        "  prefill: untouched",
        "  groups: at least 4 serving, at most 4 in existence",
    ]


def test_diff_shows_a_role_whose_pods_change_because_another_role_arrives(diff):
    def split(*roles):
        return serving(*roles, role("decode"), plugins=[plugin("endpoint-picker")], rolloutStrategy=BY_ROLE)

    added = diff(split(), split(role("prefill"))).out
    edited = diff(split(role("prefill")), split(role("prefill", pod=template("app:v2")))).out

    assert "  decode: 1 pod replaced" in added and "llm-d-routing-sidecar" in added
    assert "  decode: untouched" in edited and "  prefill: 1 pod replaced" in edited


def test_diff_refuses_what_it_cannot_compare(diff):
    assert diff(serving(), serving(replicas=-1)).errors == ["<stdin>:1: spec.replicas: must be 0 or more"]
    assert kthena("diff", "-", "-").errors == ["only one of OLD and NEW can be standard input"]
