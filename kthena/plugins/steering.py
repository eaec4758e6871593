"""What the rollout hooks take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from kthena.plugins.results import Condition

Request: TypeAlias = Literal["promote", "abort", "retry"]


@dataclass(frozen=True)
class Check:
    """One plugin's verdict on a revision. `None` is undecided."""

    passed: bool | None
    message: str = ""
    """Why it has failed or is undecided. The user sees it."""


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Where a rollout stands. The groups and the update revision are in the context."""

    replicas: int
    """The groups to place: `spec.replicas`, less those that the partition protects."""
    revisions: tuple[str, ...]
    """The revisions that groups can be made from, newest first."""
    outdated: frozenset[str]
    """The running revisions whose pods are known to differ from the update revision's. Others need no replacing."""
    current_revision: str
    """What the groups that are behind are on, or else the update revision."""
    paused: bool
    """The user paused it, and the core only moves toward `replicas`. Or the API server refuses the new pods, and the
    core also lets a step back out of the update revision."""
    request: Request | None
    """What `kthena rollout promote|abort|retry` asked for. It is passed until a step has been stored."""
    state: Mapping[str, Any]
    """The `state` of this plugin's last step. Empty at first, and if the controller's record was lost."""
    conditions: tuple[Condition, ...]
    """The status's conditions, if they are about this update revision. They outlive a lost record."""
    checks: tuple[Check, ...]
    """One for each `check_rollout` plugin in the chain, for the last step's `check`. Undecided until it answers."""
    now: float
    """Seconds since the epoch."""
    undo: bool = False
    """`kthena rollout undo` has put the update revision in the spec. It is passed until a step has been stored."""
    parked_revision: str = ""
    """After a stop or a scale to zero, and until the groups are back: the revision that most of them were on."""
    kept_outdated: frozenset[str] = frozenset()
    """As `outdated`, but of `parked_revision` and the last step's `keep`, which no group need be running."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """What a rollout should do now."""

    counts: Mapping[str, int] | None = None
    """Unprotected groups for each revision, not counting those that are leaving; a revision left out gets none.

    Groups are added at once, so wait for those that are leaving if they hold what the new ones need. `None` leaves
    scaling and rolling to the core.
    """
    making_room_for: str | None = None
    """The revision that is to take the place of the groups which these counts remove. Where `update_in_place` allows
    it, such a group is not removed, and counts for that revision once its images are changed."""
    drain_seconds: float | None = None
    """Takes the place of the routes' `Drain.seconds`, if set."""
    max_unavailable: int = 0
    """How many groups may be missing while the ModelServing still counts as Ready."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """JSON that is stored in the cluster before the step is acted on. Every change to it is a write."""
    keep: Sequence[str] = ()
    """Revisions to keep although no group runs them."""
    check: str | None = None
    """Asks the chain's `check_rollout` hooks for verdicts. A new value discards the old verdicts."""
    accepts: Sequence[str] = get_args(Request)
    """The requests that would do something now. `kthena rollout` refuses the others."""
    wake_at: float | None = None
    """When to be called again even if nothing changes."""
    summary: str = ""
    """The present stage in one line. `kthena rollout status` shows it, and `kthena diff` lists each one once."""
    deadline: float | None = None
    """When the present wait runs out, for `kthena rollout status`."""
    conditions: Sequence[Condition] = ()
    """Added to the status. One that is False means that the rollout has failed, and is a Warning event too. One
    that is Unknown says what it waits for."""
