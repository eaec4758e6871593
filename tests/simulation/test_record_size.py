"""The size of the record, in the simulated cluster."""

from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP
from tests.simulation.scenarios import running
from tests.support.specs import role, serving


def test_the_record_stays_small_when_every_pod_fails():
    simulation = running(serving(role(workers=4), replicas=100, group={"restartGracePeriodSeconds": 600}))

    for name in list(simulation.server.pods):
        simulation.server.report(name, "crashed")
    simulation.quiesce()

    record = simulation.server.objects[CONFIG_MAP][names.record_name("llm")]["data"]["record"]
    assert '"failing"' in record and len(record) < 2000
