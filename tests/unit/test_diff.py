"""`kthena diff` as a gate: which models it compares, the devices, and the exit code."""

import json

import pytest

from tests.support.data import files, needs_data
from tests.support.specs import plugin, role, rolling, serving, template
from tests.unit.command_line import kthena

GPU = "nvidia.com/gpu"


def model(image="app:v1", name="llm", namespace=None, replicas=2, **spec):
    pod = template(image, resources={"limits": {GPU: 4}})
    manifest = serving(role(pod=pod), name=name, replicas=replicas, **spec)
    manifest["metadata"] |= {"namespace": namespace} if namespace else {}
    return manifest


@pytest.fixture
def diff(tmp_path_factory):
    """Of two folders, with a file for each model."""

    def run(old, new, *flags):
        folders = [tmp_path_factory.mktemp(side) for side in ("old", "new")]
        for folder, manifests in zip(folders, (old, new), strict=True):
            for index, manifest in enumerate(manifests):
                (folder / f"{index}.json").write_text(json.dumps(manifest))
        return kthena("diff", *folders, *flags)

    return run


def outcomes(result):
    return {key: (each["namespace"], each["model"], each["roles"][0]["replaced"]) for key, each in result.json.items()}


@needs_data
def test_one_name_in_two_namespaces_is_two_models():
    new, old = sorted(files("failing/two-namespaces-*.yaml"))
    assert outcomes(kthena("diff", old, new, "-ojson")) == {
        "prod/m": ("prod", "kept", 2),
        "staging/m": ("staging", "kept", 0),
    }


def test_added_and_removed_models_are_results(diff):
    old, new = [model(namespace="a"), model(name="gone")], [model(namespace="b"), model(name="fresh")]
    result = diff(old, new, "-ojson")

    assert result.code == 0
    assert [(key, each["model"], each["outage"]) for key, each in result.json.items()] == [
        ("a/llm", "removed", True),
        ("gone", "removed", True),
        ("b/llm", "added", False),
        ("fresh", "added", False),
    ]
    for sides, what in ((([], old[:1]), "added"), ((old[:1], []), "removed")):
        assert diff(*sides).out.startswith(f"llm: the model is {what}, in namespace a\n  server: 2 pods {what}\n")


@pytest.mark.parametrize(("lifetime", "deleted"), [("Delete", 2), ("Retain", 0)])
def test_removing_a_model_warns_of_the_claims_that_go_with_it(diff, lifetime, deleted):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claims = plugin("volume-claims", templates=[{"metadata": {"name": "weights"}, "spec": spec}], whenDeleted=lifetime)
    pod = template(volumeMounts=[{"name": "weights", "mountPath": "/weights"}])
    result = diff([serving(role(pod=pod), replicas=2, plugins=[claims])], [], "-ojson")
    assert len(result.json["llm"]["deletedClaims"]) == deleted


def test_a_model_with_no_namespace_is_matched_only_where_that_is_certain(diff):
    both, edited = [model(namespace="a"), model(namespace="b")], model("app:v2")

    assert outcomes(diff(both[:1], [edited], "-ojson")) == {"llm": ("a", "kept", 2)}
    assert outcomes(diff(both, [both[0], edited], "-ojson")) == {"a/llm": ("a", "kept", 0), "b/llm": ("b", "kept", 2)}
    assert "0.json:1: metadata.namespace: is needed to tell which llm" in diff(both, [edited]).errors[0]
    assert outcomes(diff(both, [edited], "-ojson", "-nb")) == {"a/llm": ("a", "removed", 0), "b/llm": ("b", "kept", 2)}
    assert "is already used at" in diff(both, [both[0], edited], "-na").errors[0]


@pytest.mark.parametrize(
    ("spec", "peak", "after"),
    [
        ({}, 8, 8),
        ({"rolloutStrategy": rolling(maxUnavailable=0, maxSurge=1)}, 12, 8),
        ({"plugins": [plugin("progressive-rollout", stepPercent=100)]}, 16, 8),
        ({"plugins": [plugin("progressive-rollout", stepPercent=100, strategy="resourceUtil")]}, 8, 8),
        ({"replicas": 1}, 8, 4),
    ],
)
def test_devices_now_at_the_peak_and_afterwards(diff, spec, peak, after):
    result = diff([model()], [model("app:v2", **spec)], "-ojson")
    assert result.json["llm"]["devices"] == {GPU: {"now": 8, "peak": peak, "after": after}}


def test_a_pod_that_is_stopping_still_holds_its_devices(diff):
    def split(prefill, decode):
        pod = template(resources={"limits": {GPU: 1}})
        return serving(role("prefill", prefill, pod=pod), role("decode", decode, pod=pod))

    assert f"  {GPU}: 4 now, 6 at the peak, 4 afterwards" in diff([split(3, 1)], [split(1, 3)]).out


IN_PLACE = {"plugins": [plugin("in-place-update")]}


@pytest.mark.parametrize(
    ("old", "new", "codes"),
    [
        pytest.param([model()], [model(replicas=1), model(name="new")], (0, 0), id="scaled and added"),
        pytest.param([model()], [model("app:v2")], (3, 0), id="rolled"),
        pytest.param([model(**IN_PLACE)], [model("app:v2", **IN_PLACE)], (3, 0), id="in place"),
        pytest.param([model(replicas=1)], [model("app:v2", replicas=1)], (3, 3), id="its only group"),
        pytest.param([model()], [model(replicas=0)], (3, 3), id="scaled to zero"),
        pytest.param([model()], [model(name="renamed")], (3, 3), id="renamed"),
        pytest.param([model(replicas=0)], [], (0, 0), id="removed while idle"),
        pytest.param([model()], [model(replicas=-1)], (1, 1), id="invalid"),
    ],
)
def test_fail_on_sets_the_exit_code(diff, old, new, codes):
    assert tuple(diff(old, new, "--fail-on", gate).code for gate in ("replace", "outage")) == codes


def test_a_failed_gate_names_the_model_and_still_prints_the_result(diff):
    old, new = [model(name="same"), model()], [model(name="same")]
    gated, plain = diff(old, new, "--fail-on=outage", "-ojson"), diff(old, new, "-ojson")

    assert (plain.code, gated.json) == (0, plain.json)
    assert "--fail-on outage: default/llm is removed while it serves" in gated.err and "same" not in gated.err


def test_a_slip_in_the_pipeline_does_not_pass_for_a_result(diff, tmp_path):
    (new := tmp_path / "new.json").write_text(json.dumps(model()))

    assert kthena("diff", "-", new).errors == ["<stdin>: is empty; expected a ModelServing"]
    assert diff([], []).errors[0].endswith(": is empty; expected a ModelServing")
    for arguments in ([new], [new, new, new], [new, new, "--context=prod"]):
        assert kthena("diff", *arguments).code == 2
