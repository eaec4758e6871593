"""What the commands know of a ModelServing: conditions, groups, roles and pods. It needs no plugin installed."""

import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kthena.api import names
from kthena.api.problems import UserError
from kthena.cli.connection import get_serving
from kthena.cli.troubles import SharedCause, Told, explained, find_troubles
from kthena.k8s.objects import Object, find_condition
from kthena.k8s.percentages import percentages
from kthena.k8s.times import format_time
from kthena.state.devices import held_devices
from kthena.state.objects import view_object
from kthena.state.observed_units import ObservedGroup, ObservedReplica, observe_group
from kthena.state.pods import PodView, log_tail
from kthena.state.record import PastFailure, Record, Steering, Teardown, annotations_digest
from kthena.state.record_format import DamagedRecordError, NewerRecordError, decode

if TYPE_CHECKING:
    from kthena.client.client import Client

_TEARDOWN = {"remove": "Leaving", "update": "Updating", "rebuild": "Rebuilding"}
_PASSING = ("Starting", "AwaitingHooks", "Terminating", "Draining", *_TEARDOWN.values())


@dataclass(frozen=True)
class Overview:
    serving: Object
    record: Record
    groups: list[ObservedGroup]
    now: float

    @classmethod
    def of(cls, serving: Object, pods: Iterable[PodView], stored: Object | None, now: float = 0) -> "Overview":
        uid, record = serving["metadata"]["uid"], None
        with suppress(NewerRecordError, DamagedRecordError):
            record = decode(stored) if stored and view_object(stored).owner_uid == uid else None
        record = record or Record()
        members: dict[int, list[PodView]] = {ordinal: [] for ordinal in record.groups}
        for pod in pods:
            if pod.owner_uid == uid and pod.group is not None:
                members.setdefault(pod.group, []).append(pod)
        groups = [observe_group(n, record.groups.get(n), members[n], {}) for n in sorted(members)]
        return cls(serving, record, groups, now or time.time())

    @property
    def name(self) -> str:
        return str(self.serving["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.serving["metadata"]["namespace"])

    @property
    def state(self) -> str:
        """The word that `kubectl get` shows."""
        return str((find_condition(self.serving, "Reconciling") or {}).get("reason", "Unknown"))

    @property
    def wanted_groups(self) -> int:
        return int(self.serving.get("spec", {}).get("replicas", 1))

    @property
    def written_roles(self) -> list[Object]:
        """The CRD requires no spec."""
        return list(self.serving.get("spec", {}).get("template", {}).get("roles") or ())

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
    def staying_pods(self) -> list[PodView]:
        """Without those that are stuck on a dead node, and that nothing waits for."""
        replicas = (each for group in self.groups for each in group.replicas if not is_abandoned(group, each))
        return [pod for replica in replicas for pod in replica.pods.values()]

    @property
    def spec_seen(self) -> bool:
        return bool(self.status.get("observedGeneration") == self.serving["metadata"]["generation"])

    @property
    def observed(self) -> bool:
        """The controller has seen the present spec and annotations."""
        annotations = self.serving["metadata"].get("annotations", {})
        # A spec that was never valid has no record to say so.
        if self.refusal and not self.record.annotations:
            return self.spec_seen
        return self.spec_seen and self.record.annotations == annotations_digest(annotations)

    @property
    def rolled_out(self) -> bool:
        return self.observed and self._has_arrived and not self.failure

    @property
    def _has_arrived(self) -> bool:
        available = (find_condition(self.serving, "Available") or {}).get("status") == "True"
        ready = all(pod.ready for pod in self.staying_pods)
        return available and ready and not (self.record.rolling or self.record.invalid)

    @property
    def refusal(self) -> str | None:
        """Why the spec is invalid."""
        valid = find_condition(self.serving, "SpecValid") or {}
        return f"{valid['reason']}: {valid['message']}" if valid.get("status") == "False" else None

    @property
    def failure(self) -> str | None:
        """Why the rollout cannot go on by itself."""
        stalled = self.holding("Stalled")
        # Then something other than the rollout is overdue, such as the end of a pod on a dead node.
        if stalled.get("reason") == "ProgressDeadlineExceeded" and self._has_arrived:
            stalled = {}
        stall = stalled and f"{stalled['reason']}: {stalled['message']}"
        return (self.refusal or self.steering.failure or stall or None) if self.observed else None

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
            f"{status.get('updatedReplicas', 0)} of {self.wanted_groups} groups updated",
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

    def images(self) -> list[str]:
        """Of each pod's first container, or of the templates' while there is no pod."""
        alike = {(pod.revision, pod.place[1], pod.place[3] == 0): pod for pod in self.staying_pods if pod.place}
        templates = [pod.body for pod in alike.values()] or [role["entryTemplate"] for role in self.written_roles]
        return sorted(set(filter(None, map(_first_image, templates))))

    def devices(self) -> dict[str, int]:
        return dict(sorted(held_devices(self.pods).items()))

    def troubles(self) -> list[SharedCause]:
        return find_troubles(self.serving, self.pods, Told())

    def groups_json(self) -> list[Object]:
        return [
            {
                "name": names.group_name(self.name, group.ordinal),
                "revision": group.record.revision,
                "state": _group_state(group),
                "surge": group.record.surge,
                "roles": list(map(_replica_json, group.replicas)),
            }
            for group in self.groups
        ]

    def as_json(self) -> Object:
        return {
            "name": self.name,
            "namespace": self.namespace,
            "state": self.state,
            "images": self.images(),
            "devices": self.devices(),
            "troubles": [
                {"reason": each.reason, "message": each.message, "pods": [pod.name for pod in each.pods]}
                for each in self.troubles()
            ],
            "failures": list(map(_failure_json, reversed(self.record.failures))),
            "status": self.status,
            "groups": self.groups_json(),
        }


def _first_image(template: object) -> str:
    """The CRD has no schema for a template, so without the webhook it may hold anything."""
    match template:
        case {"spec": {"containers": [{"image": str(image)}, *_]}}:
            return image
    return ""


def is_abandoned(group: ObservedGroup, replica: ObservedReplica) -> bool:
    """It is stuck on a dead node, and a stand-in has taken over."""
    return group.record.abandoned or replica.record.abandoned


def _staying(group: ObservedGroup) -> list[ObservedReplica]:
    return [replica for replica in group.replicas if replica.record.teardown is not Teardown.REMOVE]


def pod_state(pod: PodView) -> str:
    if pod.ready:
        return "AwaitingHooks" if pod.hooks_required - pod.hooks_done else "Ready"
    under_way = "Updating" if pod.update_deadline else "Starting"
    return "Terminating" if pod.terminating else pod.cause.reason if pod.cause else under_way


def _worst(states: Iterable[str]) -> str:
    return min(states, key=lambda state: (state == "Ready", state in _PASSING), default="Starting")


def _replica_state(replica: ObservedReplica) -> str:
    states = [*map(pod_state, replica.pods.values()), *(["Starting"] * (not replica.record.whole))]
    if replica.record.abandoned:
        return "Abandoned"
    if replica.record.teardown:
        return _TEARDOWN[replica.record.teardown]
    return "Draining" if replica.record.draining else _worst(states)


def _group_state(group: ObservedGroup) -> str:
    if group.record.abandoned:
        return "Abandoned"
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
            "log": (pod.cause and log_tail(pod)) or None,
        }
        for _, pod in sorted(replica.pods.items())
    ]
    role_id = names.role_id(replica.record.role, replica.ordinal)
    return {"id": role_id, "revision": replica.record.revision, "state": _replica_state(replica), "pods": pods}


def _failure_json(failure: PastFailure) -> Object:
    return {
        "time": format_time(failure.at),
        "pod": failure.pod,
        "node": failure.node or None,
        "reason": failure.reason,
        "message": failure.message,
        "log": failure.log or None,
        "rebuilds": failure.rebuilds,
        "nextTry": failure.next_try and format_time(failure.next_try),
    }


async def follow(client: "Client", namespace: str, name: str, *, events: bool = False) -> AsyncGenerator[Overview]:
    """The overview now, then after each change, and at least once a second. `events` adds the causes they give."""
    await get_serving(client, namespace, name)
    async with aclosing(follow_all(client, namespace, name, events=events)) as rounds:
        async for overviews in rounds:
            if not overviews:
                raise UserError(f"the ModelServing {name!r} was deleted")
            yield overviews[0]


async def follow_all(
    client: "Client", namespace: str | None, name: str | None = None, *, events: bool = False
) -> AsyncGenerator[list[Overview]]:
    """As `follow`, for a namespace or for all of them."""
    from kthena.cli.watches import watched

    async with aclosing(watched(client, namespace, name, events=events)) as rounds:
        async for seen in rounds:
            now, owned = client.clock(), defaultdict(list)
            for pod in seen.pods.all():
                owned[pod.owner_uid].append(explained(pod, seen.events_of(pod), now) if events else pod)
            yield [
                Overview.of(each.body, owned[each.uid], seen.record_of(each), now)
                for each in sorted(seen.servings.all(), key=lambda each: (each.namespace, each.name))
            ]
