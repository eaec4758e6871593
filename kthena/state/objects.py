"""The objects that a ModelServing owns, each as a few facts and its packed JSON."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

import orjson

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import Kind
from kthena.k8s.nesting import pack_cut
from kthena.k8s.objects import Object, controller_of
from kthena.k8s.times import parse_time
from kthena.plugins.lifetimes import retained_until
from kthena.state.pods import PodView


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
    group: int | None
    role_id: str | None
    deadline: float | None
    mislabelled: bool
    """Its name label is not its owner's name."""
    retained_until: frozenset[str] | None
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
    namespace, owner, labelled = (
        sys.intern(metadata.get("namespace", "")),
        controller_of(obj),
        labels.get(Label.NAME, ""),
    )
    # Anyone may edit the label, so it only stands in for an owner reference.
    serving_name = sys.intern(owner["name"] if owner.get("kind") == names.MODEL_SERVING.kind else labelled)
    until = retained_until(obj)
    owner_uid = owner.get("uid") if namespace and (owner or until is None) else labels.get(names.OWNER_UID)
    return ObjectView(
        name=metadata["name"],
        namespace=namespace,
        uid=metadata["uid"],
        resource_version=metadata["resourceVersion"],
        owner_uid=owner_uid and sys.intern(owner_uid),
        serving_name=serving_name,
        owner_namespace=namespace or labels.get(names.OWNER_NAMESPACE, ""),
        group=names.parse_group_name(serving_name, labels.get(Label.GROUP_NAME, "")),
        role_id=labels.get(Label.ROLE_ID),
        deadline=parse_time(metadata.get("deletionTimestamp")),
        mislabelled=labelled != serving_name,
        retained_until=until,
        packed=pack_cut(obj),
    )


@dataclass(slots=True)
class Members:
    """What one group has in the cluster."""

    pods: dict[str, PodView] = field(default_factory=dict)
    companions: dict[tuple[Kind, str], ObjectView] = field(default_factory=dict)
    stamp: int = 0
    """Changes whenever a member does. It is never 0, which stands for a group with no members."""


class Holdings:
    """The objects that one ModelServing owns, by kind and by group."""

    _stamps = count(1)

    def __init__(self) -> None:
        self.pods: dict[str, PodView] = {}
        self.objects: dict[Kind, dict[str, ObjectView]] = {}
        self.groups: dict[int, Members] = {}
        self.ungrouped = Members()
        self.pods_stamp = 0
        """Changes whenever a pod does."""

    def __bool__(self) -> bool:
        return bool(self.pods) or any(self.objects.values())

    def add(self, kind: Kind, view: PodView | ObjectView) -> None:
        members = self._members(view)
        if isinstance(view, PodView):
            self.pods[view.name] = members.pods[view.name] = view
        else:
            self.objects.setdefault(kind, {})[view.name] = members.companions[kind, view.name] = view

    def remove(self, kind: Kind, view: PodView | ObjectView) -> None:
        members = self._members(view)
        if isinstance(view, PodView):
            del self.pods[view.name], members.pods[view.name]
        else:
            del self.objects[kind][view.name], members.companions[kind, view.name]
        if view.group is not None and not (members.pods or members.companions):
            del self.groups[view.group]

    def retained(self, group: int) -> Iterator[ObjectView]:
        """The group's companions that outlive their unit."""
        companions = members.companions.values() if (members := self.groups.get(group)) else ()
        return (each for each in companions if each.retained_until is not None and not each.terminating)

    def retained_replicas(self, group: int, role: str) -> set[int]:
        """The ordinals of the role's replicas that have such a companion, whether or not they exist."""
        ids = ((each.role_id or "").rpartition("-") for each in self.retained(group))
        return {int(ordinal) for name, _, ordinal in ids if name == role and ordinal.isdecimal()}

    def _members(self, view: PodView | ObjectView) -> Members:
        if view.group is not None and view.group not in self.groups:
            self.groups[view.group] = Members()
        members = self.ungrouped if view.group is None else self.groups[view.group]
        members.stamp = next(self._stamps)
        if isinstance(view, PodView):
            self.pods_stamp = members.stamp
        return members
