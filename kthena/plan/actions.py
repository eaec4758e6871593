"""The planner's output."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object
from kthena.plugins.cluster import Read
from kthena.plugins.instance import HookError, PluginInstance
from kthena.render.companions import Key
from kthena.state.pods import Trouble

Verb = Literal["create", "update", "patch", "delete"]
# Keeps one pass to a few seconds, so that status, recovery and edits are not held up by a large bring-up.
MAX_CREATES = 500


@dataclass(frozen=True, slots=True)
class Write:
    verb: Verb
    kind: Kind
    name: str
    body: Object | None = None
    uid: str | None = None
    """The object that this is meant for. Another of the same name is left alone."""
    lane: Hashable = None
    """Creates that would fail for the same reason. After one is refused, the rest are not tried."""
    needs: tuple[Key, ...] = ()
    """It is skipped if an earlier write to one of these failed."""
    digest: str | None = None
    """For a companion: the version of it that this write brings about."""

    @property
    def key(self) -> Key:
        return self.kind, self.name

    def __str__(self) -> str:
        return f"{self.verb} {self.kind.kind} {self.name}"


class Event(NamedTuple):
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class HookCall:
    """A call to a hook that does I/O. Its outcome comes back through `Memo.outcomes`."""

    id: tuple[str, str]
    """What it is about (a pod's uid, or a check), and which instance."""
    instance: PluginInstance
    hook: str
    subject: str
    arguments: Callable[[], dict[str, Any]]
    check: Callable[[Any], Any]


@dataclass(frozen=True)
class DryRun:
    """Pods that the API server must accept before a rollout deletes anything."""

    key: Hashable
    pods: Sequence[Object]
    excuses: Sequence[str] = ()
    """Parts of refusals that say nothing against the pods."""


@dataclass
class Plan:
    """What to do, in the order of these fields."""

    dry_run: DryRun | None = None
    """When set, nothing else holds: try these pods, note the outcome in the memo, and plan again."""
    presumed_lost: list[str] = field(default_factory=list)
    """Pods whose absence from the cache is about to cost others their lives. Ask the server first."""
    memory: list[Write] = field(default_factory=list)
    """Revisions and the record, one by one. If one fails, nothing after it may happen."""
    evidence: list[Event] = field(default_factory=list)
    steps: list[list[Write]] = field(default_factory=list)
    """The writes of one step may run at the same time."""
    calls: list[HookCall] = field(default_factory=list)
    """Every call that is still wanted, whether or not it has been started."""
    events: list[Event] = field(default_factory=list)
    report: Callable[[Sequence[Trouble]], tuple[Object, list[Event]]] | None = None
    """Gives the status and the new warnings, once it is known what went wrong while acting."""
    hook_errors: list[HookError] = field(default_factory=list)
    """Worth another try after a back-off."""
    groups: Mapping[str, int] = field(default_factory=dict)
    """How many groups are in each state."""
    rebuilds: list[str] = field(default_factory=list)
    """The cause of each rebuild that this plan begins."""
    wake_at: float | None = None
    reads: set[Read] = field(default_factory=set)
    """A change to any of these calls for a new plan."""

    @property
    def writes(self) -> list[Write]:
        return [*self.memory, *(write for step in self.steps for write in step)]
