"""What hooks take and return."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

Pod: TypeAlias = dict[str, Any]
"""A pod's JSON."""

PodMetadata: TypeAlias = Mapping[str, str] | Callable[[Pod], Mapping[str, str]]
Parent: TypeAlias = Literal["Ready", "WorkloadsReady", "RouterReady"]

# The API server refuses a whole status for one name that does not fit.
CONDITION_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_]{0,127})")


@dataclass(frozen=True, kw_only=True)
class Gang:
    """How a group's pods are scheduled together.

    The labels and annotations are the same for every pod, or a function that gives one pod's.
    """

    objects: Sequence[dict[str, Any]] = ()
    """Companions of the group that exist before its pods."""
    pod_labels: PodMetadata | None = None
    pod_annotations: PodMetadata | None = None


class Event(NamedTuple):
    """A Kubernetes event about the ModelServing."""

    type: Literal["Normal", "Warning"]
    reason: str
    message: str


@dataclass(frozen=True)
class Condition:
    """A condition of the ModelServing. A `status` of `None` is Unknown."""

    type: str
    status: bool | None
    reason: str = "Ready"
    message: str = ""
    parent: Parent | None = None
    """The condition that it rolls up into. With none it only informs."""
    grace_seconds: float = field(default=0, kw_only=True)
    """If the status shows it as True, it stays so for this long, with the new reason and message. For a short wait
    that is expected. The time counts from the first of an unbroken run of such answers."""

    def __post_init__(self) -> None:
        if not CONDITION_NAME.fullmatch(self.type):
            raise ValueError(f"a condition's type must be one CamelCase word, not {self.type!r}")
        if not isinstance(self.status, bool | None):
            raise TypeError(f"a condition's status must be True, False or None, not {self.status!r}")
        if not isinstance(self.grace_seconds, int | float) or not 0 <= self.grace_seconds < math.inf:
            raise ValueError(f"a condition's grace_seconds must be a number from 0 up, not {self.grace_seconds!r}")
        if self.parent not in (None, *get_args(Parent)):
            raise ValueError(f"a condition's parent must be one of {', '.join(get_args(Parent))}, not {self.parent!r}")
