"""Whether two revisions make the same pods. Both sides are parsed by the plugin classes installed now."""

from collections.abc import Collection, Sequence
from enum import IntEnum

from kthena.api.models import PluginEntry
from kthena.plugins.base import live_fields
from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.instance import PluginInstance
from kthena.revisions.stored import RevisionData

PluginMeaning = tuple[str, bytes]


class Comparison(IntEnum):
    """What it takes to bring a role's pods from one revision to another. Of several, the greatest counts."""

    SAME = 0
    UNKNOWN = 1
    """A revision or one of its plugins cannot be read, and nothing else tells the two apart."""
    REPLACE = 2


def shaping_instances(data: RevisionData, builder: ChainBuilder) -> list[PluginInstance]:
    """The stored entries that shape pods, including those that no longer parse."""
    return [instance for instance in map(builder.instance, data.plugins) if _shapes(instance, data)]


def _shapes(instance: PluginInstance, data: RevisionData) -> bool:
    return instance.installed.shapes_pods if instance.installed.plugin else instance.name in data.shaped_by


def applied_plugins(
    data: RevisionData, role: str, builder: ChainBuilder, ignoring: Collection[str] = ()
) -> list[list[PluginMeaning]]:
    """The plugins that shape the role's entry pod, its workers and its gang, each in order."""
    instances = [
        instance
        for instance in builder.with_defaults(shaping_instances(data, builder))
        if instance.name not in ignoring
    ]

    def applying(hook: str, entry: bool | None) -> list[PluginMeaning]:
        return [
            instance.meaning
            for instance in instances
            if instance.implements(hook) and instance.scope.covers(role, entry=entry)
        ]

    workers = applying("on_pod_create", False) if data.roles[role].worker_replicas else []
    return [applying("on_pod_create", True), workers, applying("podgroup_strategy", None)]


def compare_role(left: RevisionData, right: RevisionData, role: str, builder: ChainBuilder) -> Comparison:
    """By what is written: the role's templates, and the plugins that shape its pods."""
    if role not in left.shapes or left.shapes[role] != right.shapes.get(role):
        return Comparison.REPLACE
    unparsed = {
        instance.name
        for data in (left, right)
        for instance in shaping_instances(data, builder)
        if instance.plugin is None and instance.scope.covers(role)
    }
    if applied_plugins(left, role, builder, unparsed) != applied_plugins(right, role, builder, unparsed):
        return Comparison.REPLACE
    return Comparison.UNKNOWN if unparsed else Comparison.SAME


def same_revision(left: RevisionData, right: RevisionData, builder: ChainBuilder) -> bool:
    # A worker template with no workers changes no pod, but plugins see it: it decides whether there is a Service.
    return left.roles.keys() == right.roles.keys() and all(
        compare_role(left, right, name, builder) is Comparison.SAME
        and (role.worker_template is None) == (right.roles[name].worker_template is None)
        for name, role in left.roles.items()
    )


def instances_for(data: RevisionData, live: Sequence[PluginInstance], builder: ChainBuilder) -> list[PluginInstance]:
    """The chain that a unit on this revision runs: what shapes pods as stored, and everything else live."""
    own = shaping_instances(data, builder)
    # A default that the revision does not list takes live fields too, once the live chain lists it.
    defaults = [instance for instance in builder.with_defaults(own)[len(own) :] if instance.installed.shapes_pods]
    stored = _with_live_fields([*own, *defaults], live, builder)
    instances = []
    for instance in live:
        if instance.installed.shapes_pods:
            # The stored entries take the live ones' places, so that they keep their order among the rest.
            instances += stored[:1]
            del stored[:1]
        elif instance.plugin is not None:
            instances.append(instance)
    return instances + stored


def _with_live_fields(
    stored: Sequence[PluginInstance], live: Sequence[PluginInstance], builder: ChainBuilder
) -> list[PluginInstance]:
    instances = []
    for instance, counterpart in zip(stored, _counterparts(stored, live), strict=True):
        if counterpart is None or counterpart.plugin is None or not isinstance(instance.entry.config or {}, dict):
            instances.append(instance)
            continue
        keys = live_fields(type(counterpart.plugin)).values()
        config = {key: value for key, value in (instance.entry.config or {}).items() if key not in keys}
        config |= {key: value for key, value in (counterpart.entry.config or {}).items() if key in keys}
        if instance.plugin is not None and instance.meaning == counterpart.meaning:
            # They make the same pods, so the fields that a plugin leaves out of its dump are taken live too.
            config = counterpart.entry.config
        merged = builder.instance(PluginEntry(name=instance.name, config=config or None, scope=instance.entry.scope))
        instances.append(merged if merged.plugin else instance)
    return instances


def _counterparts(stored: Sequence[PluginInstance], live: Sequence[PluginInstance]) -> list[PluginInstance | None]:
    """For each stored entry a live one of its name: that with the same scope, or else the next that is left."""
    unmatched, found = list(live), list[PluginInstance | None]([None] * len(stored))
    for any_scope in (False, True):
        for index, instance in enumerate(stored):
            alike = (x for x in unmatched if x.name == instance.name and (any_scope or x.scope == instance.scope))
            if found[index] is None and (other := next(alike, None)):
                found[index] = other
                unmatched.remove(other)
    return found
