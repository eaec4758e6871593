"""What the hooks about nodes take."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NodeFailure:
    """A pod of this ModelServing that failed on a node, and cost a rebuild or a stand-in."""

    node: str
    role: str
    reason: str
    """Such as `ContainerFailed`, `OOMKilled`, `Evicted` or `StuckTerminating`."""
    seconds_ago: float
