"""Mistakes in a spec, a plugin or the record that must cost no running pod, in the simulated cluster."""

import json
import uuid

import pytest

from kthena import Plugin, hookimpl
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.plugins.registry import Registry
from tests.simulation import cluster
from tests.simulation.cluster import Simulation
from tests.simulation.oracle import uid
from tests.simulation.scenarios import running
from tests.support.specs import BY_ROLE, plugin, role, serving, template


def restarted_by(simulation):
    before = {name: uid(pod) for name, pod in simulation.server.pods.items()}
    simulation.settle()
    return {name for name, pod in simulation.server.pods.items() if before.get(name) != uid(pod)}


class Tracer(Plugin):
    @hookimpl
    def on_pod_create(self, pod):
        pod["metadata"]["annotations"]["trace-id"] = uuid.uuid4().hex


def test_a_plugin_that_is_not_deterministic_makes_no_other_role_outdated(monkeypatch):
    def manifest(tag):
        roles = role("prefill", pod=template(tag)), role("decode")
        return serving(*roles, plugins=[plugin("tracer")], rolloutStrategy=BY_ROLE)

    monkeypatch.setattr(cluster, "REGISTRY", Registry({"tracer": Tracer}))
    simulation = running(manifest("v1"))

    simulation.server.apply(manifest("v2"))

    assert restarted_by(simulation) == {"llm-0-prefill-0-0"}


@pytest.mark.parametrize(
    "mistake", [{"recoveryPolicy": "none"}, {"recoveryPolicy": "ServingGroupRecreate", "plugins": [plugin("typo")]}]
)
def test_an_invalid_spec_brings_no_harsher_recovery_policy(mistake):
    simulation = running(serving(role(replicas=2, workers=1), recoveryPolicy="None"))
    simulation.server.apply(serving(role(replicas=2, workers=1), **mistake))
    simulation.settle()
    simulation.restart()

    simulation.server.remove(POD, "llm-0-server-0-1")

    assert restarted_by(simulation) == {"llm-0-server-0-1"}


@pytest.mark.parametrize("field", ["later", "counts"])
def test_a_number_that_cannot_be_written_again_is_damage_and_recovery_goes_on(field):
    simulation = running(serving(replicas=2))
    stored = simulation.server.objects[CONFIG_MAP]["llm-kthena-record"]
    record = json.loads(stored["data"]["record"]) | {field: {"server": 10**20}}

    simulation.server.put(CONFIG_MAP, stored | {"data": {"record": json.dumps(record)}})
    simulation.server.remove(POD, "llm-0-server-0-0")

    assert restarted_by(simulation) == {"llm-0-server-0-0"}


def test_a_ready_hook_that_is_taken_out_and_put_back_takes_no_pod_out_of_traffic():
    simulation = Simulation()
    simulation.hooks, available = "fail", []
    for chain in ([plugin("warm")], [], [plugin("warm")]):
        simulation.server.apply(serving(plugins=chain))
        simulation.run()
        available.append(simulation.status["availableReplicas"])

    assert available == [0, 1, 1]
