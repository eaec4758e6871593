"""What is kept in the cluster between passes. It is stored, so a later release must keep reading it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError


class Stopwatch(BaseModel):
    """Holds the time spent and not a deadline, so that an edited limit applies at once."""

    spent: float = 0
    since: float | None = None

    def run(self, running: bool, now: float) -> None:
        if running and self.since is None:
            self.since = now
        elif not running and self.since is not None:
            self.spent, self.since = self.spent + max(0, now - self.since), None

    def reaches(self, limit: float) -> float | None:
        """When it reads `limit`, if it is running."""
        return None if self.since is None else self.since + limit - self.spent


class Stage(BaseModel):
    number: int
    target: int
    out_of: int = Field(gt=0)
    """The goal revision gets `target` out of this many groups, and keeps that share when the replicas change."""
    replicas: int = 0
    """The replicas that it last worked toward, by which a halted stage tells a scale-down from its own surge."""
    created: int = 0
    """The most groups that it has asked for. Only more than that restart the clock, so flapping cannot."""
    size: int = 0
    """The pods in each of the goal's groups when it first saw one, by which it knows that a role has grown."""
    proven: int = 0
    """Once it has finished: the goal's groups that must stay available. Those of a scale-up join when ready."""
    cleared: bool = False
    """The checks have passed once, so the old groups may go."""
    promoted: bool = False
    standby: bool = False
    """It began with no group running, so if it takes all the groups, the stable revision starts beside them."""
    unready: Stopwatch = Field(default_factory=Stopwatch)
    healthy: Stopwatch = Field(default_factory=Stopwatch)
    checking: Stopwatch = Field(default_factory=Stopwatch)


class State(BaseModel):
    revision: str = ""
    """The update revision that the rest is about."""
    stable: str = ""
    """The last revision that was rolled out in full."""
    stable_never_served: bool = False
    """It is only what the groups were on when the first rollout began, and none of them has served."""
    abandoned: list[str] = Field(default_factory=list)
    """The last few revisions that the spec has had since `stable`."""
    undone: bool = False
    """`kthena rollout undo` has led to `revision`."""
    flees_stable: bool = False
    """That undo has no way back: `revision` is taken to be good, and `stable` may be what it flees."""
    stage: Stage | None = None
    failure: str = ""
    rolled_back: bool = False

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> "State":
        try:
            return cls.model_validate(stored)
        except ValidationError:
            return cls()
