"""What the hooks about roles take and return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class RoleState:
    """One role's replicas, over all groups."""

    desired: int
    """How many there should be: the spec's in each group, or the answer to `role_replicas` within the core's bounds."""
    replicas: int
    """How many there are, ready or not, without those that are leaving."""
    changed: bool
    """The present rollout replaces its pods, or has done so."""
    unprotected: int
    """`desired` and those that a scale-down has yet to remove, less those that partitions keep on their revisions, and
    those of a scale-up, of the role or of the groups, that have no node yet."""
    updated: int
    """The unprotected ones that are up to date and available."""


@dataclass(frozen=True, kw_only=True)
class Start:
    """Where a group stands when one of its pods is due to be made."""

    roles_down: frozenset[str]
    """The roles that the group should have, and of which no replica serves."""
    entry: Literal["Absent", "Pending", "Running", "Ready"]
    """The entry pod of the same role replica."""


@dataclass(frozen=True, kw_only=True)
class Pace:
    """Limits on a role rollout over all groups, on top of each role's budget in each group."""

    max_unavailable_groups: int | None = None
    """How many groups may lack a replica at once, for whatever reason."""
    most_updated: Mapping[str, int] = field(default_factory=dict)
    """For a role, how many unprotected replicas may be up to date or on their way there, surge replicas included."""
    waiting: Mapping[str, str] = field(default_factory=dict)
    """For the status: what each of those roles waits for once it is at its limit."""
