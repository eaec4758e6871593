"""Builders for manifests."""

from kthena import MODEL_SERVING
from kthena.sandbox.nodes import BEHAVIOUR


def template(image="app:v1", *, behaviour=None, pod=None, **container):
    """`behaviour` tells the simulated nodes to leave the pod's status alone ("manual") or never to end it ("stuck")."""
    metadata = {"metadata": {"annotations": {BEHAVIOUR: behaviour}}} if behaviour else {}
    return {**metadata, "spec": {"containers": [{"name": "main", "image": image, **container}], **(pod or {})}}


def role(name="server", replicas=1, workers=0, pod=None, **fields):
    pod = pod or template()
    worker = {"workerTemplate": pod} if workers else {}
    return {"name": name, "replicas": replicas, "entryTemplate": pod, "workerReplicas": workers, **worker, **fields}


def plugin(name, scope=None, **config):
    return {"name": name} | ({"config": config} if config else {}) | ({"scope": scope} if scope else {})


def rolling(**settings):
    return {"type": "ServingGroupRollingUpdate", "rollingUpdateConfiguration": settings}


BY_ROLE = {"type": "RoleRollingUpdate"}


def serving(*roles, name="llm", replicas=1, group=None, annotations=None, **spec):
    """`group` holds the other fields of `spec.template`."""
    return {
        "apiVersion": MODEL_SERVING.api_version,
        "kind": MODEL_SERVING.kind,
        "metadata": {"name": name} | ({"annotations": annotations} if annotations else {}),
        "spec": {"replicas": replicas, **spec, "template": {"roles": list(roles) or [role()], **(group or {})}},
    }


def leader_worker_set(worker=None, *, name="llm", metadata=None, spec=None, **group):
    """`group` holds the other fields of `spec.leaderWorkerTemplate`."""
    group = {"size": 2, "workerTemplate": worker or template(), **group}
    return {
        "apiVersion": "leaderworkerset.x-k8s.io/v1",
        "kind": "LeaderWorkerSet",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {"leaderWorkerTemplate": group, **(spec or {})},
    }
