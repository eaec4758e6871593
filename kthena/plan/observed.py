"""The planner's input: one ModelServing and the objects that it owns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import orjson

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, controller_uid, pack
from kthena.k8s.times import parse_time
from kthena.plan.pods import PodView
from kthena.plugins.cluster import Source


@dataclass(slots=True, eq=False)
class ObjectView:
    """Any object other than one of our pods."""

    name: str
    namespace: str
    uid: str
    resource_version: str
    owner_uid: str | None
    serving_name: str
    owner_namespace: str
    group_name: str | None
    role_id: str | None
    deadline: float | None
    packed: bytes

    @property
    def terminating(self) -> bool:
        return self.deadline is not None

    @property
    def body(self) -> Object:
        body: Object = orjson.loads(self.packed)
        return body


def view_object(obj: Object) -> ObjectView:
    metadata = obj["metadata"]
    labels = metadata.get("labels") or {}
    namespace = metadata.get("namespace", "")
    return ObjectView(
        name=metadata["name"],
        namespace=namespace,
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        owner_uid=controller_uid(obj) if namespace else labels.get(names.OWNER_UID),
        serving_name=labels.get(Label.NAME, ""),
        owner_namespace=namespace or labels.get(names.OWNER_NAMESPACE, ""),
        group_name=labels.get(Label.GROUP_NAME),
        role_id=labels.get(Label.ROLE_ID),
        deadline=parse_time(metadata.get("deletionTimestamp")),
        packed=pack(obj),
    )


class World(Source, Protocol):
    """The cluster, as one ModelServing sees it."""

    def children(self, kind: Kind) -> Mapping[str, ObjectView]:
        """The objects of a kind that it owns, by name. Raises `UnreadableError` when they cannot be watched."""

    def pods(self) -> Sequence[PodView]:
        """The pods that it owns."""


@dataclass(frozen=True)
class Observed:
    serving: Object
    world: World
