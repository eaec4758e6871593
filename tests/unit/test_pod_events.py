"""Causes from events. Each list is oldest first, and worded as the kubelet and the scheduler word theirs."""

import asyncio

import pytest

from kthena.client.client import ApiError
from kthena.controller.event_reader import EventReader
from kthena.sandbox.pod_status import creating_status, running_status
from kthena.state.pod_events import cause_in, essentials, probe_kill_in
from kthena.state.snapshot import Outcomes

SCHEDULED, STARTED = ("Normal", "Scheduled", "assigned"), ("Normal", "Started", "Started container main")
NO_MOUNT = ("Warning", "FailedMount", 'MountVolume.SetUp failed: configmap "x" not found')
UNHEALTHY = ("Warning", "Unhealthy", "Readiness probe failed:\nconnection refused")
NODE_LOST = ("Warning", "NodeNotReady", "Node is not ready")


def events(*told):
    about = {"involvedObject": {"fieldPath": "spec.containers{main}"}}
    fields = (dict(zip(("type", "reason", "message"), each, strict=True)) for each in told)
    # As text, "10" would sort before "9".
    return essentials([each | about | {"metadata": {"resourceVersion": str(9 + n)}} for n, each in enumerate(fields)])


def pod(status=None, **spec):
    body = {"metadata": {"name": "p"}, "spec": {"containers": [{"name": "main", "image": "app"}], **spec}}
    return body | {"status": status(body) if status else {}}


def unready(body):
    return running_status(body, ready=False)


@pytest.mark.parametrize(
    ("status", "told", "cause"),
    [
        (creating_status, [NO_MOUNT, SCHEDULED], f"FailedMount: pod p: {NO_MOUNT[2]}"),
        (creating_status, [NO_MOUNT, ("Normal", "Pulling", "Pulling image")], None),
        (creating_status, [("Warning", "FailedScheduling", "0/8 nodes"), SCHEDULED], None),
        (
            unready,
            [STARTED, UNHEALTHY],
            "ProbeFailing: pod p, container main: Readiness probe failed: connection refused",
        ),
        (unready, [UNHEALTHY, STARTED], None),
        (unready, [NO_MOUNT], None),
        (running_status, [UNHEALTHY, NODE_LOST], "NodeNotReady: pod p: its node n1 is not ready"),
        (running_status, [STARTED, UNHEALTHY], None),
    ],
)
def test_only_an_event_that_still_fits_the_pod_is_its_cause(status, told, cause):
    found = cause_in(events(*told), pod(status, nodeName="n1"))
    assert (found and f"{found.reason}: {found.message}") == cause


def test_a_pod_with_no_node_names_its_gates_or_its_silent_scheduler():
    assert cause_in([], pod(schedulingGates=[{"name": "kueue"}])).reason == "SchedulingGated"
    assert "the scheduler 'volcano' has not placed it" in cause_in([], pod(schedulerName="volcano")).message


def test_only_a_kill_over_a_probe_is_blamed_on_one():
    assert probe_kill_in(events(UNHEALTHY, ("Normal", "Killing", "Stopping container main")), "p") is None
    kill = ("Normal", "Killing", "Container main failed startup probe, will be restarted")
    assert probe_kill_in(events(kill, STARTED), "p").reason == "StartupProbeFailed"


def test_a_refused_list_is_logged_once_and_a_crowded_namespace_gets_only_its_share(caplog):
    asked, served = [], asyncio.Event()

    class Client:
        async def list(self, kind, namespace, params):
            asked.append(namespace)
            if namespace == "crowded":
                raise ApiError(403, "events is forbidden")
            return []

    async def read():
        reader = EventReader(Client(), lambda key: served.set())
        for number in range(50):
            reader.ask(("crowded", f"m{number}"), Outcomes(), (), ["uid"])
        reader.ask(("calm", "m"), outcomes := Outcomes(), (), ["uid"])
        running = asyncio.create_task(reader.run())
        await asyncio.wait_for(served.wait(), 60)
        running.cancel()
        return outcomes.pod_events

    assert asyncio.run(read()) == {"uid": []}
    assert asked.index("calm") < 40 and caplog.text.count("events is forbidden") == 1
