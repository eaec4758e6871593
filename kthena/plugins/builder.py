"""Builds one ModelServing's chains, and keeps them: a config is parsed once, not once for each pod or pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from kthena.api.models import ModelServing, PluginEntry, PluginScope
from kthena.api.problems import Problem, suggest
from kthena.k8s.objects import canonical, without_nulls
from kthena.plugins import checks
from kthena.plugins.chain import Chain
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import Context
from kthena.plugins.links import HookError, Link, parse_link
from kthena.plugins.registry import Registry

# Far more than the revisions that are in use at once.
_KEPT = 256


@dataclass(frozen=True)
class ListedChain:
    """`spec.plugins`, expanded and parsed."""

    links: tuple[Link, ...]
    """What a revision stores."""
    expanders: tuple[Link, ...]
    paths: dict[Link, str]
    """Where in the manifest each link comes from."""
    problems: list[Problem]


class ChainBuilder:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._link = lru_cache(_KEPT)(self._parse)
        self._chain = lru_cache(_KEPT)(Chain)

    def link(self, entry: PluginEntry) -> Link:
        return self._link(canonical(without_nulls(entry.to_json())))

    def _parse(self, written: bytes) -> Link:
        entry = PluginEntry.model_validate_json(written)
        return parse_link(entry, self.registry.get(entry.name))

    def with_defaults(self, links: Sequence[Link]) -> tuple[Link, ...]:
        listed = {link.name for link in links}
        return (*links, *(self.link(PluginEntry(name=name)) for name in self.registry.defaults if name not in listed))

    def chain(self, links: Sequence[Link]) -> Chain:
        return self._chain(self.with_defaults(links))

    def listed(self, serving: ModelServing, cluster: Cluster) -> ListedChain:
        """Expands the live spec's chain, and finds what is wrong with it."""
        ctx = Context(model_serving=serving, cluster=cluster, plugins={}, scope=PluginScope())
        links: list[Link] = []
        expanders: list[Link] = []
        paths: dict[Link, str] = {}
        problems: list[Problem] = []
        failed = False
        for index, entry in reversed(list(enumerate(serving.spec.plugins))):
            link, path = self.link(entry), f"spec.plugins[{index}]"
            paths[link] = path
            problems[:0] = _unknown_roles(link, path, serving)
            if "expand_chain" not in link.installed.hooks:
                links.insert(0, link)
                continue
            expanders.insert(0, link)
            if link.plugin is None:
                links, failed = [], True
                continue
            try:
                rest = link.call("expand_chain", checks.entries, rest=tuple(each.entry for each in links), ctx=ctx)
            except HookError as error:
                problems.append(Problem(path, str(error)))
                rest, failed = None, True
            # What follows a failed expansion may be mere overrides, which must not pass for whole entries.
            links = [] if failed else links if rest is None else [self.link(each) for each in rest]
            for each in links:
                paths.setdefault(each, f"{path}({each.name})")
                if each.implements("expand_chain"):
                    problems.append(Problem(path, f"expands to {each.name!r}, which cannot be nested"))
        for link in self.with_defaults([*expanders, *links]):
            path = paths.setdefault(link, f"spec.plugins({link.name}, a default)")
            problems += [Problem(f"{path}.{problem.path}", problem.message) for problem in link.problems]
            if link.name in self.registry.mandatory and (link.scope.roles or (link.scope.target or "All") != "All"):
                message = f"the operator made {link.name!r} mandatory, so it cannot have a scope"
                problems.append(Problem(f"{path}.scope", message))
        return ListedChain(tuple(links), tuple(expanders), paths, problems)


def _unknown_roles(link: Link, path: str, serving: ModelServing) -> list[Problem]:
    """For entries as written only: a chain from elsewhere may name roles that this ModelServing lacks."""
    roles = [role.name for role in serving.spec.template.roles]
    return [
        Problem(f"{path}.scope.roles[{index}]", f"{role!r} names no role" + suggest(role, roles))
        for index, role in enumerate(link.scope.roles)
        if role not in roles
    ]
