"""The record: what a ModelServing's children cannot show. `record_format` stores it in a ConfigMap.

It is written before the action that relies on it. Where it disagrees with running pods, the pods win, and if it is
lost it is rebuilt from them.

It grows by fields with defaults, which are not stored while they have that value. Each `unknown` holds the keys that
a later release has added at that level, as JSON, so that they survive our rewrites.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kthena.api import names
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, digest

Parked = dict[str, tuple[tuple[str, int], ...]]
"""The revisions that units had when the last of them was removed: in ordinal order, each with its count. The key is a
role's name, `ROLE/GROUP` where one group differs, or empty for the groups."""


class Teardown(StrEnum):
    """Why a unit's pods are being deleted, which says what happens once they are gone."""

    REMOVE = "remove"
    UPDATE = "update"
    REBUILD = "rebuild"


class Failures(NamedTuple):
    """A replica's `health`. Pods go by worker index and times by whole seconds, so that like units share an entry."""

    rebuilds: int = 0
    """Rebuilds after a failure since it was last healthy for long."""
    blamed: int | None = None
    """The pod behind the last of them, so that a retried deletion counts once."""
    failing: tuple[tuple[int, int], ...] = ()
    """For each failing pod, when it was first seen to fail."""
    forgiven: tuple[tuple[int, int], ...] = ()
    """The restart count that each pod was last seen ready with, where its own times would not show that."""
    ready_since: int | None = None
    """When it turned ready after the last of the `rebuilds`, or 0 while it is not ready. The pods' own times will not
    do, as they come from a node's clock. Rebuilds that the first release counted have none, and go by the pods' age."""
    evicted: bool = False
    """It was rebuilt after an eviction, and has not been ready since."""
    left_traffic: int | None = None
    """When it lost its readiness while in traffic, for as long as it may have answers left to finish."""
    unknown: bytes = b""


class ReplicaRecord(NamedTuple):
    role: str
    revision: str
    whole: bool = False
    """All its pods have existed at once, so a missing one was lost and not merely never made."""
    newcomer: bool = False
    """It brings its role to a group that was serving without it, and has not been available yet."""
    added: bool = False
    """It has joined a group that had pods, and has yet to find nodes. The gang does not wait for it."""
    founding: bool = False
    """It was made for a group that had no pods, and has yet to find nodes. Clearing this costs a write, so it is set
    only where it is read: under a rollout by role, and where a plugin counts a role."""
    surge: bool = False
    teardown: Teardown | None = None
    scaled: bool = False
    """A lowered count is the reason for its removal."""
    in_place: tuple[str, int] | None = None
    """A revision and a deadline. With an `UPDATE` teardown, its own or its group's, its pods get that revision's images
    and are not deleted. On that revision, no restart is a failure until all with this mark are ready or time is up."""
    draining: bool = False
    drained_at: float | None = None
    held_since: float | None = None
    abandoned: bool = False
    """It is being removed and a pod of it will not go, so nothing waits for it. Its ordinal stays taken."""
    position: int | None = None
    """Of a stand-in for a protected unit: that one's ordinal, by which the partition goes."""
    health: Failures = Failures()
    unknown: bytes = b""


class GroupRecord(NamedTuple):
    revision: str
    replicas: tuple[tuple[int, ReplicaRecord], ...] = ()
    """Each with its ordinal, sorted by role and then by that."""
    shares: tuple[tuple[str, int], ...] = ()
    """Its part of each role's total, for the roles that a plugin counts."""
    surge: bool = False
    teardown: Teardown | None = None
    scaled: bool = False
    draining: bool = False
    drained_at: float | None = None
    """When it was first seen to be out of traffic."""
    held_since: float | None = None
    """Set while its drain waits for the route: first with its serving labels on, then for backends to drop it."""
    abandoned: bool = False
    position: int | None = None
    unknown: bytes = b""


class Steering(NamedTuple):
    """The last step of the plugin that steers rollouts. The fields are those of `Step`."""

    plugin: str
    state: Object = {}
    keep: tuple[str, ...] = ()
    check: str | None = None
    accepts: tuple[str, ...] = ()
    summary: str = ""
    deadline: float | None = None
    failure: str | None = None
    """From its first False condition."""
    waiting: str | None = None
    """From its first Unknown condition."""
    drain_seconds: float | None = None
    unknown: bytes = b""


class PastFailure(NamedTuple):
    """A pod that failed or was lost. It is kept for people, and no decision rests on it."""

    at: int
    """When it was first seen."""
    pod: str
    uid: str = ""
    node: str = ""
    reason: str = ""
    message: str = ""
    log: str = ""
    """The end of the container's termination message, which is its log's tail unless it wrote one."""
    rebuilds: int = 0
    """How often its unit had been rebuilt in a row before."""
    next_try: int | None = None
    """When its unit was due to be rebuilt. `None` while a pause or an image pull holds that back."""
    unknown: bytes = b""


class LastProgress(NamedTuple):
    """The clock of the progress deadline."""

    at: int
    goal: str
    """A digest of what is being rolled out. Another one starts the clock again."""
    counts: str
    """A digest of what `best` depends on."""
    best: tuple[int, int]
    awaited: int | None = None
    """A group that was not available then."""
    unknown: bytes = b""


class FailedOn(NamedTuple):
    """A failure that has cost a rebuild, for `avoid_nodes`."""

    at: int
    node: str
    role: str
    reason: str
    unknown: bytes = b""


@dataclass(frozen=True)
class Record:
    update: str = ""
    """The revision that the spec last stood for."""
    digest: str = ""
    """Of that spec's text."""
    verdicts: dict[str, dict[str, bool | None]] = field(default_factory=dict)
    """For each other revision in use, whether each role is the same as in `update`. Upgrades cannot then change it."""
    counts: dict[str, int] = field(default_factory=dict)
    """The last replica count of each role, for those that have left the spec."""
    reached: dict[str, int] = field(default_factory=dict)
    """How many replicas of each role have been available at once."""
    rolling: bool = False
    routed: bool = False
    kinds: frozenset[Kind] = frozenset()
    """The kinds of its companions, to find them after their plugin has left the chain."""
    steering: Steering | None = None
    request: str = ""
    """The last rollout request that was acted on."""
    annotations: str = ""
    """A digest of the annotations that were acted on. Unlike the spec, they have no observed generation."""
    invalid: bool = False
    """The spec no longer stands for `update`, or for any revision."""
    inherited: Object = field(default_factory=dict)
    """What the status said at first sight, until there is a valid spec to take over with."""
    parents: dict[str, str] = field(default_factory=dict)
    """Where plugins' conditions sit in the tree, which the status stores flat."""
    groups: dict[int, GroupRecord] = field(default_factory=dict)
    chain: tuple[Object, ...] | None = None
    """The last valid `spec.plugins`, expanded. `None` when it equals the list in the update revision."""
    recovery: tuple[str, int] | None = None
    """The last valid recovery policy and grace period, unless they are the defaults."""
    parked: Parked = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)
    """The last answers to `role_replicas`."""
    size: int | None = None
    """`last_size`, where `groups` does not show it."""
    failures: tuple[PastFailure, ...] = ()
    """The last few, oldest first."""
    failed_on: tuple[FailedOn, ...] = ()
    last_progress: LastProgress | None = None
    unknown: bytes = b""

    @property
    def last_size(self) -> int:
        """The spec's number of groups, or the higher one that it was lowered from until the excess has been removed."""
        return (
            sum(not (group.surge or group.abandoned) for group in self.groups.values())
            if self.size is None
            else self.size
        )


def annotations_digest(annotations: Mapping[str, str]) -> str:
    return digest({key: value for key, value in annotations.items() if key.startswith(names.PREFIX)})
