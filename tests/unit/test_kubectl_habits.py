from importlib.metadata import version

import pytest

from kthena.cli.kubectl_habits import bare_name
from tests.unit.command_line import kthena


def test_version():
    assert kthena("--version") == (0, f"kthena {version('kthena')}\n", "")


@pytest.mark.parametrize(
    "kind", ["modelserving", "modelservings", "msv", "ModelServing", "modelserving.workload.serving.volcano.sh"]
)
def test_a_name_may_follow_its_kind(kind):
    assert bare_name(f"{kind}/llm") == "llm"


@pytest.mark.parametrize("written", ["llm", "msv", "msv/", "pod/llm", "modelserving.example.com/llm"])
def test_anything_else_stays_as_written(written):
    assert bare_name(written) == written


def test_a_flag_before_the_command_reaches_it_and_a_later_one_wins():
    assert kthena("-n", "early", "manifests").out == kthena("manifests", "-n", "early").out != kthena("manifests").out
    assert "early" not in kthena("-n", "early", "manifests", "-n", "late").out


@pytest.mark.parametrize("position", [0, 1, 3])
def test_a_flag_reaches_a_command_of_a_group_from_anywhere(tmp_path, position):
    words = ["rollout", "history", "llm"]
    words.insert(position, f"--kubeconfig={tmp_path / 'none'}")

    assert kthena(*words).errors[0].startswith(f"no kubeconfig at {tmp_path / 'none'};")


def test_a_command_that_has_no_use_for_the_flag_refuses_it():
    result = kthena("--context", "prod", "crd")

    assert (result.code, result.out) == (2, "") and "No such option: --context" in result.err


def test_all_namespaces_takes_no_name():
    assert "takes no name" in kthena("status", "llm", "-A").errors[0]


def test_completion_offers_commands_and_is_quiet_without_a_cluster(tmp_path, monkeypatch):
    def complete(*words):
        monkeypatch.setenv("_KTHENA_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", " ".join(("kthena", *words)))
        monkeypatch.setenv("COMP_CWORD", str(len(words)))
        return kthena()

    assert complete("-n", "x", "lo") == (0, "logs\n", "")
    assert complete(f"--kubeconfig={tmp_path / 'none'}", "logs", "") == (0, "\n", "")
