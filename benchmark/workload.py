"""What is brought up and rolled: groups of five pods of about 2 KB, with a PodGroup and two Services each."""

from collections.abc import Sequence

import orjson

from kthena import MODEL_SERVING, Kind, Plugin, Pod, hookimpl
from kthena.k8s.objects import Object
from kthena.testing import render

NAMESPACE = "bench"
GROUP_PODS = 5
OLD_IMAGE, NEW_IMAGE = "engine:v1", "engine:v2"
SERVICE = Kind("v1", "Service", "services")
POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
TRIVIAL_PLUGIN = "--plugin=trivial=benchmark.workload:Trivial"


class Trivial(Plugin):
    """As little as a plugin can do."""

    key: str

    @hookimpl
    def on_pod_create(self, pod: Pod) -> None:
        pod["metadata"]["labels"][self.key] = "yes"


def trivial_chain(entries: int) -> list[Object]:
    return [{"name": "trivial", "config": {"key": f"trivial-{index}"}} for index in range(entries)]


def pod_spec(image: str) -> Object:
    container = {
        "name": "engine",
        "image": image,
        "args": ["--model=/models/llama", "--tensor-parallel-size=8", "--max-model-len=32768", "--port=8000"],
        "env": [{"name": f"ENGINE_SETTING_{index}", "value": f"value-of-setting-{index}"} for index in range(9)],
        "ports": [{"name": "http", "containerPort": 8000}],
        "resources": {"requests": {"cpu": "8", "memory": "64Gi"}, "limits": {"nvidia.com/gpu": "1"}},
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 5},
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    }
    # Bound from the start, so that they terminate as real pods do with no scheduler to share the cores with.
    return {"nodeName": "node", "containers": [container], "volumes": [{"name": "models", "emptyDir": {}}]}


def model_serving(name: str, groups: int, image: str, chain: Sequence[Object] = ()) -> Object:
    template = {"spec": pod_spec(image)}
    roles = [
        {"name": role, "replicas": 1, "workerReplicas": workers, "entryTemplate": template, "workerTemplate": template}
        for role, workers in (("prefill", 1), ("decode", 2))
    ]
    strategy = {"type": "ServingGroupRollingUpdate", "rollingUpdateConfiguration": {"maxUnavailable": "25%"}}
    spec = {"replicas": groups, "template": {"roles": roles}} | ({"rolloutStrategy": strategy} if groups >= 4 else {})
    return {
        "apiVersion": MODEL_SERVING.api_version,
        "kind": MODEL_SERVING.kind,
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": spec | ({"plugins": list(chain)} if chain else {}),
    }


def stateful_set(name: str, pods: int, image: str) -> Object:
    labels = {"app": name}
    spec = {
        "replicas": pods,
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": "25%" if pods > GROUP_PODS else pods}},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod_spec(image)},
    }
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": spec}


def group_objects(group_names: Sequence[str], image: str) -> list[list[tuple[str, str, bytes]]]:
    """For each group, the kind, name and body of every object that the controller would create."""
    sample = [
        each for each in render(model_serving("sample", 1, image)).objects if each["kind"] != "ControllerRevision"
    ]
    return [
        [
            (
                each["kind"],
                each["metadata"]["name"].replace("sample-0", name),
                orjson.dumps(each).replace(b"sample-0", name.encode()),
            )
            for each in sample
        ]
        for name in group_names
    ]
