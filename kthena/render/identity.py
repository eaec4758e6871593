"""Whether two revisions make the same pods. Both sides are parsed by the plugin classes installed now."""

from collections.abc import Collection, Sequence

from kthena.api.models import PluginEntry
from kthena.k8s.objects import digest
from kthena.plugins.base import live_fields
from kthena.plugins.builder import ChainBuilder
from kthena.plugins.links import Link
from kthena.render.revision import RevisionData

PluginMeaning = tuple[str, bytes]


def shaping_links(data: RevisionData, builder: ChainBuilder) -> list[Link]:
    """The stored entries that shape pods, including those that no longer parse."""
    return [link for link in map(builder.link, data.plugins) if _shapes(link, data)]


def _shapes(link: Link, data: RevisionData) -> bool:
    return link.installed.shapes_pods if link.installed.plugin else link.name in data.shaped_by


def applied_plugins(
    data: RevisionData, role: str, builder: ChainBuilder, ignoring: Collection[str] = ()
) -> list[list[PluginMeaning]]:
    """The plugins that shape the role's entry pod, its workers and its gang, each in order."""
    links = [link for link in builder.with_defaults(shaping_links(data, builder)) if link.name not in ignoring]

    def applying(hook: str, entry: bool | None) -> list[PluginMeaning]:
        return [link.meaning for link in links if link.implements(hook) and link.scope.covers(role, entry=entry)]

    workers = applying("on_pod_create", False) if data.roles[role].worker_replicas else []
    return [applying("on_pod_create", True), workers, applying("podgroup_strategy", None)]


def same_role(left: RevisionData, right: RevisionData, role: str, builder: ChainBuilder) -> bool | None:
    """`None` when only an entry that no longer parses could tell them apart."""
    if role not in left.shapes or left.shapes[role] != right.shapes.get(role):
        return False
    unparsed = {
        link.name
        for data in (left, right)
        for link in shaping_links(data, builder)
        if link.plugin is None and link.scope.covers(role)
    }
    if applied_plugins(left, role, builder, unparsed) != applied_plugins(right, role, builder, unparsed):
        return False
    return None if unparsed else True


def same_revision(left: RevisionData, right: RevisionData, builder: ChainBuilder) -> bool:
    # A worker template with no workers changes no pod, but plugins see it: it decides whether there is a Service.
    return left.roles.keys() == right.roles.keys() and all(
        same_role(left, right, name, builder)
        and (role.worker_template is None) == (right.roles[name].worker_template is None)
        for name, role in left.roles.items()
    )


def role_hash(data: RevisionData, role: str) -> str:
    """A label that tells people one role's templates apart. Nothing is decided by it."""
    (shape,) = (each for each in data.json["data"] if each["name"] == role)
    plugins = [
        entry.to_json()
        for entry in data.plugins
        if entry.name in data.shaped_by and (entry.scope is None or entry.scope.covers(role))
    ]
    return digest([shape, data.scheduler_name, plugins])[:10]


def links_for(data: RevisionData, live: Sequence[Link], builder: ChainBuilder, *, live_is_valid: bool) -> list[Link]:
    """The chain that a unit on this revision runs: what shapes pods as stored, and everything else live."""
    own = shaping_links(data, builder)
    # A default that the revision does not list takes live fields too, once the live chain lists it.
    defaults = [link for link in builder.with_defaults(own)[len(own) :] if link.installed.shapes_pods]
    stored = _with_live_fields([*own, *defaults], live, builder)
    links = []
    for link in live:
        if link.installed.shapes_pods:
            # The stored entries take the live ones' places, so that they keep their order among the rest.
            links += stored[:1]
            del stored[:1]
        elif link.plugin is not None:
            links.append(link)
    links += stored
    if not live_is_valid:
        working = {link.name for link in links}
        links += [link for link in map(builder.link, data.plugins) if link.plugin and link.name not in working]
    return links


def _with_live_fields(stored: Sequence[Link], live: Sequence[Link], builder: ChainBuilder) -> list[Link]:
    unmatched = list(live)
    links = []
    for link in stored:
        counterpart = next((other for other in unmatched if other.name == link.name), None)
        if counterpart is not None:
            unmatched.remove(counterpart)
        if counterpart is None or counterpart.plugin is None or not isinstance(link.entry.config or {}, dict):
            links.append(link)
            continue
        keys = live_fields(type(counterpart.plugin)).values()
        config = {key: value for key, value in (link.entry.config or {}).items() if key not in keys}
        config |= {key: value for key, value in (counterpart.entry.config or {}).items() if key in keys}
        merged = builder.link(PluginEntry(name=link.name, config=config or None, scope=link.entry.scope))
        links.append(merged if merged.plugin else link)
    return links
