import pytest

from kthena import containers
from kthena.testing import Rejected, check_contract, render
from tests.support.specs import plugin, role, serving, template

INJECTED = ["GROUP_SIZE", "ENTRY_ADDRESS", "WORKER_INDEX"]
POD = template(
    env=[{"name": "A", "value": "own"}],
    pod={"runtimeClassName": "own", "initContainers": [{"name": "init", "image": "init"}]},
) | {"metadata": {"annotations": {"kept": "own", "shared": "own"}}}


def tweaked(**config):
    return serving(role(workers=2, pod=POD), plugins=[plugin("demo-pod-tweaks", **config)])


def test_it_sets_the_class_overrides_annotations_and_appends_env_once_to_every_container():
    env = [{"name": "A", "value": "new"}, {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]

    pods = check_contract(tweaked(runtimeClassName="nvidia", annotations={"shared": "new"}, env=env)).pods

    assert len(pods) == 3
    for pod in pods:
        init, main = containers(pod, init=True)
        assert pod["spec"]["runtimeClassName"] == "nvidia"
        assert [pod["metadata"]["annotations"][key] for key in ("kept", "shared")] == ["own", "new"]
        assert [each["name"] for each in main["env"]] == ["A", *INJECTED, "A", "IP"]
        assert main["env"][4:] == init["env"][3:] == env


@pytest.mark.parametrize("config", [{}, {"runtimeClassName": "", "annotations": None}, {"unknown": 1}])
def test_empty_and_unknown_keys_change_nothing(config):
    plain = render(serving(role(workers=2, pod=POD))).pods

    assert [pod["spec"] for pod in render(tweaked(**config)).pods] == [pod["spec"] for pod in plain]


def test_an_unknown_key_in_a_variable_is_ignored_too():
    pod = render(tweaked(env=[{"name": "B", "value": "1", "note": "x"}])).pods[0]

    assert containers(pod)[0]["env"][-1] == {"name": "B", "value": "1"}


def test_a_value_of_the_wrong_type_is_refused():
    with pytest.raises(Rejected, match=r"config.env\[0\].value: must be a string"):
        render(tweaked(env=[{"name": "B", "value": 1}]))
