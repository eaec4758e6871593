"""Upstream's flags, the rate limit and the limits on events."""

import asyncio
import json
import time

import pytest

from kthena.cli.go_flags import runs_model_serving
from kthena.client import events
from kthena.client.events import Recorder
from tests.support.site import kthena


@pytest.mark.parametrize(
    ("controllers", "runs"),
    [
        ("*", True),
        ("", True),
        ("+modelserving", True),
        ("modelserving,-modelserving", True),
        ("-autoscaler", True),
        ("*,-modelserving", False),
        ("modelbooster, autoscaler", False),
    ],
)
def test_controllers(controllers, runs):
    assert runs_model_serving(controllers) is runs


def test_every_flag_of_upstreams_is_accepted(tmp_path):
    flags = """--master= --controllers=* --workers 5 --leader-elect=false --kube-api-qps=0 --kube-api-burst=0
        --enable-webhook=true --port=8443 --webhook-timeout=30 --tls-cert-file=/etc/tls/tls.crt
        --tls-private-key-file=/etc/tls/tls.key --cert-secret-name=a --service-name=b --debug-port=0
        --autoscaling-sync-period-seconds 15 --v=2 -v=2 --logtostderr"""

    *notices, error = kthena("run", *flags.split(), f"--kubeconfig={tmp_path}/absent").stderr.splitlines()

    assert [notice.split()[2] for notice in notices] == [
        *("--debug-port", "--autoscaling-sync-period-seconds", "--logtostderr")
    ]
    assert error.startswith("no kubeconfig at")


def test_a_fatal_error_is_json_too_when_the_log_is():
    done = kthena("run", "--log-format=json", "--allow-plugins=nonesuch")

    assert done.returncode == 1 and "no plugin 'nonesuch'" in json.loads(done.stderr)["message"]


def test_events_are_merged_and_a_flood_of_normal_ones_hides_no_warning(monkeypatch):
    monkeypatch.setattr(events, "REFILL_SECONDS", 1e9)
    about = {"apiVersion": "v1", "kind": "Any", "metadata": {"name": "llm", "namespace": "default", "uid": "1"}}
    written, done = [], asyncio.Event()

    class Client:
        clock = time.time

        async def create(self, kind, namespace, body):
            written.append(body["reason"])

        async def patch(self, kind, namespace, name, patch):
            written.append(patch["count"])
            done.set()

    async def scenario():
        recorder = Recorder(Client(), "test")
        for index in range(100):
            recorder.emit(about, "Normal", "Noise", str(index))
        for _ in range(2):
            recorder.emit(about, "Warning", "Trouble", "the same")
        running = asyncio.create_task(recorder.run())
        await done.wait()
        running.cancel()

    asyncio.run(scenario())

    assert written == ["Noise"] * events.BURST + ["Trouble", 2]
