"""The failures that the record keeps, and the log tails in them."""

import orjson

from kthena.api import names
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.sandbox.pod_status import crashed_status
from kthena.state.record_format import decode
from tests.simulation.cluster import FaultyClient
from tests.simulation.scenarios import running, uids
from tests.support.specs import role, serving, template

NAME = "llm-0-server-0-0"


def crash(simulation, log="", node="gpu-1"):
    pod = simulation.server.pods[NAME]
    pod = pod | {"spec": pod["spec"] | {"nodeName": node}}
    simulation.server.put(POD, pod | {"status": crashed_status(pod, 1, "Error", log)})
    simulation.quiesce()


def history(simulation):
    return decode(simulation.server.objects[CONFIG_MAP][names.record_name("llm")]).failures


def test_the_last_five_outlive_their_pods_and_a_restart_with_node_time_count_and_next_try():
    simulation = running(serving())
    times = []
    for number in range(7):
        times.append(simulation.server.now)
        crash(simulation, f"Xid {number}", f"gpu-{number}")
        simulation.server.now += 100
        simulation.run()
        simulation.restart()
    simulation.settle()

    assert simulation.status["availableReplicas"] == 1
    kept = [(each.at, each.node, each.log, each.rebuilds, each.next_try - each.at) for each in history(simulation)]
    assert kept == [(times[n], f"gpu-{n}", f"Xid {n}", n, 2**n) for n in range(2, 7)]


def test_its_bytes_are_bounded_whatever_the_logs_hold():
    simulation = running(serving())
    for number in range(6):
        crash(simulation, "\x01" * 4000 + f"end {number}")
        simulation.run_for(100)

    kept = history(simulation)
    assert kept[-1].log.endswith("end 5")
    assert len(orjson.dumps([each._asdict() for each in kept], default=bytes.decode)) <= 8 * 1024


def test_a_policy_that_refuses_what_a_log_says_does_not_block_recovery(monkeypatch):
    simulation = running(serving())
    before, update = uids(simulation), FaultyClient.update

    async def guarded(self, kind, namespace, body, **options):
        if kind == CONFIG_MAP and "password" in str(body):
            raise ApiError(403, "denied: it looks like a secret")
        return await update(self, kind, namespace, body, **options)

    monkeypatch.setattr(FaultyClient, "update", guarded)
    crash(simulation, "password=hunter2")
    simulation.run_for(5)

    assert uids(simulation)[NAME] != before[NAME] and simulation.status["availableReplicas"] == 1


def test_new_pods_keep_their_log_tail_unless_the_template_chooses():
    chosen = template(terminationMessagePolicy="File", pod={"initContainers": [{"name": "fetch", "image": "fetch"}]})
    spec = running(serving(role(pod=chosen))).server.pods[NAME]["spec"]

    policies = [each.get("terminationMessagePolicy", "File") for each in (*spec["initContainers"], *spec["containers"])]
    assert policies == ["FallbackToLogsOnError", "File"]
