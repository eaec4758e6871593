"""The planner's input. The planner changes none of it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object
from kthena.plugins.cluster import Source
from kthena.render.companions import Key
from kthena.state.objects import Holdings, ObjectView
from kthena.state.pods import Trouble
from kthena.state.roster import Listed

CallId = tuple[str, str]
"""What a hook call is about (a pod's uid, or a check), and which plugin it goes to."""
ReplicaStates = Mapping[tuple[str, int], str]
"""Upstream's word for each replica of a group, by role and ordinal."""


class World(Source, Protocol):
    """The cluster, as one ModelServing sees it."""

    def children(self, kind: Kind) -> Mapping[str, ObjectView]:
        """The objects of a kind that it owns, by name. Raises `UnreadableError` when they cannot be watched."""

    def holdings(self) -> Holdings:
        """Its pods, and its objects of the kinds that have been asked for."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a hook call, a dry run or a write ended."""

    at: float
    value: Any = None
    error: str | None = None
    failures: int = 0
    reason: str = "PluginFailed"
    """Of a hook's error."""


@dataclass(slots=True)
class Outcomes:
    """What earlier I/O came to. Whoever carries plans out keeps this.

    Losing it repeats a hook, a request or an event. It breaks no budget and restarts no pod.
    """

    hooks: dict[CallId, Outcome] = field(default_factory=dict)
    dry_runs: dict[Hashable, Outcome] = field(default_factory=dict)
    refused_revision: Outcome | None = None
    """Its value is the ControllerRevision's name and the `Trouble`."""
    record_refused_at: float = 0
    failed_writes: dict[Key, int] = field(default_factory=dict)
    """Those that were not made when a plan was last carried out, each with the HTTP status behind that, or 0."""
    written: dict[Key, tuple[str, str]] = field(default_factory=dict)
    """Each companion's digest as we last wrote it, and the resourceVersion that this gave. The object is then in order
    whatever it holds, which ends a fight with a server that rewrites what we send."""
    immutable: dict[Key, str] = field(default_factory=dict)
    """The digests of companions whose update was refused for changing an immutable field."""
    roster: Mapping[str, Listed] = field(default_factory=dict)
    """The last plan's, in case it could not be stored."""
    announced: Mapping[int, ReplicaStates] = field(default_factory=dict)
    """By group: what the last events said."""
    pod_events: Mapping[str, Sequence[Object]] = field(default_factory=dict)
    """By uid, of the pods that the last plans asked about."""
    warned: frozenset[Trouble] | None = None
    """The troubles that have had their event. `None` until a status has been reported."""


@dataclass(frozen=True)
class Snapshot:
    serving: Object
    world: World
    outcomes: Outcomes
    now: float
    keeps_log_tails: bool = True
    """The operator lets the kubelet copy a crashed container's last lines into its pod's status."""
