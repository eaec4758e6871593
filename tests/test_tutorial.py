"""Follows docs/tutorial.md as a reader would, in a virtual environment of its own."""

import os
import re
import runpy
import site
import subprocess
import venv
from pathlib import Path

import pytest

from kthena.api.problems import UserError
from kthena.cli.scaffold import new_plugin

TUTORIAL = Path(__file__).parent.parent / "docs" / "tutorial.md"
BLOCK = re.compile(
    r"(?:^Replace `(?P<file>[^`]+)`:\n\n)?"
    r"^```(?P<language>\w*)\n(?P<body>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)


def reader_environment(folder):
    """Sees the packages that are installed here, and keeps what it installs to itself. It needs no index."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(
        "".join(f"import site; site.addsitedir({p!r})\n" for p in site.getsitepackages())
    )
    for command in ("kthena", "pip", "pytest"):
        script = folder / "bin" / command
        script.write_text(f'#!/bin/sh\nexec "{folder}/bin/python" -P -m {command} "$@"\n')
        script.chmod(0o755)
    return os.environ | {
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        # pip reads this one backwards: 0 turns isolation off.
        "PIP_NO_BUILD_ISOLATION": "0",
        "PYTEST_ADDOPTS": "-p no:hypothesispytest",
        # Until the sandbox's own is exported, kubectl must find no cluster.
        "KUBECONFIG": str(folder / "no-cluster"),
        "KUBECACHEDIR": str(folder / "kubectl-cache"),
    }


def follow(block, folder, env, exports=""):
    """Does what the block says, checks the output shown after it, and gives the folder that the reader is then in."""
    if block["file"]:
        assert (folder / block["file"]).exists()
        (folder / block["file"]).write_text(block["body"])
        return folder
    assert block["language"] == "sh", f"nothing runs this block:\n{block['body']}"
    script = f"{exports}{block['body']}echo; pwd"
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
    output, _, last = done.stdout.rstrip().rpartition("\n")
    for line in (block["output"] or "").splitlines():
        assert " ".join(line.split()) in " ".join(output.split())
    return Path(last)


@pytest.mark.slow
def test_the_tutorial_leads_to_a_plugin_in_a_running_controller(tmp_path):
    env, folder = reader_environment(tmp_path / "venv"), tmp_path
    *writing, testing, start, using = BLOCK.finditer(TUTORIAL.read_text())
    assert (testing["output"], start["body"], bool(using["output"])) == ("3 passed\n", "kthena sandbox\n", True)

    for block in writing:
        folder = follow(block, folder, env)
    # Each of these starts a control plane, so they start side by side.
    with subprocess.Popen(start["body"].split(), cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as sandbox:
        try:
            follow(testing, folder, env)
            exports = sandbox.stdout.readline() + sandbox.stdout.readline()
            assert exports.startswith("export KUBECONFIG=")
            follow(using, folder, env, exports)
        finally:
            sandbox.terminate()


@pytest.mark.parametrize(
    ("name", "message"),
    [("My_Plugin", "is not a plugin name"), ("content-hash", "is installed already"), ("fresh", "is not empty")],
)
def test_new_plugin_refuses_and_writes_nothing(tmp_path, name, message):
    (tmp_path / "README.md").write_text("mine")

    with pytest.raises(UserError, match=message):
        new_plugin(name, tmp_path)

    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["true", "path", "plugin"])
def test_new_plugin_works_for_a_name_that_python_or_yaml_has_a_use_for(tmp_path, monkeypatch, name):
    new_plugin(name, tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    generated = runpy.run_path(str(tmp_path / f"test_kthena_{name}.py"))

    generated["test_every_pod_gets_the_log_level"]()
