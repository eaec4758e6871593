"""What a route and a picker tell each other, so that either can be replaced without the other knowing.

A *route* brings requests to the ModelServing. A *picker* chooses a pod for each, behind a *backend*: an object, such as
a pool, that a route can refer to by kind and name.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from kthena.k8s.kinds import Kind


@dataclass(frozen=True, kw_only=True)
class Route:
    port: int | None = None
    """The entry pods' port, if the route's config sets one."""
    backends: Collection[str] = ()
    """The names of the backends that the route in the cluster refers to now. A picker keeps these running."""
    by_revision: bool = True
    """It can weigh a backend for each revision. If not, a picker offers only the one over all revisions."""
    plugin: str = ""
    """The name of the plugin that answered, for messages. The core fills it in."""


@dataclass(frozen=True, kw_only=True)
class Drain:
    """What a route needs before a pod that it sends requests to is stopped."""

    seconds: float = 10
    """From when the pod has lost its serving label: time for the gateway to notice, and for short answers to end."""
    waiting: str | None = None
    """What the route waits for, such as a gateway that has yet to accept new weights. Until then, or for 30 s at most,
    the pod keeps its label and the clock does not start."""
    listed: Collection[str] = ()
    """The names of the pods that its backends still list. For these the clock starts later, by 30 s at most."""


@dataclass(frozen=True, kw_only=True)
class Picker:
    port: int
    """The entry pods' port, which references to the backends also carry."""
    role: str | None = None
    """The only role that can answer a request which bypasses the picker. `None` when any can."""
    kinds: Sequence[Kind] = ()
    """The kinds under which each backend is offered, the preferred one first. Empty when the cluster serves none."""
    backends: Mapping[str | None, str] = field(default_factory=dict)
    """Each backend's name, by the revision whose pods it reaches. `None` stands for all revisions."""
    unavailable: Collection[str] = ()
    """The revisions whose backend cannot pick at the moment. A route does not start to use those."""
    external: bool = False
    """The backends are not the plugin's companions, so a route cannot read them and takes them to exist."""
