"""Taking over pods that have no revision and no record, in the simulated cluster."""

from kthena import MODEL_SERVING, find_condition
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION
from kthena.plugins.registry import Registry
from tests.simulation import cluster
from tests.simulation.scenarios import running
from tests.support.specs import plugin, serving


def test_a_take_over_waits_for_a_plugin_that_is_missing_at_first(monkeypatch):
    simulation = running(serving(plugins=[plugin("stamp")]))
    server, (label,) = simulation.server, simulation.server.objects[CONTROLLER_REVISION]
    server.remove(CONTROLLER_REVISION, label)
    server.remove(CONFIG_MAP, names.record_name("llm"))

    writes = []
    for registry in (Registry(), cluster.REGISTRY):
        monkeypatch.setattr(cluster, "REGISTRY", registry)
        simulation.restart()
        writes += simulation.quiesce()

    assert list(server.objects[CONTROLLER_REVISION]) == [label] and not [each for each in writes if " Pod " in each]
    assert find_condition(server.objects[MODEL_SERVING]["llm"], "Reconciled")["status"] == "True"
