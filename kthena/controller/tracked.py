"""What is kept in memory for one ModelServing. Losing it costs time, and breaks no budget."""

from collections import Counter
from dataclasses import dataclass, field

from kthena.controller.brake import Brake
from kthena.controller.dry_runs import DryRunner
from kthena.controller.expectations import Expectations
from kthena.controller.notifier import Notifier
from kthena.controller.world import CachedWorld
from kthena.plan.cache import Cache
from kthena.plan.status.gauges import Gauges
from kthena.state.objects import ObjectView
from kthena.state.snapshot import Outcomes


@dataclass(slots=True)
class Tracked:
    """It lasts as long as the uid."""

    uid: str
    world: CachedWorld
    cache: Cache
    outcomes: Outcomes
    expectations: Expectations
    dry_runner: DryRunner
    notifier: Notifier
    brake: Brake = field(default_factory=Brake)
    ahead: ObjectView | None = None
    """The object as the server last gave it to us, while the cache is behind that."""
    status_due: float | None = None
    logged: set[str] = field(default_factory=set)
    gauges: Gauges = field(default_factory=Gauges)
    conditions: tuple[tuple[str, str], ...] = ()
    """Each type with its status, for the metrics."""
    rebuilds: Counter[str] = field(default_factory=Counter)
