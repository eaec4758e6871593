"""Warnings: for what is valid but surely a mistake, and for nothing else."""

import json
from pathlib import Path

import pytest

from kthena import Gang, Plugin, Problem, container, hookimpl, set_env
from kthena.cli.offline import read_input
from kthena.offline import render as preview
from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.cluster import Cluster, StaticSource
from kthena.plugins.registry import Registry
from kthena.render.live_spec import read_live
from kthena.testing import Rejected, render
from tests.support.data import files, needs_data
from tests.support.specs import BY_ROLE, plugin, role, serving, template
from tests.unit.command_line import diff, kthena

ENTRY = "spec.template.roles[0].entryTemplate.spec"
LEADER = "LWS_LEADER_ADDRESS"
CLAIM = {
    "metadata": {"name": "cache"},
    "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": 1}}},
}
KUEUE = plugin("kueue", queue="a")
WITH_CLAIM = role(pod=template(pod={"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpus"}]}))


class Nags(Plugin):
    count: int = 1
    text: str = "is odd"
    path: str = "config.text"

    @hookimpl
    def validate_spec(self):
        return [Problem(self.path, f"{self.text} {n}", warning=True) for n in range(self.count)]


class Supplies(Plugin):
    @hookimpl
    def on_pod_create(self, pod):
        set_env(container(pod), LEADER, "$(ENTRY_ADDRESS)")
        container(pod)["volumeMounts"] = [{"name": "cache", "mountPath": "/cache"}]
        pod["spec"]["containers"].insert(0, {"name": "first", "image": "first"})


class Wraps(Plugin):
    @hookimpl(wrapper=True)
    def podgroup_strategy(self):
        return (yield) or Gang()


CLASSES = {"nags": Nags, "supplies": Supplies, "wraps": Wraps}
REGISTRY = Registry(CLASSES)


def warnings(manifest, *objects):
    source = StaticSource(objects)
    assert preview.check(manifest, REGISTRY, source) == []
    return list(map(str, preview.warnings(manifest, REGISTRY, source)))


def script(text, **fields):
    return {"command": ["sh", "-c", text], **fields}


def chain(*plugins, roles=(), **spec):
    return serving(*roles, plugins=list(plugins), **spec)


@pytest.mark.parametrize(
    "fields",
    [
        {"args": [f"--address=$({LEADER}):6379"]},
        {"env": [{"name": "MASTER", "value": f"$({LEADER})"}]},
        script(f"ray start --address=${LEADER}"),
        script(f'ray start --address="${{{LEADER}}}" && ping ${{{LEADER}%%.*}} ${{{LEADER}:?}}'),
        script(f"echo $(( {LEADER} * 2 ))"),
        script(f"source /venv/bin/activate; ray start --address=$({LEADER})"),
        script(f"ping ${LEADER}", envFrom=[{"prefix": "HF_", "secretRef": {"name": "hub"}}]),
        {"readinessProbe": {"exec": script(f"ping ${LEADER}")}},
        {"lifecycle": {"preStop": {"exec": script(f"ping ${LEADER}")}}},
    ],
)
def test_a_variable_that_nothing_sets(fields):
    assert warnings(serving(role(pod=template(**fields)))) == [
        f"{ENTRY}.containers[0]: nothing sets {LEADER} in the server entry's container 'main'; "
        "use ENTRY_ADDRESS, or run `kthena convert` on the LeaderWorkerSet"
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"args": [f"$({LEADER})"], "env": [{"name": LEADER, "value": "$(ENTRY_ADDRESS)"}]},
        {"args": [f"$({LEADER})"], "envFrom": [{"configMapRef": {"name": "any"}}]},
        {"args": [f"$({LEADER})"], "envFrom": [{"prefix": "LWS_", "configMapRef": {"name": "any"}}]},
        {"args": [f"$$({LEADER})", "$(OTHER)", f"$MY_{LEADER}"]},
        script(f"export {LEADER}=$ENTRY_ADDRESS; ping ${LEADER}"),
        script(f"read {LEADER} < /leader; ping ${LEADER}"),
        script(f". /etc/leader.env\nping ${LEADER}"),
        script(f'eval "$(find-leader)"; ping ${LEADER}'),
        script(f"ping ${{{LEADER}:-$ENTRY_ADDRESS}} ${{LWS_GROUP_SIZE-1}}"),
        script(f'if [ -n "${LEADER}" ]; then ping ${LEADER}; fi'),
        script(f"  # This was $({LEADER}).\necho \\${LEADER}"),
    ],
)
def test_a_variable_that_may_be_set_or_is_not_read(fields):
    assert warnings(serving(role(pod=template(**fields)))) == []


def test_variables_are_judged_on_each_kind_of_pod_as_the_plugins_leave_it():
    init = {"name": "wait", "image": "wait", "args": ["$(LWS_SUBGROUP_SIZE)"]}
    pod = template(args=[f"$({LEADER})"], pod={"initContainers": [init]})
    roles = (
        role(workers=1, entryTemplate=template(args=[f"$({LEADER})"]), workerTemplate=pod),
        role("b", workerTemplate=pod),
    )

    found = warnings(chain(plugin("supplies", {"target": "Entry"}), roles=roles))

    workers = "spec.template.roles[0].workerTemplate.spec"
    assert [each.partition(" in the ")[0] for each in found] == [
        f"{workers}.initContainers[0]: nothing sets LWS_SUBGROUP_SIZE",
        f"{workers}.containers[0]: nothing sets {LEADER}",
    ]
    assert warnings(chain(plugin("supplies"), roles=roles)) == found[:1]


@pytest.mark.parametrize("junk", [1, "LWS_", [1, None, ["$LWS_A"]], {"exec": 1, "preStop": []}])
def test_a_mistyped_pod_that_the_controller_accepts_stays_valid(junk):
    keys = ("command", "envFrom", "lifecycle", "readinessProbe", "volumeMounts")
    pod = template(args=[f"$({LEADER})"], **dict.fromkeys(keys, junk))
    manifest = chain(plugin("volume-claims", templates=[CLAIM]), roles=[role(pod=pod)])
    live = read_live(manifest, ChainBuilder(REGISTRY), Cluster(StaticSource(), "default", {}))
    assert live.problems == [] and live.warnings


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (chain(plugin("supplies", {"target": "Worker"})), "[0].scope.target: matches no pod"),
        (
            chain(plugin("supplies", {"roles": ["b"], "target": "Worker"}), roles=[role(workers=1), role("b")]),
            "[0].scope.target: matches no pod",
        ),
        (chain(plugin("coscheduling"), KUEUE, schedulerName="other"), "[1]: makes no gang, as coscheduling is"),
        (chain(plugin("volcano-gang"), plugin("wraps"), KUEUE), "[2]: makes no gang, as volcano-gang is"),
        (
            chain(*(KUEUE | {"scope": {"roles": [each]}} for each in "ab"), roles=map(role, "ab")),
            "[1]: makes no gang, as kueue is",
        ),
        (chain(plugin("volcano-gang"), KUEUE, schedulerName="other"), "[0]: has no effect, as spec.schedulerName"),
        (chain(plugin("start-order")), "[0]: has no effect, as it is given no order"),
        (chain(plugin("start-order", workersAfterEntry="Ready")), "[0]: has no effect, as no role in its scope has"),
        (chain(plugin("role-rollout", maxSkewPercent=10), rolloutStrategy=BY_ROLE), "[0]: has no effect, as maxSkew"),
        (chain(plugin("demo-pod-tweaks", anotations={"a": "b"})), "[0]: has no effect, as its config sets no"),
        (chain(plugin("volume-claims", templates=[CLAIM])), "[0].config.templates[0].metadata.name: no container"),
    ],
)
def test_a_plugin_that_can_have_no_effect(manifest, expected):
    (found,) = warnings(manifest)
    assert found.startswith(f"spec.plugins{expected}")


@pytest.mark.parametrize(
    "manifest",
    [
        chain(plugin("supplies", {"target": "Worker"}), roles=[role(replicas=0, workers=1), role("b")]),
        chain(KUEUE),
        chain(KUEUE, KUEUE, plugin("wraps")),
        chain(plugin("volcano-gang")),
        chain(schedulerName="other", roles=[WITH_CLAIM]),
        chain(plugin("start-order", workersAfterEntry="Ready"), roles=[role(workers=1)]),
        chain(plugin("start-order", after={"b": ["a"]}), roles=map(role, "ab")),
        chain(plugin("role-rollout", maxSkewPercent=10), roles=map(role, "ab"), rolloutStrategy=BY_ROLE),
        chain(plugin("role-rollout", maxSkewPercent=10, maxUnavailableGroups=1), rolloutStrategy=BY_ROLE),
        chain(plugin("demo-pod-tweaks", annotations={"a": "b"})),
        chain(plugin("volume-claims", templates=[CLAIM]), plugin("supplies")),
    ],
)
def test_a_plugin_that_has_an_effect(manifest):
    assert warnings(manifest) == []


def test_a_preset_need_not_have_a_use_in_every_model():
    entries = [plugin("supplies", {"target": "Worker"}), plugin("volcano-gang"), plugin("nags")]
    preset = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "house"}}
    manifest = chain({"name": "preset", "config": {"name": "house"}}, schedulerName="other")
    found = warnings(manifest, preset | {"data": {"plugins": json.dumps(entries)}})
    assert found == ["spec.plugins[0](nags).config.text: is odd 0"]


def test_a_claim_under_volcano_unless_the_operator_vouches_for_it():
    (found,) = render(serving(WITH_CLAIM)).warnings
    assert found.path == f"{ENTRY}.resourceClaims" and "DynamicResourceAllocationEnable" in found.message
    assert (
        render(serving(WITH_CLAIM), settings={"volcano-gang": {"settings": {"allocatesClaims": True}}}).warnings == []
    )


def test_a_plugins_warnings_leave_the_spec_valid_and_are_bounded():
    result = render(chain(plugin("nags")), CLASSES)
    assert result.warnings == [Problem("spec.plugins[0].config.text", "is odd 0", warning=True)] and result.pods
    assert result.condition("SpecValid").items() >= {"status": "True", "reason": "Valid"}.items()

    many = render(chain(plugin("nags", count=20, text="a\nb\x1b"), plugin("nags", path="x" * 999)), CLASSES).warnings
    assert [each.message for each in many[::7]] == ["a b  0", "has 14 more warnings"]
    long = render(chain(*(plugin("nags", path=str(n) * 999, text="y" * 999) for n in range(8))), CLASSES)
    assert len(long.warnings) == 8 and all(
        str(each) in long.condition("SpecValid")["message"] for each in long.warnings
    )


def test_a_warning_that_is_no_bool_is_the_plugins_fault():
    class Vague(Plugin):
        @hookimpl
        def validate_spec(self):
            yield Problem("", "is wrong", warning="no")

    with pytest.raises(Rejected, match="warning is not a bool"):
        render(chain(plugin("vague")), {"vague": Vague})


def test_the_commands_warn_on_standard_error_and_succeed(tmp_path):
    manifest = chain(plugin("start-order"))
    text = "spec.plugins[0]: has no effect, as it is given no order"

    assert kthena("validate", "-", stdin=manifest) == (0, "llm: valid\n", f"warning: <stdin>:1: {text}\n")
    as_json = kthena("validate", "-", "-ojson", stdin=manifest)
    assert (as_json.code, as_json.json) == (0, {"valid": True, "errors": [], "warnings": [f"<stdin>:1: {text}"]})
    rendered = kthena("render", "-", "-ojson", stdin=manifest)
    assert rendered.json and (rendered.code, rendered.err) == (0, f"warning: <stdin>:1: {text}\n")
    added = diff(tmp_path, serving(), manifest)
    assert (added.code, added.err) == (0, f"warning: {tmp_path}/new:1: {text}\n")
    assert diff(tmp_path, manifest, serving()).err == ""


@pytest.mark.parametrize(
    "paths",
    [
        sorted((Path(__file__).parents[2] / "examples").glob("*.yaml")),
        pytest.param(files("public-manifests/*.yaml"), marks=needs_data),
    ],
    ids=["examples", "public"],
)
def test_sound_manifests_get_none(paths):
    assert paths
    for path in paths:
        manifests = read_input([str(path)], may_be_empty=True)
        for each in manifests.servings:
            assert warnings(each.value, *manifests.others) == [], path


def test_lws_standard_labels_needs_an_owner():
    unowned, owned = chain(plugin("lws-standard-labels")), chain(plugin("lws-standard-labels"))
    owned["metadata"]["ownerReferences"] = [{"kind": "LeaderWorkerSet", "name": "llm"}]

    assert warnings(unowned) == ["spec.plugins[0]: has no effect, as no LeaderWorkerSet owns this ModelServing"]
    assert warnings(owned) == []


def test_a_claim_that_gpu_shaping_adds_under_volcano():
    claimed = plugin("gpu-shaping", claimTemplate="gpus")

    [warning] = warnings(chain(claimed))
    assert warning.startswith("spec.plugins[0].config.claimTemplate: before 1.15, Volcano allocates no claim")
    assert warnings(chain(claimed, schedulerName="default-scheduler")) == []
    assert not render(chain(claimed), settings={"volcano-gang": {"settings": {"allocatesClaims": True}}}).warnings


def test_a_rendezvous_with_no_workers():
    expected = "spec.plugins[0]: has no effect, as no role in its scope has workers"
    assert warnings(chain(plugin("engine-rendezvous"))) == [expected]
