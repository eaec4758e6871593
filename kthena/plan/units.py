"""Groups and role replicas, put together from the record and the pods. A plan works by changing these."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kthena.k8s.kinds import Kind
from kthena.plugins.contexts import GroupState
from kthena.state.pods import PodView, Trouble
from kthena.state.record import GroupRecord, Health, ReplicaRecord, Teardown


@dataclass(slots=True, eq=False, kw_only=True)
class Unit:
    """What scaling and rolling need to know, of a group and of a role replica alike."""

    ordinal: int
    revision: str
    surge: bool = False
    teardown: Teardown | None = None
    draining: bool = False

    protected: bool = False
    ready: bool = False
    """Its pods are all ready."""
    available: bool = False
    """They have passed their ready hooks too."""
    broken: bool = False
    """It cannot serve, and a pod says why."""
    current: bool | None = True
    """Its pods are those of the update revision. `None` when that cannot be known."""
    outdated: bool = False
    """A rollout should replace it, unless it is protected."""

    @property
    def leaving(self) -> bool:
        return self.teardown is Teardown.REMOVE

    def tear_down(self, why: Teardown) -> None:
        self.teardown = why
        self.ready = self.available = False


@dataclass(slots=True, eq=False, kw_only=True)
class Replica(Unit):
    role: str
    whole: bool = False
    health: Health = field(default=Health())
    pods: dict[int, PodView] = field(default_factory=dict)
    size: int = 1

    @property
    def missing(self) -> list[int]:
        return [worker for worker in range(self.size) if worker not in self.pods]

    @property
    def intact(self) -> bool:
        return not self.missing and not any(pod.terminating for pod in self.pods.values())

    @property
    def causes(self) -> Iterator[Trouble]:
        """A restart that a pod has recovered from is no cause."""
        for worker, pod in sorted(self.pods.items()):
            if pod.cause and (pod.down or pod.finished or (worker, pod.restarts) not in self.health.forgiven):
                yield pod.cause

    @property
    def cause(self) -> Trouble | None:
        return next(self.causes, None)

    def start_over(self, revision: str) -> None:
        self.revision, self.teardown, self.whole = revision, None, False
        self.health = Health(self.health.rebuilds)

    def record(self) -> ReplicaRecord:
        return ReplicaRecord(self.role, self.revision, self.whole, self.surge, self.teardown, self.health)


class Summary(NamedTuple):
    """What the status and the record need from a group's replicas."""

    record: GroupRecord
    revisions: frozenset[str]
    available: tuple[str, ...]
    """The role of each available replica."""
    causes: tuple[Trouble, ...]


@dataclass(slots=True)
class Rest:
    """What a resting group was judged by, and what was worked out for it."""

    stamp: int
    stance: object
    summary: Summary
    kinds: frozenset[Kind]
    """Of its companions."""
    state: GroupState | None = None


@dataclass(slots=True, eq=False, kw_only=True)
class Group(Unit):
    rest: Rest | None = None
    """Set while plans may pass it over. Its replicas must then be left as they are."""
    replicas: list[Replica] = field(default_factory=list)
    drained_at: float | None = None
    wanted: dict[str, int] = field(default_factory=dict)
    """How many replicas of each role it should have."""

    def of_role(self, role: str) -> list[Replica]:
        return [replica for replica in self.replicas if replica.role == role]

    @property
    def staying(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.leaving]

    @property
    def pods(self) -> Iterator[PodView]:
        return (pod for replica in self.replicas for pod in replica.pods.values())

    @property
    def cause(self) -> Trouble | None:
        return next((cause for replica in self.staying if (cause := replica.cause)), None)

    @property
    def revisions(self) -> frozenset[str]:
        """Every revision that it or its pods name."""
        if self.rest:
            return self.rest.summary.revisions
        labelled = (pod.revision for pod in self.pods if pod.revision)
        return frozenset((self.revision, *(replica.revision for replica in self.replicas), *labelled))

    def summary(self) -> Summary:
        if self.rest:
            return self.rest.summary
        standing = [] if self.teardown else [replica for replica in self.replicas if replica.teardown is None]
        available = tuple(replica.role for replica in standing if replica.available)
        causes = tuple(cause for replica in standing if not replica.ready for cause in replica.causes)
        return Summary(self.record(), self.revisions, available, causes)

    def record(self) -> GroupRecord:
        ordered = sorted(self.replicas, key=lambda replica: (replica.role, replica.ordinal))
        replicas = tuple((replica.ordinal, replica.record()) for replica in ordered)
        return GroupRecord(self.revision, replicas, self.surge, self.teardown, self.draining, self.drained_at)


def assemble_group(
    ordinal: int, stored: GroupRecord | None, views: Iterable[PodView], numbers: dict[str, int]
) -> Group:
    """`numbers` orders the revisions."""
    pods: dict[tuple[str, int], dict[int, PodView]] = {}
    for (_, role, index, worker), pod in sorted((pod.place, pod) for pod in views if pod.place):
        pods.setdefault((role, index), {})[worker] = pod
    slots = {(slot.role, index): slot for index, slot in stored.replicas} if stored else {}
    replicas = []
    # Someone else made these pods while we were away, or the record was restored from an older time.
    stale = False
    for role, index in sorted(slots.keys() | pods.keys()):
        members, slot = pods.get((role, index), {}), slots.get((role, index))
        labelled = next((pod.revision for _, pod in sorted(members.items()) if pod.revision), None)
        if slot is None or (labelled and all(pod.revision != slot.revision for pod in members.values())):
            stale = stale or slot is not None
            replicas.append(Replica(role=role, ordinal=index, revision=labelled or "", pods=members))
        else:
            replicas.append(Replica(ordinal=index, pods=members, **slot._asdict()))
    if stored is None or stale:
        running = [replica.revision for replica in replicas if replica.pods]
        revision = max(running, key=lambda label: numbers.get(label, 0))
        return Group(ordinal=ordinal, revision=revision, replicas=replicas, surge=bool(stored and stored.surge))
    group = Group(ordinal=ordinal, **stored._asdict())
    group.replicas = replicas
    return group
