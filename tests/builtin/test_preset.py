import json
import random

import pytest
import yaml

from kthena import MODEL_SERVING, PluginEntry, container, find_condition, overlay
from kthena.api import names
from kthena.cli.diff import diff
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.testing import Rejected, check_contract, render
from plugins_builtin.autoscaler.health import HPA
from plugins_builtin.preset.merging import combine
from tests.builtin.serving_bench import Bench, verdict
from tests.support.plugins import Stamp
from tests.support.specs import plugin, role, rolling, serving

SYSTEM = "kthena-system"
ROLES = ["prefill", "decode"]
CPU = {"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 70}}}


def preset(*entries, name="h100", namespace=None, text=None):
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name} | ({"namespace": namespace} if namespace else {}),
        "data": {"plugins": yaml.safe_dump(list(entries)) if text is None else text},
    }


def use(name="h100"):
    return {"name": "preset", "config": {"name": name}}


def tweaks(scope=None, **annotations):
    return plugin("demo-pod-tweaks", scope, annotations=annotations)


def port(name, number):
    return {"name": name, "containerPort": number}


def rendered(chain, *presets):
    return render(serving(*map(role, ROLES), plugins=chain), {"stamp": Stamp}, objects=presets)


def stored(chain, *presets):
    (revision,) = rendered(chain, *presets).of_kind("ControllerRevision")
    return [{key: value for key, value in entry.items() if key != "type"} for entry in revision["data"]["plugins"]]


def stamp(pod):
    return next(each["value"] for each in container(pod)["env"] if each["name"] == "STAMP")


def test_it_makes_the_same_objects_and_revision_as_the_chain_written_out():
    chain = [tweaks({"roles": ["server"]}, a="1"), plugin("autoscaler", maxReplicas=2, metrics=[CPU])]

    by_preset = check_contract(serving(plugins=[use()]), objects=[preset(*chain)])

    assert by_preset.objects == render(serving(plugins=chain)).objects


def test_the_own_namespace_goes_before_the_controllers():
    own, system, foreign = (preset(tweaks(at=each), namespace=each) for each in ("default", SYSTEM, "foreign"))

    for presets, found in (([system, own], "default"), ([system, foreign], SYSTEM)):
        result = rendered([use()], *presets)
        assert result.pods[0]["metadata"]["annotations"]["at"] == found
        assert [result.condition("PresetsCombined")[key] for key in ("status", "message")] == ["True", f"{found}/h100"]
    with pytest.raises(Rejected, match=f"no ConfigMap 'h100' in namespace default or {SYSTEM}"):
        rendered([use()], foreign)


def test_a_later_entry_merges_in_the_presets_place_and_an_earlier_one_does_not():
    chain = [tweaks(early="1"), use(), plugin("content-hash"), tweaks(b="mine", c="mine")]

    assert stored(chain, preset(tweaks(a="1", b="1"), plugin("stamp"))) == [
        *(tweaks(early="1"), tweaks(a="1", b="mine", c="mine"), plugin("stamp"), plugin("content-hash"))
    ]


def test_an_override_need_not_be_valid_alone():
    chain = [use(), plugin("autoscaler", minReplicas=2)]

    hpa = rendered(chain, preset(plugin("autoscaler", maxReplicas=8, metrics=[CPU]))).get(HPA.kind, "llm")

    assert (hpa["spec"]["minReplicas"], hpa["spec"]["maxReplicas"]) == (2, 8)


def test_a_later_preset_is_stronger_and_the_status_lists_both():
    chain = [use("base"), use("team"), tweaks(c="mine")]
    presets = (
        preset(tweaks(a="base", b="base", c="base"), name="base"),
        preset(tweaks(b="team", c="team"), name="team"),
    )

    assert stored(chain, *presets) == [tweaks(a="base", b="team", c="mine")]
    assert rendered(chain, *presets).condition("PresetsCombined")["message"] == "default/base; default/team"


PREFILL, DECODE, WORKER = {"roles": ["prefill"]}, {"roles": ["decode"]}, {"roles": [], "target": "Worker"}


@pytest.mark.parametrize(
    ("entries", "later", "expected"),
    [
        ([tweaks(a="1")], tweaks(DECODE, b="2"), [tweaks(PREFILL, a="1"), tweaks(DECODE, a="1", b="2")]),
        ([tweaks(a="1")], tweaks({"roles": ROLES}, b="2"), [tweaks(a="1", b="2")]),
        ([tweaks(PREFILL, a="1")], tweaks(DECODE, b="2"), [tweaks(PREFILL, a="1"), tweaks(DECODE, b="2")]),
        (
            [tweaks(PREFILL, a="1"), tweaks(DECODE, a="2")],
            tweaks(b="3"),
            [tweaks(PREFILL, a="1", b="3"), tweaks(DECODE, a="2", b="3")],
        ),
        ([tweaks(a="1")], tweaks(WORKER, b="2"), [tweaks(a="1"), tweaks(WORKER, b="2")]),
        ([tweaks(WORKER, a="1")], tweaks(WORKER, b="2"), [tweaks(WORKER, a="1", b="2")]),
        ([tweaks({"roles": ["encode"]}, a="1")], tweaks(b="2"), [tweaks({"roles": ["encode"]}, a="1", b="2")]),
    ],
)
def test_an_override_applies_within_its_scope(entries, later, expected):
    assert stored([use(), later], preset(*entries)) == expected


def test_for_any_scopes_each_role_gets_the_presets_entry_and_the_overrides_that_cover_it():
    rng, roles = random.Random(5), ["a", "b", "c"]

    def entry(key):
        return PluginEntry(name="p", config={key: 1, "last": key}, scope={"roles": rng.sample(roles, rng.randrange(4))})

    for _ in range(300):
        base, rest = entry("base"), [entry(f"later{n}") for n in range(rng.randrange(4))]
        result = combine([base], rest, roles)
        for name in roles:
            got = [each.config for each in result if each.scope.covers(name)]
            later = [each.config for each in rest if each.scope.covers(name)]
            if base.scope.covers(name):
                assert got == [{key: value for config in (base.config, *later) for key, value in config.items()}]
            else:
                assert got == [each.config for each in rest if name in each.scope.roles]


@pytest.mark.parametrize(
    ("base", "over", "expected"),
    [
        ({"a": {"b": 1, "c": 1}}, {"a": {"c": 0, "b": None}}, {"a": {"b": 1, "c": 0}}),
        ({"args": ["a", "b"]}, {"args": ["c"]}, {"args": ["c"]}),
        ({"metrics": [CPU]}, {"metrics": []}, {"metrics": []}),
        ({"env": [{"name": "A"}] * 2}, {"env": []}, {"env": [{"name": "A"}] * 2}),
        ({"ports": [1]}, {"ports": [2]}, {"ports": [2]}),
        ({"ports": [port("a", 1)]}, {"ports": [port("a", 2)]}, {"ports": [port("a", 2)]}),
        ({"ports": [port("a", 1)]}, {"ports": [port("a", 2), port("b", 1)]}, {"ports": [port("b", 1), port("a", 2)]}),
        ({"ports": [port("a", 1), port("b", 1)]}, {"ports": [port("b", 1)]}, {"ports": [port("a", 1), port("b", 1)]}),
        (
            {"ports": [port("a", 1), port("b", 2)]},
            {"ports": [port("a", 2)]},
            {"ports": [port("a", 2), port("b", 2)]},
        ),
        (
            {"ports": [port("a", 53) | {"protocol": "UDP"}]},
            {"ports": [port("a", 53) | {"protocol": "UDP"}, port("b", 53) | {"protocol": "TCP"}]},
            {"ports": [port("a", 53) | {"protocol": "UDP"}, port("b", 53) | {"protocol": "TCP"}]},
        ),
        (
            {"ports": [{"containerPort": 53}]},
            {"ports": [{"containerPort": 53, "protocol": "UDP"}, {"containerPort": 53}]},
            {"ports": [{"containerPort": 53}, {"containerPort": 53, "protocol": "UDP"}]},
        ),
        (
            {"containers": [{"name": "m"}]},
            {"containers": [{"name": "m", "image": "i"}, {"name": "m", "args": ["a"]}]},
            {"containers": [{"name": "m", "image": "i", "args": ["a"]}]},
        ),
        ({"imagePullSecrets": [{"name": "a"}]}, {"imagePullSecrets": []}, {"imagePullSecrets": []}),
        (
            {"volumeMounts": [{"name": "a", "mountPath": "/m", "readOnly": True}]},
            {"volumeMounts": [{"name": "b", "mountPath": "/m"}]},
            {"volumeMounts": [{"name": "b", "mountPath": "/m", "readOnly": True}]},
        ),
        (
            {"startupProbe": {"grpc": {"port": 1}, "periodSeconds": 5}},
            {"startupProbe": {"tcpSocket": {"port": 2}}},
            {"startupProbe": {"tcpSocket": {"port": 2}, "periodSeconds": 5}},
        ),
        (
            {"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "1"}]},
            {"env": [{"name": "C"}, {"name": "A", "valueFrom": {}}]},
            {"env": [{"name": "A", "valueFrom": {}}, {"name": "B", "value": "1"}, {"name": "C"}]},
        ),
        (
            {"containers": [{"name": "m", "image": "i", "ports": [{"containerPort": 1, "name": "x"}]}]},
            {"containers": [{"name": "m", "ports": [{"containerPort": 1, "name": "y"}, {"containerPort": 2}]}]},
            {
                "containers": [
                    {"name": "m", "image": "i", "ports": [{"containerPort": 1, "name": "y"}, {"containerPort": 2}]}
                ]
            },
        ),
    ],
)
def test_config_merges_as_a_pod_template_does(base, over, expected):
    before = json.dumps(base)

    assert overlay(base, over) == expected
    assert json.dumps(base) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ConfigMap default/h100, plugins: must be a list"),
        ("name: stamp", "must be a list"),
        ("- name: [", "ConfigMap default/h100, plugins:"),
        ("- name: a\n  name: b", "plugins:2: "),
        ("- stamp", r"plugins\[0\]: must be a mapping"),
        ("- config: {}", r"plugins\[0\].name: is required"),
        ("- name: stamp\n  confg: {}", r"plugins\[0\].confg: unknown field"),
        ("- name: stamp\n  scope: {role: [a]}", r"plugins\[0\].scope.role: unknown field"),
        ("- {name: preset, config: {name: h100}}", "a preset cannot list another"),
        ("- name: stomp", r"spec.plugins\[0\]\(stomp\).name: no plugin 'stomp' is installed; did you mean 'stamp'"),
        ("- {name: stamp, config: {valeu: x}}", r"spec.plugins\[0\]\(stamp\).config.valeu: unknown field"),
        ([{"name": "stamp"}], "is not a preset: it needs YAML text under data.plugins"),
    ],
)
def test_a_bad_preset_is_refused_with_its_place(text, message):
    with pytest.raises(Rejected, match=message):
        rendered([use()], preset(text=text))


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ([use("H100")], r"plugins\[0\].config.name"),
        ([use() | {"scope": DECODE}], "a preset takes no scope"),
        ([use(), tweaks({"roles": ["decode", "prefil"]})], r"plugins\[1\].scope.roles\[1\]: 'prefil' names no role"),
    ],
)
def test_a_bad_use_is_refused(chain, message):
    with pytest.raises(Rejected, match=message):
        rendered(chain, preset(tweaks(a="1")))


@pytest.mark.parametrize("entry", [use("missing"), use("Misspelt")])
def test_overrides_of_a_preset_that_failed_are_not_judged_alone(entry):
    with pytest.raises(Rejected) as refusal:
        rendered([entry, plugin("autoscaler", minReplicas=2)])

    assert "plugins[0]" in str(refusal.value)
    assert "maxReplicas" not in str(refusal.value)


def test_a_preset_with_a_scope_is_not_reported_as_combined():
    bench = Bench().up(serving(plugins=[use() | {"scope": {"roles": ["server"]}}]), [preset(tweaks(a="b"))])
    assert verdict(bench, "PresetsCombined") == ("False", "CombineBaseError")


def test_offline_commands_take_presets_from_the_stream(tmp_path, capsys):
    for version in ("old", "new"):
        stream = [serving(replicas=2, plugins=[use()]), preset(tweaks(version=version), namespace=SYSTEM)]
        (tmp_path / version).write_text(yaml.safe_dump_all(stream))

    diff(str(tmp_path / "old"), str(tmp_path / "new"))

    assert [line.split() for line in capsys.readouterr().out.splitlines() if "version:" in line] == [
        ["-", "version:", "old"],
        ["+", "version:", "new"],
    ]


def test_editing_a_shared_preset_rolls_its_users_within_their_budgets(site):
    name = site.namespace
    site.api.apply(preset(plugin("stamp", value="one"), name=name), SYSTEM)
    site.cleanup.callback(site.api.delete, CONFIG_MAP, name, SYSTEM)
    site.up(serving(replicas=3, rolloutStrategy=rolling(maxUnavailable=1), plugins=[use(name)]))
    assert site.condition("PresetsCombined", True)["message"] == f"{SYSTEM}/{name}"
    assert site.get()["spec"]["plugins"][0]["config"] == {"name": name}
    assert site.requests_after_touching_pods() == []
    history = site.history()

    site.api.apply(preset(plugin("stamp", value="two"), name=name), SYSTEM)
    site.until(lambda: [stamp(pod) for pod in site.pods().values()] == ["two"] * 3, "the rollout")
    site.available()
    assert (history.fewest_ready(1), history.most_existing()) == (2, 3)
    chains = [each["data"]["plugins"] for each in site.list(CONTROLLER_REVISION)]
    assert sorted((entry["name"], entry["config"]["value"]) for (entry,) in chains) == [
        ("stamp", "one"),
        ("stamp", "two"),
    ]

    # The same chain from somewhere else is no edit.
    pods = site.uids()
    site.apply(preset(plugin("stamp", value="two", note="live"), name=name))
    site.until(lambda: site.condition("PresetsCombined", True)["message"] == f"{name}/{name}", "the nearer preset")
    site.up(serving(replicas=3, plugins=[plugin("stamp", value="two")]))
    assert find_condition(site.get(), "PresetsCombined") is None
    assert site.uids() == pods


def test_a_missing_or_broken_preset_harms_no_pod_and_blocks_no_stop_or_deletion(site):
    good = preset(plugin("stamp", value="kept"), plugin("autoscaler", maxReplicas=2, metrics=[CPU]))
    site.apply(preset(plugin("content-hash"), name="base"))
    site.apply(serving(replicas=2, plugins=[use("base"), use(), plugin("autoscaler", minReplicas=2)]))
    missing = site.condition("PresetsCombined", False, "ConfigNotFound")["message"]
    assert missing == f"there is no ConfigMap 'h100' in namespace {site.namespace} or {SYSTEM}"
    assert site.pods() == {}
    site.apply(good)
    site.available()
    pods, hpa = site.uids(), site.get(HPA)["metadata"]["uid"]

    site.apply(preset(plugin("stamp", valeu="x")))
    site.condition("PresetsCombined", False, "CombineBaseError")
    assert "did you mean 'value'" in site.condition("Ready", False, "InvalidPlugin")["message"]
    site.apply(preset(text="{"))
    site.condition("Ready", False, "CombineBaseError")
    site.delete(CONFIG_MAP, "h100")
    assert site.condition("Ready", False, "ConfigNotFound")["message"] == missing
    assert (site.uids(), site.get(HPA)["metadata"]["uid"]) == (pods, hpa)

    lost, kept = pods
    site.delete(POD, lost)
    site.until(lambda: site.uids().get(lost, pods[lost]) != pods[lost], "the pod to be rebuilt")
    assert stamp(site.pods()[lost]) == "kept"
    assert site.uids()[kept] == pods[kept]

    site.annotate(names.STOP, "true")
    site.condition("PresetsCombined", False, "Stopped")
    site.condition("Ready", False, "Stopped")
    site.until(lambda: not site.pods() and not site.list(HPA), "the pods and the HPA to go")
    site.delete(MODEL_SERVING, "llm")
    site.until(lambda: site.get() is None and not site.list(CONTROLLER_REVISION), "the deletion")
