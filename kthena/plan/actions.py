"""What a plan is made of: decisions about units, and the writes, calls and events that follow from them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Literal, NamedTuple

from kthena.k8s.kinds import POD, Kind
from kthena.k8s.objects import Object
from kthena.plugins.calls import BlockingCall
from kthena.plugins.instance import HookError
from kthena.plugins.results import Event
from kthena.render.companions import Companion, Key
from kthena.state.observed_units import ReplicaId
from kthena.state.pods import PodView, Trouble
from kthena.state.record import FailedOn
from kthena.state.snapshot import CallId

# Keeps one pass to a few seconds, so that status, recovery and edits are not held up by a large bring-up.
MAX_CREATES = 500


class Action(StrEnum):
    CREATE = "create"
    KEEP = "keep"
    """It was a surge, and becomes an ordinary unit."""
    DRAIN = "drain"
    RESUME = "resume"
    """It was draining, and goes back into traffic."""
    REPLACE = "replace"
    """It comes back on the update revision."""
    UPDATE = "update in place"
    """Its pods stay, and get another revision's images."""
    REBUILD = "rebuild"
    """It comes back on its own revision."""
    REMOVE = "remove"


class Decision(NamedTuple):
    """About a group, or about one of its replicas. A unit with no decision stays as it is."""

    action: Action
    group: int
    replica: ReplicaId | None
    reason: str
    revision: str = ""
    """What to create it from or, in a removal, what is to take its place."""
    surge: bool = False
    planned: bool = True
    """It follows from the spec, not from a failure."""
    scaled: bool = False
    """It follows from a lowered count."""

    def __str__(self) -> str:
        replica = f", {self.replica[0]}-{self.replica[1]}" if self.replica else ""
        return f"{self.action} group {self.group}{replica}: {self.reason}"


@dataclass(frozen=True, slots=True)
class Write:
    verb: Literal["create", "update", "patch", "delete"]
    kind: Kind
    name: str
    body: Object | None = None
    uid: str | None = None
    """The object that this is meant for. Another of the same name is left alone."""
    lane: Hashable = None
    """Shared by creates that would fail for the same reason. After one is refused, the rest are not tried."""
    needs: tuple[Key, ...] = ()
    """It is skipped if an earlier write to one of these failed."""
    companion: Companion | None = None
    """The companion that it creates or repairs."""
    may_exist: bool = False
    """Its kind cannot be listed, so this create is also done if the object is there already."""

    @property
    def key(self) -> Key:
        return self.kind, self.name

    @property
    def stops_pod(self) -> bool:
        """It deletes a pod, or changes its images."""
        return self.kind == POD and self.verb in ("delete", "update")

    def __str__(self) -> str:
        return f"{self.verb} {self.kind.kind} {self.name}"


class Draining(NamedTuple):
    """A unit that is draining, and how long that takes."""

    decision: Decision
    seconds: float
    hook_seconds: float
    """The most that its drain hooks may add."""


class Hold(NamedTuple):
    """Something that a plugin keeps from happening. It is no trouble, and shows in a condition of its own."""

    condition: str
    reason: str
    role: str
    message: str
    is_lasting: bool = False
    """Like a partition's hold, it is not expected to end by itself, so nothing is waiting for that."""


class Rebuild(NamedTuple):
    cause: str
    pods: Sequence[str]
    """The names of those that it has to delete."""


class Failure(NamedTuple):
    """A pod that is failing, or has just been found lost. The fields are those of `PastFailure`."""

    at: int
    pod_name: str
    pod: PodView | None
    cause: Trouble
    rebuilds: int
    next_try: int | None


class HookCall(NamedTuple):
    """Its outcome comes back in a later snapshot, under its id."""

    id: CallId
    subject: str
    call: BlockingCall
    deadline: float | None = None
    """Takes the place of the usual time limit."""


class DryRun(NamedTuple):
    """Pods that the API server must accept before a rollout deletes anything."""

    key: Hashable
    pods: Sequence[Object]
    excuses: Sequence[str] = ()
    """In lower case: parts of refusals that say nothing against the pods."""


@dataclass(slots=True)
class Effects:
    """What a step has to say besides its result. Each step fills one of its own, and they are added up."""

    now: float
    wake_at: float | None = None
    """When to plan again even if nothing changes."""
    decisions: list[Decision] = field(default_factory=list)
    draining: list[Draining] = field(default_factory=list)
    troubles: list[Trouble] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    hook_errors: list[HookError] = field(default_factory=list, compare=False)
    """Worth another try after a back-off."""
    calls: list[HookCall] = field(default_factory=list)
    """Every call that is wanted now, whether or not it has been started."""
    awaited: list[CallId] = field(default_factory=list)
    """The calls whose outcomes the next snapshot needs."""
    presumed_lost: list[str] = field(default_factory=list)
    """Pods that the cache lacks, and whose loss is about to be acted on. Ask the server first."""
    dead_pods: list[str] = field(default_factory=list)
    """Pods to delete by themselves, without their unit."""
    evidence: list[Event] = field(default_factory=list)
    """To be recorded before the pods that they describe are deleted."""
    events: list[Event] = field(default_factory=list)
    rebuilds: list[Rebuild] = field(default_factory=list)
    """Those that begin."""
    failures: list[Failure] = field(default_factory=list)
    failed_on: list[FailedOn] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.wake_at is not None or any(getattr(self, name) for name in _LISTS)

    def add(self, *others: "Effects") -> "Effects":
        for other in others:
            if other.wake_at is not None:
                self.wake(other.wake_at)
            for name in _LISTS:
                getattr(self, name).extend(getattr(other, name))
        return self

    def wake(self, moment: float) -> None:
        self.wake_at = moment if self.wake_at is None else min(moment, self.wake_at)

    def waits_until(self, moment: float) -> bool:
        """Whether that moment is still to come. If so, a new plan is made then."""
        if moment > self.now:
            self.wake(moment)
        return moment > self.now

    def hook_failed(self, *errors: HookError) -> None:
        self.troubles += [Trouble(error.reason, str(error)) for error in errors]
        self.hook_errors += errors


_LISTS = [each.name for each in fields(Effects) if each.default_factory is list]
