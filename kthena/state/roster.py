"""The roster: the pods that `on_pod_removed` has yet to hear of, kept in ConfigMaps so that none goes unnoticed.

A finalizer would do the same, but it would hold a pod's name, and with it the replacement.
"""

from collections.abc import Mapping
from typing import NamedTuple

import orjson
from pydantic import BaseModel, ValidationError

from kthena.k8s.objects import Object, canonical
from kthena.state.pods import PodView


class _Stored(BaseModel):
    name: str
    labels: dict[str, str]
    node: str
    ip: str


class Listed(NamedTuple):
    """One pod. It is stored under its uid, as JSON with the fields of `_Stored`."""

    name: str
    node: str
    ip: str
    text: str

    @classmethod
    def of(cls, pod: PodView) -> "Listed":
        labels = pod.body["metadata"].get("labels") or {}
        text = canonical({"name": pod.name, "labels": labels, "node": pod.node, "ip": pod.ip}).decode()
        return cls(pod.name, pod.node, pod.ip, text)

    def as_pod(self, uid: str, namespace: str) -> Object:
        labels = orjson.loads(self.text)["labels"]
        metadata = {"name": self.name, "namespace": namespace, "uid": uid, "labels": labels}
        fields = {"metadata": metadata, "spec": {"nodeName": self.node}, "status": {"podIP": self.ip}}
        return {"apiVersion": "v1", "kind": "Pod", **fields}


class Page(NamedTuple):
    """One ConfigMap."""

    pods: Mapping[str, Listed]
    damaged: tuple[str, ...] = ()
    """The keys whose values could not be read."""


def read_page(config_map: Object) -> Page:
    pods, damaged = {}, []
    for uid, text in (config_map.get("data") or {}).items():
        try:
            stored = _Stored.model_validate_json(text)
        except ValidationError:
            damaged.append(uid)
        else:
            pods[uid] = Listed(stored.name, stored.node, stored.ip, text)
    return Page(pods, tuple(damaged))
