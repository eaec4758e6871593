"""What one tenant can take of the process's file descriptors and memory."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from kthena.client.events import Recorder
from kthena.controller.hook_runner import HookRunner
from kthena.plan.actions import HookCall
from kthena.state.snapshot import Outcomes


def test_the_controller_raises_its_limit_of_open_files():
    script = """
import resource, sys
from kthena.cli import run
from tests.unit.command_line import kthena
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 512))
run.connected = lambda *_, **__: sys.__stdout__.write(str(resource.getrlimit(resource.RLIMIT_NOFILE)))
kthena("run")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "(512, 512)"


@pytest.mark.parametrize("hook", ["on_pod_drain", "on_pod_ready"])
def test_a_namespaces_calls_are_bounded_and_one_that_waits_has_not_passed_and_is_woken(hook, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 128)
    release, woken = threading.Event(), asyncio.Queue()

    def calls(count, hook=hook, run=lambda wait: release.wait()):
        call = SimpleNamespace(instance=SimpleNamespace(name="slow"), hook=hook, run=run)
        deadline = time.time() + 600 if hook == "on_pod_drain" else None
        return [HookCall((f"uid-{index}", hook), "a pod", call, deadline) for index in range(count)]

    async def passes(runner, key, hook=hook):
        runner.start(key, outcomes := Outcomes(), calls(1, hook, lambda wait: None), 0)
        while not outcomes.hooks:
            await woken.get()
        return not any(each.error for each in outcomes.hooks.values())

    async def scenario():
        runner, waiting = HookRunner(time.time, woken.put_nowait), Outcomes()
        runner.start(("a", "first"), Outcomes(), calls(4), 0)
        runner.start(("a", "second"), waiting, calls(4), 0)
        runner.offer(("a", "third"), calls(1))
        assert [each.name for each in threading.enumerate()].count(f"slow.{hook}") == 4
        assert await passes(runner, ("b", "llm")) and await passes(runner, ("a", "llm"), "check_rollout")

        release.set()
        while await woken.get() != ("a", "second"):
            pass
        assert not waiting.hooks and await passes(runner, ("a", "second"))
        while runner._running:
            await woken.get()

    try:
        asyncio.run(asyncio.wait_for(scenario(), 30))
    finally:
        release.set()


def test_the_recorder_keeps_no_more_of_a_message_than_it_writes():
    about = {"apiVersion": "v1", "kind": "Any", "metadata": {"name": "llm", "namespace": "default", "uid": "1"}}
    recorder = Recorder(mock.AsyncMock(clock=time.time), "test")

    recorder.emit(about, "Warning", "Trouble", "x" * 10**6)
    for end in "ab":
        asyncio.run(recorder.emit_now(about, "Warning", "Trouble", "x" * 10**6 + end))

    assert [len(each[-1]) for each in (*recorder._waiting["default"], *recorder._series)] == [2048, 2048]
