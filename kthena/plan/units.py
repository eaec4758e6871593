"""Assessed units, as values. Only `health` makes them, from the record and the pods, so none can be out of date."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from kthena.api import names
from kthena.api.budget import Budget
from kthena.plugins.contexts import GroupState
from kthena.revisions.equality import Comparison
from kthena.state.observed_units import ObservedGroup, ReplicaId
from kthena.state.pods import PodView, Trouble
from kthena.state.record import ReplicaRecord, Teardown
from kthena.state.snapshot import ReplicaStates


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Unit:
    """What scaling and rolling need to know, of a group and of a role replica alike. See docs/concepts.md."""

    ordinal: int
    revision: str
    surge: bool
    teardown: Teardown | None
    leaving: bool
    """It is being removed for good."""
    position: int
    """Its place in the order that the partition goes by: its ordinal, or that of the unit which it stands in for."""
    draining: bool
    has_drain: bool
    """It is draining, or one of its replicas is."""
    in_traffic: bool
    """One of its pods has the serving label, and is not terminating."""
    ready: bool
    """A replica's pods are all Ready. A group has such a replica of every role that it needs."""
    can_serve: bool
    """The same, with the ready hooks passed."""
    serving: bool
    """The same, without what is draining."""
    available: bool
    """A replica can serve. A group has all the replicas that it should, and each can serve."""
    complete: bool
    """It is available, or will be once its ready hooks have passed."""
    failed: bool
    """It is not ready, and a pod says why."""
    comparison: Comparison
    """Of its pods with the update revision's."""
    outdated: bool
    """A rollout should replace it, unless it is protected."""

    @property
    def current(self) -> bool:
        return self.comparison is Comparison.SAME


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Replica(Unit):
    role: str
    record: ReplicaRecord
    pods: Mapping[int, PodView]
    missing: Sequence[int]
    """The worker indexes that have no pod."""
    size: int
    causes: Sequence[Trouble]
    moves_to: str | None
    """The revision that its pods are being updated to, in place of their deletion."""

    @property
    def id(self) -> ReplicaId:
        return self.role, self.ordinal

    @property
    def scaling_up(self) -> bool:
        """It is new, in place of no other, and has yet to find nodes."""
        return (self.record.added or self.record.founding) and not self.surge

    @property
    def intact(self) -> bool:
        """No pod is missing, terminating or updated to another revision."""
        pods = self.pods.values()
        is_begun = self.moves_to not in (None, self.revision) and any(pod.revision == self.moves_to for pod in pods)
        return not (self.missing or is_begun or any(pod.terminating for pod in pods))


U = TypeVar("U", bound=Unit)


@dataclass(frozen=True, eq=False)
class Fleet(Generic[U]):
    """The units that share a budget: all the groups, or one role's replicas in a group."""

    units: Sequence[U]
    """In ordinal order."""
    budget: Budget
    role_in: tuple[int, str] | None = None
    """For replicas, their group and role."""
    abandoned: Sequence[U] = ()
    """They are not among `units`, so they count against no budget and no plugin sees them."""

    @property
    def with_abandoned(self) -> Sequence[U]:
        return sorted((*self.units, *self.abandoned), key=attrgetter("ordinal")) if self.abandoned else self.units

    @cached_property
    def staying(self) -> list[U]:
        return [unit for unit in self.units if not unit.leaving]

    @cached_property
    def regular(self) -> list[U]:
        return [unit for unit in self.units if not (unit.surge or unit.leaving)]

    @cached_property
    def by_position(self) -> list[U]:
        """The regular units, in the order that the partition goes by."""
        return sorted(self.regular, key=attrgetter("position"))

    @cached_property
    def protected(self) -> frozenset[int]:
        """The ordinals of the first units. One that is being rebuilt stays among them."""
        partition = self.budget.partition
        return frozenset(unit.ordinal for unit in self.by_position[:partition]) if partition else frozenset()

    def position_at(self, ordinal: int) -> int:
        """That of a new unit. Abandoned units hold ordinals, and no positions."""
        return ordinal - sum(unit.ordinal < ordinal for unit in self.abandoned)

    def free_ordinals(self, start: int = 0) -> Iterator[int]:
        taken = {unit.ordinal for unit in self.with_abandoned}
        return (ordinal for ordinal in count(start) if ordinal not in taken)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Group(Unit):
    observed: ObservedGroup
    replicas: Sequence[Replica]
    roles: Mapping[str, Fleet[Replica]]
    """For each role that it has or should have. The budget's `desired` is how many replicas it should have."""
    revisions: frozenset[str]
    """Every revision that it or its pods name."""
    available_roles: Sequence[str]
    """The role of each available replica."""
    up_to_date: int
    """How many of those replicas no rollout has to replace."""
    surplus: bool
    """It has more replicas than it should, counting those that are on their way out."""
    causes: Sequence[Trouble]
    """Of the failing pods in the replicas that are meant to be up."""
    hollow: bool
    """A role behind its front roles has no replica that serves, so they could only fail the requests that they got."""
    joining: bool
    """A replica that serves has yet to get its serving label."""
    unmade: int
    """The pods that have yet to be created for the first time."""
    updating: bool
    """One of its replicas is being replaced."""
    replica_states: ReplicaStates
    _states: dict[bool, GroupState] = field(default_factory=dict)

    @property
    def staying(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.leaving]

    @property
    def pods(self) -> Iterator[PodView]:
        return (pod for replica in self.replicas for pod in replica.pods.values())

    @property
    def cause(self) -> Trouble | None:
        return next((cause for replica in self.staying for cause in replica.causes), None)

    def replica_named(self, role_id: str | None) -> Replica | None:
        return next((each for each in self.replicas if names.role_id(*each.id) == role_id), None)

    def is_scaled_away(self, role_id: str | None) -> bool:
        """Whether a lowered count is removing the group, or that replica of it."""
        replica = self.replica_named(role_id)
        return self.observed.record.scaled or (replica is not None and replica.record.scaled)

    def protects(self, replica: Replica) -> bool:
        return replica.ordinal in self.roles[replica.role].protected

    def state(self, serving: str, *, protected: bool) -> GroupState:
        """As plugins see it. It is kept, since several hooks get every group's in each plan."""
        if protected not in self._states:
            self._states[protected] = GroupState(
                name=names.group_name(serving, self.ordinal),
                index=self.ordinal,
                revision=self.revision,
                size=sum(replica.size for replica in self.staying),
                available=self.available,
                can_serve=self.can_serve,
                serving=self.serving,
                draining=self.draining and self.teardown is None,
                terminating=self.teardown is not None,
                leaving=self.leaving,
                protected=protected,
                cause=None if self.available or (cause := self.cause) is None else str(cause),
            )
        return self._states[protected]


def revisions_in_use(groups: Fleet[Group]) -> set[str]:
    return set[str]().union(*{group.revisions for group in groups.with_abandoned})
