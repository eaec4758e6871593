"""The plugins that answer `simulate_status` when none in the chain does. They are in no chain, and run only offline."""

from functools import cache

from importlib_metadata import entry_points

from kthena.api.models import PluginEntry
from kthena.plugins.chain import Chain
from kthena.plugins.instance import instantiate
from kthena.plugins.registry import Registry

ENTRY_POINT_GROUP = "kthena.fallback_statuses"


@cache
def fallback_chain() -> Chain:
    targets = {point.name: point.load() for point in entry_points(group=ENTRY_POINT_GROUP)}
    registry = Registry(targets, defaults=())
    return Chain([instantiate(PluginEntry(name=name), registry.get(name)) for name in sorted(targets)])
