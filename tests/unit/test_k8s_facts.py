"""Quantities, shares, JSON, times and the helpers that edit pods."""

import random
from fractions import Fraction

import pytest

from kthena import (
    InvalidSpecError,
    Kind,
    container,
    containers,
    effective_requests,
    find_condition,
    format_quantity,
    mount_volume,
    parse_quantity,
    percentages,
    set_env,
)
from kthena.k8s.objects import controller_uid, differences, digest, format_path, merge_patch, without_nulls
from kthena.k8s.times import format_time, parse_time
from kthena.state.pods import view_pod


@pytest.mark.parametrize(
    ("written", "amount", "spelling"),
    [
        *[("500m", Fraction(1, 2), "500m"), (0.1, Fraction(1, 10), "100m"), (".5Ki", 512, "512"), ("2.", 2, "2")],
        *[("1.5Gi", 3 * 2**29, "1536Mi"), ("1000M", 10**9, "1G"), ("1E", 10**18, "1E"), ("1E3", 1000, "1k")],
        *[
            (1e-05, Fraction(1, 10**5), "10u"),
            ("-1Mi", -(2**20), "-1Mi"),
            ("0Gi", 0, "0"),
            ("0.1n", Fraction(1, 10**10), "1n"),
        ],
    ],
)
def test_quantities_are_exact_and_have_one_spelling(written, amount, spelling):
    assert (parse_quantity(written), format_quantity(amount)) == (amount, spelling)


@pytest.mark.parametrize("written", ["", "8GB", "8gi", "1K", "1 Gi", "1/2", "1_000", "\u0661", "1e999999", True, None])
def test_what_is_not_a_quantity(written):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(written)


def test_a_formatted_quantity_reads_back():
    rng = random.Random(1)
    for _ in range(300):
        amount = (
            rng.randrange(5000) * rng.choice([1000, 1024]) ** rng.randrange(5) * Fraction(1, 1000) ** rng.randrange(3)
        )
        assert parse_quantity(format_quantity(amount)) == amount


def test_shares_sum_to_100_and_starve_nobody():
    assert percentages({"a": 1, "b": 1, "c": 1}) == {"a": 34, "b": 33, "c": 33}
    assert percentages({"a": 1, "b": 2, "idle": 0}) == {"a": 33, "b": 67}
    assert percentages({"a": 1, "b": 1, "c": 998}) == {"a": 1, "b": 1, "c": 98}
    assert percentages({"idle": 0}) == percentages({}) == {}
    rng = random.Random(2)
    for _ in range(500):
        counts = {key: rng.randint(1, rng.choice([3, 1000])) for key in range(rng.randint(1, 6))}
        shares, total = percentages(counts), sum(counts.values())
        tiny = sum(100 * count < total for count in counts.values())
        assert sum(shares.values()) == 100
        assert all(shares[key] >= 1 and abs(shares[key] - 100 * counts[key] / total) < 1 + tiny for key in counts)


def test_json_helpers():
    old = {"a": {"b": 1, "c": [1, None]}, "d": None}
    assert without_nulls(old) == {"a": {"b": 1, "c": [1, None]}}
    new = merge_patch(old, {"a": {"b": None, "c": [2], "e": {"f": None}}})
    assert (new, old["a"]["b"]) == ({"a": {"c": [2], "e": {}}}, 1)
    assert [(format_path(path), *values) for path, *values in differences(old, new)] == [
        *(("a.b", 1, None), ("a.c[0]", 1, 2), ("a.e", None, {}))
    ]
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1}) != digest({"a": 2, "b": 1})


def test_reading_objects():
    owners = [{"uid": "other"}, {"uid": "ours", "controller": True}]
    assert [controller_uid({"metadata": {"ownerReferences": refs}}) for refs in (owners, owners[:1], None)] == [
        "ours",
        None,
        None,
    ]
    assert find_condition({"status": {"conditions": [{"type": "A"}, {"type": "B"}]}}, "B") == {"type": "B"}
    assert find_condition({"status": None}, "B") is None
    assert Kind("apps/v1", "Deployment", "deployments").path("ns", "a") == "/apis/apps/v1/namespaces/ns/deployments/a"
    assert Kind("v1", "Node", "nodes", namespaced=False).path("ns") == "/api/v1/nodes"
    assert parse_time("1970-01-01T02:01:00+02:00") == parse_time(format_time(60)) == 60
    assert [parse_time(text) for text in (None, "now", "2030-01-31", "2030-01-31T12:00:00")] == [None] * 4


def test_finding_containers():
    pod = {"spec": {"initContainers": [{"name": "init"}], "containers": [{"name": "engine"}, {"name": "proxy"}]}}
    assert [each["name"] for each in containers(pod, init=True)] == ["init", "engine", "proxy"]
    assert [container(pod), container(pod, "proxy")] == containers(pod)
    with pytest.raises(InvalidSpecError, match="no container 'engin'; did you mean 'engine'"):
        container(pod, "engin")


def test_set_env_keeps_what_the_author_wrote_unless_told():
    main = {"env": [{"name": "A", "valueFrom": {}}]}
    set_env(main, "A", "1")
    set_env(main, "B", "2")
    assert main["env"] == [{"name": "A", "valueFrom": {}}, {"name": "B", "value": "2"}]
    set_env(main, "A", "1", overwrite=True)
    assert main["env"][0] == {"name": "A", "value": "1"}
    with pytest.raises(TypeError, match="the value of PORT must be a str, not int"):
        set_env(main, "PORT", 80)


def test_mount_volume_adds_a_volume_once_and_yields_to_the_author():
    first, second, own = {}, {}, {"volumeMounts": [{"name": "own", "mountPath": "/models/"}]}
    pod, volume = {"spec": {}}, {"name": "models", "emptyDir": {}}
    mount_volume(pod, own, volume, "/models")
    assert (pod, len(own["volumeMounts"])) == ({"spec": {}}, 1)

    mount_volume(pod, first, volume, "/models", read_only=True)
    mount_volume(pod, second, volume, "/cache")
    assert pod["spec"]["volumes"] == [volume] and pod["spec"]["volumes"][0] is not volume
    assert first["volumeMounts"] + second["volumeMounts"] == [
        *({"name": "models", "mountPath": "/models", "readOnly": True}, {"name": "models", "mountPath": "/cache"})
    ]
    with pytest.raises(InvalidSpecError, match="another volume named 'models'"):
        mount_volume(pod, first, {"name": "models", "hostPath": {"path": "/"}}, "/other")


def cpu(amount, kind="requests", **fields):
    return {"resources": {kind: {"cpu": amount}}, **fields}


@pytest.mark.parametrize(
    ("spec", "amount"),
    [
        ({"containers": [cpu("500m"), cpu(2, "limits"), {}]}, Fraction(5, 2)),
        ({"containers": [{"resources": {"requests": {"cpu": 0}, "limits": {"cpu": 4}}}, cpu(1)]}, 1),
        ({"containers": [cpu(1)], "initContainers": [cpu(3), cpu(2)], "overhead": {"cpu": 1}}, 4),
        ({"containers": [cpu(1)], "initContainers": [cpu(2, restartPolicy="Always"), cpu(3)]}, 5),
        ({"containers": [cpu(2)], "initContainers": [cpu(3), cpu(2, restartPolicy="Always")]}, 4),
        ({"containers": [cpu(1)], **cpu(6)}, 6),
        ({"containers": [cpu(1)], **cpu(6, "limits")}, 1),
        ({"containers": [{}], **cpu(6, "limits")}, 6),
    ],
)
def test_effective_requests_are_what_the_scheduler_reserves(spec, amount):
    assert effective_requests({"spec": spec}) == {"cpu": amount}


@pytest.mark.parametrize(
    ("policy", "part", "own_policy", "exit_code", "expected"),
    [
        ("Always", "containers", None, 0, "ContainerFailed"),
        ("OnFailure", "containers", None, 0, None),
        ("OnFailure", "containers", None, 1, "ContainerFailed"),
        ("Never", "containers", None, 0, None),
        ("Always", "initContainers", None, 0, None),
        ("Always", "initContainers", None, 1, "InitContainerFailed"),
        ("Always", "initContainers", "Always", 0, "ContainerFailed"),
        ("Never", "initContainers", "Always", 0, "ContainerFailed"),
        ("Always", "initContainers", "Always", 1, "ContainerFailed"),
    ],
)
def test_a_clean_exit_is_a_failure_only_where_the_container_should_go_on_running(
    policy, part, own_policy, exit_code, expected
):
    status = {"name": "it", "restartCount": 0, "ready": False, "state": {"terminated": {"exitCode": exit_code}}}
    pod = {
        "metadata": {"name": "pod", "namespace": "default", "uid": "1", "resourceVersion": "1"},
        "spec": {"restartPolicy": policy, "containers": [], part: [{"name": "it", "restartPolicy": own_policy}]},
        "status": {"phase": "Running", part.removesuffix("s") + "Statuses": [status]},
    }

    view = view_pod(pod)

    assert (view.down, view.cause and view.cause.reason) == (expected is not None, expected)
