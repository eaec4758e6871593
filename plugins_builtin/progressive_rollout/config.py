from typing import Literal

from pydantic import Field

from kthena import ConfigModel, Live

# A year. It keeps every deadline a time that can be stored and printed.
_MAX_SECONDS = 365 * 24 * 3600


class Config(ConfigModel):
    step_percent: Live[int] = Field(10, ge=1, le=100, strict=True)
    """The share of the groups that one stage moves. It rounds down, to at least one group."""
    strategy: Live[Literal["availability", "resourceUtil"]] = "availability"
    """`availability` grows, then shrinks. `resourceUtil` shrinks, waits until those pods are gone, then grows."""
    pause_seconds: Live[float] = Field(0, ge=0, le=_MAX_SECONDS, strict=True)
    """How long a finished stage must stay healthy before the next."""
    drain_seconds: Live[float | None] = Field(None, ge=0, le=_MAX_SECONDS, strict=True)
    """Takes the place of the route plugin's `drainSeconds`, if set."""
    stage_timeout_seconds: Live[float] = Field(1800, gt=0, le=_MAX_SECONDS, strict=True)
    """A stage that is not ready by then has failed."""
    on_timeout: Live[Literal["Rollback", "Hold"]] = "Rollback"
    """What follows when a stage times out or fails a check."""
