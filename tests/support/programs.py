"""Runs programs, builds the wheel, and finds processes that were left behind."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_source(folder):
    """What the Dockerfile copies. Building from a copy leaves the checkout clean."""
    for name in ("kthena", "plugins_builtin"):
        shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, folder)
    return folder


def build_wheel(source, folder):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    (wheel,) = folder.glob("*.whl")
    return wheel


def processes_in(folder):
    """The processes whose command line or working directory is in the folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str(folder) in os.readlink(process / "cwd") + (process / "cmdline").read_text():
                found.append(process.name)
    return found


def kubectl(box, *arguments, **options):
    return run(box.kubectl, f"--kubeconfig={box.kubeconfig}", f"--cache-dir={box.folder}", *arguments, **options)
