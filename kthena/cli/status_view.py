"""A ModelServing as a person wants to see it: conditions, groups, roles and pods. It needs no plugin installed."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from rich.text import Text
from rich.tree import Tree

from kthena.api import names
from kthena.api.names import MODEL_SERVING, Label
from kthena.api.problems import UserError
from kthena.cli.connection import get_serving
from kthena.cli.output import printable
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.objects import Object, find_condition
from kthena.k8s.percentages import percentages
from kthena.state.objects import view_object
from kthena.state.observed_units import ObservedGroup, ObservedReplica, observe_group
from kthena.state.pods import PodView, view_pod
from kthena.state.record import Record, Steering, Teardown, annotations_digest
from kthena.state.record_format import DamagedRecordError, NewerRecordError, decode

if TYPE_CHECKING:
    from kthena.client.client import Client

_STYLES = {"Ready": "green", "True": "green", "Starting": "yellow", "AwaitingHooks": "yellow", "Unknown": "yellow"}
_STYLES |= dict.fromkeys(("Terminating", "Draining", "Updating", "Leaving", "Rebuilding"), "magenta")
_TEARDOWN = {"remove": "Leaving", "update": "Updating", "rebuild": "Rebuilding"}
_QUIET = ("Available", "Progressing", "UpdateInProgress")


@dataclass(frozen=True)
class Overview:
    serving: Object
    record: Record
    groups: list[ObservedGroup]
    now: float = field(default_factory=time.time)

    @classmethod
    def of(cls, serving: Object, pods: Iterable[PodView], stored: Object | None) -> "Overview":
        uid, record = serving["metadata"]["uid"], None
        with suppress(NewerRecordError, DamagedRecordError):
            record = decode(stored) if stored and view_object(stored).owner_uid == uid else None
        record = record or Record()
        members: dict[int, list[PodView]] = {ordinal: [] for ordinal in record.groups}
        for pod in pods:
            if pod.owner_uid == uid and pod.group is not None:
                members.setdefault(pod.group, []).append(pod)
        return cls(serving, record, [observe_group(n, record.groups.get(n), members[n], {}) for n in sorted(members)])

    @property
    def status(self) -> Object:
        status: Object = self.serving.get("status") or {}
        return status

    @property
    def steering(self) -> Steering:
        """Blank where no plugin steers."""
        return self.record.steering or Steering("")

    @property
    def pods(self) -> list[PodView]:
        return [pod for group in self.groups for replica in group.replicas for pod in replica.pods.values()]

    @property
    def observed(self) -> bool:
        """The controller has seen the present spec and annotations."""
        metadata = self.serving["metadata"]
        seen = self.record.annotations == annotations_digest(metadata.get("annotations", {}))
        return seen and self.status.get("observedGeneration") == metadata["generation"]

    @property
    def rolled_out(self) -> bool:
        available = (find_condition(self.serving, "Available") or {}).get("status") == "True"
        staying = (each for group in self.groups for each in group.replicas if not is_abandoned(group, each))
        ready = all(pod.ready for replica in staying for pod in replica.pods.values())
        return (
            self.observed and available and ready and not (self.record.rolling or self.record.invalid or self.failure)
        )

    @property
    def failure(self) -> str | None:
        """Why the rollout cannot go on by itself."""
        valid = find_condition(self.serving, "SpecValid") or {}
        refusal = f"{valid['reason']}: {valid['message']}" if valid.get("status") == "False" else None
        stalled = self.holding("Stalled")
        stall = stalled and f"{stalled['reason']}: {stalled['message']}"
        return (refusal or self.steering.failure or stall or None) if self.observed else None

    @property
    def waiting(self) -> str:
        """What a rollout waits for, or nothing."""
        return self.steering.waiting or self.holding("Reconciling").get("message", "")

    def holding(self, condition_type: str) -> Object:
        """The condition if it is True, and otherwise empty."""
        found = find_condition(self.serving, condition_type) or {}
        return found if found.get("status") == "True" else {}

    def revisions(self) -> list[Object]:
        """Groups for each revision and, when a plugin routes traffic, the share of those that are serving."""
        groups = Counter(group.record.revision for group in self.groups if group.record.teardown is not Teardown.REMOVE)
        serving = Counter(group.record.revision for group in self.groups if group.in_traffic)
        shares = percentages(serving) if self.record.routed else {}
        return [
            {"revision": label, "groups": count, "traffic": shares.get(label, 0) if self.record.routed else None}
            for label, count in groups.items()
        ]

    def progress(self) -> str:
        status, steering = self.status, self.steering
        parts = [
            f"{status.get('updatedReplicas', 0)} of {self.serving['spec'].get('replicas', 1)} groups updated",
            f"{status.get('availableReplicas', 0)} available",
        ]
        for each in self.revisions() if len(self.revisions()) > 1 or self.record.routed else ():
            traffic = "" if each["traffic"] is None else f" with {each['traffic']}% of traffic"
            parts.append(f"{each['revision']} has {each['groups']}{traffic}")
        paused = self.serving["metadata"].get("annotations", {}).get(names.PAUSE, "").lower() == "true"
        return "; ".join(filter(None, [steering.summary, ", ".join(parts), "paused" * paused]))

    def time_left(self) -> str:
        deadline = self.steering.deadline
        return f"; {max(0, round(deadline - self.now))} s left" if deadline else ""

    def as_json(self) -> Object:
        name = self.serving["metadata"]["name"]
        groups = [
            {
                "name": names.group_name(name, group.ordinal),
                "revision": group.record.revision,
                "state": _group_state(group),
                "surge": group.record.surge,
                "roles": list(map(_replica_json, group.replicas)),
            }
            for group in self.groups
        ]
        return {
            "name": name,
            "namespace": self.serving["metadata"]["namespace"],
            "status": self.status,
            "groups": groups,
        }

    def tree(self, *, conditions: bool = True) -> Tree:
        shown = self.as_json()
        root = Tree(_line(f"{shown['namespace']}/{shown['name']}", None, self.progress() + self.time_left()))
        if conditions:
            self._add_conditions(root.add("conditions"))
        for group in shown["groups"]:
            branch = root.add(
                _line(group["name"], group["state"], f"revision {group['revision']}" + " (surge)" * group["surge"])
            )
            for role in group["roles"]:
                twig = branch.add(
                    _line(
                        role["id"],
                        role["state"],
                        f"revision {role['revision']}" * (role["revision"] != group["revision"]),
                    )
                )
                for pod in role["pods"]:
                    twig.add(_line(pod["name"], pod["state"], pod["node"] or "", pod["image"], pod["cause"] or ""))
        return root

    def _add_conditions(self, root: Tree) -> None:
        conditions = {each["type"]: each for each in self.status.get("conditions", ()) if each["type"] not in _QUIET}
        parents = self.record.parents | dict.fromkeys(("SpecValid", "WorkloadsReady", "RouterReady"), "Ready")

        def add(branch: Tree, parent: str | None) -> None:
            for name, each in conditions.items():
                if parents.get(name, "WorkloadsReady" if name.endswith("RoleReady") else None) == parent:
                    cause = "" if each["status"] == "True" else f"{each['reason']}: {each['message']}"
                    add(branch.add(_line(name, each["status"], cause)), name)

        add(root, None)


def is_abandoned(group: ObservedGroup, replica: ObservedReplica) -> bool:
    """It is stuck on a dead node, and a stand-in has taken over."""
    return any(getattr(record, "abandoned", False) for record in (group.record, replica.record))


def _staying(group: ObservedGroup) -> list[ObservedReplica]:
    return [replica for replica in group.replicas if replica.record.teardown is not Teardown.REMOVE]


def _line(name: str, state: str | None, *details: str) -> Text:
    line = Text(printable(name))
    if state is not None:
        line.append(f"  {printable(state)}", _STYLES.get(state, "red"))
    return line.append("".join(f"  {printable(detail)}" for detail in details if detail), "dim")


def pod_state(pod: PodView) -> str:
    if pod.ready:
        return "AwaitingHooks" if pod.hooks_required - pod.hooks_done else "Ready"
    under_way = "Updating" if pod.update_deadline else "Starting"
    return "Terminating" if pod.terminating else pod.cause.reason if pod.cause else under_way


def _worst(states: Iterable[str]) -> str:
    return min(states, key=lambda state: (state == "Ready", state in _STYLES), default="Starting")


def _replica_state(replica: ObservedReplica) -> str:
    states = [*map(pod_state, replica.pods.values()), *(["Starting"] * (not replica.record.whole))]
    if replica.record.teardown:
        return _TEARDOWN[replica.record.teardown]
    return "Draining" if replica.record.draining else _worst(states)


def _group_state(group: ObservedGroup) -> str:
    if group.record.teardown or group.record.draining:
        return _TEARDOWN[group.record.teardown] if group.record.teardown else "Draining"
    return _worst(map(_replica_state, _staying(group)))


def _replica_json(replica: ObservedReplica) -> Object:
    pods = [
        {
            "name": pod.name,
            "state": pod_state(pod),
            "node": (spec := pod.body["spec"]).get("nodeName"),
            "image": spec["containers"][0].get("image", ""),
            "cause": pod.cause and pod.cause.message,
        }
        for _, pod in sorted(replica.pods.items())
    ]
    role_id = names.role_id(replica.record.role, replica.ordinal)
    return {"id": role_id, "revision": replica.record.revision, "state": _replica_state(replica), "pods": pods}


async def follow(client: "Client", namespace: str, name: str) -> AsyncGenerator[Overview]:
    """The overview now, then after each change, and at least once a second."""
    from kthena.client.informer import Informer
    from kthena.client.store import State, Store

    await get_serving(client, namespace, name)
    servings, pods, records = Store(view_object), Store(view_pod), Store(view_object)
    informers = [
        Informer(client, servings, MODEL_SERVING, namespace, {"fieldSelector": f"metadata.name={name}"}),
        Informer(client, pods, POD, namespace, {"labelSelector": f"{Label.NAME}={name[:63]}"}),
        Informer(client, records, CONFIG_MAP, namespace, {"fieldSelector": f"metadata.name={names.record_name(name)}"}),
    ]
    changed = asyncio.Event()
    for store in (servings, pods, records):
        store.on_state, store.on_change = changed.set, lambda old, new: changed.set()
    tasks = [asyncio.create_task(informer.run()) for informer in informers]
    try:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), 1)
            # The three watches are not in step, so let them catch up with each other.
            await asyncio.sleep(0.05)
            changed.clear()
            for store in (servings, pods, records):
                if store.state is State.FAILING:
                    raise UserError(store.error)
            if State.STARTING in (servings.state, pods.state, records.state):
                continue
            serving, record = servings.get(namespace, name), records.get(namespace, names.record_name(name))
            if serving is None:
                raise UserError(f"the ModelServing {name!r} was deleted")
            yield replace(Overview.of(serving.body, pods.all(), record.body if record else None), now=client.clock())
    finally:
        for task in tasks:
            task.cancel()
