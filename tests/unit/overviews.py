"""The commands' view of the simulated cluster."""

from unittest import mock

from kthena import MODEL_SERVING
from kthena.cli.status_view import Overview
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.times import format_time
from kthena.sandbox import pod_status
from kthena.state.pods import view_pod


def overview_of(simulation, explain=lambda pod: pod):
    server = simulation.server
    pods = [explain(view_pod(pod)) for pod in server.pods.values()]
    record = server.objects[CONFIG_MAP].get("llm-kthena-record")
    return Overview.of(server.objects[MODEL_SERVING]["llm"], pods, record, server.now)


def set_status(simulation, name, status_of):
    """Also puts the pod on a node."""
    pod = simulation.server.pods[name]
    with mock.patch.object(pod_status, "_now", return_value=format_time(simulation.server.now)):
        simulation.server.put(POD, pod | {"spec": pod["spec"] | {"nodeName": "node-1"}, "status": status_of(pod)})


def crash(simulation, name, log):
    set_status(simulation, name, lambda pod: pod_status.crashed_status(pod, 1, "Error", log))
