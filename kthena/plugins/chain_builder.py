"""Builds one ModelServing's chains. A config is parsed once, and kept for as long as something uses it."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

from kthena.api.models import ModelServing, PluginEntry, PluginScope
from kthena.api.problems import Problem, suggest
from kthena.k8s.objects import canonical, without_nulls
from kthena.plugins.chain import Chain, expand_chain
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import Context
from kthena.plugins.instance import HookError, PluginInstance, instantiate
from kthena.plugins.registry import Registry

# Real chains have under a dozen. Each entry costs time for every pod.
MAX_ENTRIES = 64

_Instances = WeakValueDictionary[bytes, PluginInstance]
# Most ModelServings run the defaults alone, and share one chain. An instance that has config or state is never shared.
_shared: WeakKeyDictionary[Registry, _Instances] = WeakKeyDictionary()
_chains: WeakValueDictionary[tuple[PluginInstance, ...], Chain] = WeakValueDictionary()


@dataclass(frozen=True)
class ListedChain:
    """`spec.plugins`, expanded and parsed."""

    instances: tuple[PluginInstance, ...]
    """What a revision stores."""
    expanders: tuple[PluginInstance, ...]
    paths: dict[PluginInstance, str]
    """Where in the manifest each instance comes from."""
    problems: list[Problem]


class ChainBuilder:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self._own = _Instances()
        self._shared = _shared.setdefault(registry, _Instances())

    def instance(self, entry: PluginEntry) -> PluginInstance:
        written = canonical(without_nulls(entry.to_json()))
        if found := self._own.get(written) or self._shared.get(written):
            return found
        made = instantiate(PluginEntry.model_validate_json(written), self.registry.get(entry.name))
        return (self._own if entry.config or made.has_state else self._shared).setdefault(written, made)

    def with_state(self) -> list[PluginInstance]:
        """The instances in use that would forget something if they were made again."""
        return [instance for instance in self._own.values() if instance.has_state]

    def with_defaults(self, instances: Sequence[PluginInstance]) -> tuple[PluginInstance, ...]:
        listed = {instance.name for instance in instances}
        return (
            *instances,
            *(self.instance(PluginEntry(name=name)) for name in self.registry.defaults if name not in listed),
        )

    def chain(self, instances: Sequence[PluginInstance]) -> Chain:
        key = self.with_defaults(instances)
        return _chains.get(key) or _chains.setdefault(key, Chain(key))

    def listed(self, serving: ModelServing, cluster: Cluster) -> ListedChain:
        """Expands the live spec's chain, and finds what is wrong with it."""
        if len(serving.spec.plugins) > MAX_ENTRIES:
            return self._too_long("has", len(serving.spec.plugins))
        ctx = Context(model_serving=serving, cluster=cluster, plugins={}, scope=PluginScope())
        instances: list[PluginInstance] = []
        expanders: list[PluginInstance] = []
        paths: dict[PluginInstance, str] = {}
        problems: list[Problem] = []
        failed = False
        written = [self.instance(entry) for entry in serving.spec.plugins]
        for index, instance in reversed(list(enumerate(written))):
            path = f"spec.plugins[{index}]"
            paths[instance] = path
            problems[:0] = _unknown_roles(instance, path, serving)
            if "expand_chain" not in instance.installed.hooks:
                instances.insert(0, instance)
                continue
            if instance.installed.declarations.listed_once and instance in written[:index]:
                continue
            expanders.insert(0, instance)
            if instance.plugin is None:
                instances, failed = [], True
                continue
            try:
                rest = expand_chain(instance, [each.entry for each in instances], ctx)
            except HookError as error:
                problems.append(Problem(path, str(error)))
                rest, failed = None, True
            if rest is not None and len(rest) > MAX_ENTRIES:
                return self._too_long("expands to", len(rest))
            # After a failed expansion the later entries are dropped. They may be partial overrides of a preset's
            # entries, and checking them alone would report problems that are not there.
            instances = [] if failed else instances if rest is None else [self.instance(each) for each in rest]
            for each in instances:
                paths.setdefault(each, f"{path}({each.name})")
                if each.implements("expand_chain"):
                    problems.append(Problem(path, f"expands to {each.name!r}, which cannot be nested"))
        if len(instances) > MAX_ENTRIES:
            return self._too_long("expands to", len(instances))
        for instance in self.with_defaults([*expanders, *instances]):
            path = paths.setdefault(instance, _path_of_default(instance))
            problems += [Problem(f"{path}.{problem.path}", problem.message) for problem in instance.problems]
            if instance.name in self.registry.mandatory and (
                instance.scope.roles or (instance.scope.target or "All") != "All"
            ):
                message = f"the operator made {instance.name!r} mandatory, so it cannot have a scope"
                problems.append(Problem(f"{path}.scope", message))
        return ListedChain(tuple(instances), tuple(expanders), paths, problems)

    def _too_long(self, verb: str, count: int) -> ListedChain:
        problem = Problem("spec.plugins", f"{verb} {count:,} entries; the limit is {MAX_ENTRIES}")
        return ListedChain((), (), {each: _path_of_default(each) for each in self.with_defaults(())}, [problem])


def _path_of_default(instance: PluginInstance) -> str:
    return f"spec.plugins({instance.name}, a default)"


def _unknown_roles(instance: PluginInstance, path: str, serving: ModelServing) -> list[Problem]:
    """For entries as written only: a chain from elsewhere may name roles that this ModelServing lacks."""
    roles = [role.name for role in serving.spec.template.roles]
    return [
        Problem(f"{path}.scope.roles[{index}]", f"{role!r} names no role" + suggest(role, roles))
        for index, role in enumerate(instance.scope.roles)
        if role not in roles
    ]
