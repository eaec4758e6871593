"""What this project has stored in clusters. A sample is never edited: a new format gets a new file."""

import json
from pathlib import Path

import pytest

from kthena import Kind
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.state.record_format import decode, encode
from tests.simulation.cluster import Simulation

SAMPLES = sorted(Path(__file__).with_name("stored").glob("*.json"))
RECORD = "llm-kthena-record"


def restored(path):
    """In mid-rollout: group 0 is protected, group 1 has been rebuilt, and group 2 is a surge that is not ready."""
    simulation = Simulation()
    for obj in json.loads(path.read_text()):
        simulation.server.put(Kind(obj["apiVersion"], obj["kind"], obj["kind"].lower() + "s"), obj)
    return simulation


def shapes(simulation):
    containers = {name: pod["spec"]["containers"][0] for name, pod in simulation.server.pods.items()}
    return {name: (each["image"], each["env"][-1]["value"]) for name, each in containers.items()}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_stored_state_is_read_whole_restarts_nothing_and_goes_on(sample):
    simulation = restored(sample)
    stored = simulation.server.objects[CONFIG_MAP][RECORD]
    assert encode(decode(stored)) == stored["data"]["record"]

    # The status gains the conditions that are newer than the sample.
    assert simulation.quiesce() == ["patch ModelServing llm"]

    simulation.server.remove(POD, "llm-0-server-0-1")
    simulation.settle()
    old, new = ("app:v1", "old"), ("app:v2", "new")
    assert shapes(simulation) == {"llm-0-server-0-0": old, "llm-0-server-0-1": old, "llm-1-server-0-0": new}


@pytest.mark.parametrize(
    ("kind", "reason"), [(CONFIG_MAP, "RecordUnreadable"), (CONTROLLER_REVISION, "RevisionUnreadable")]
)
def test_a_later_format_is_reported_and_no_pod_is_touched(kind, reason):
    simulation = restored(SAMPLES[0])
    obj = next(iter(simulation.server.objects[kind].values()))
    later = (
        json.dumps(obj)
        .replace('\\"version\\":1', '\\"version\\":2')
        .replace('"formatVersion": 1', '"formatVersion": 2')
    )
    simulation.server.put(kind, json.loads(later))

    assert not [write for write in simulation.quiesce() if " Pod " in write]

    assert reason in [each["reason"] for each in simulation.status["conditions"]]
