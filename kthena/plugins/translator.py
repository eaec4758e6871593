"""A plugin that turns another kind into ModelServings, and every call to its hooks. It is in no chain for that."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from pydantic import BaseModel, ValidationError

from kthena.api.models import PluginEntry
from kthena.api.names import MODEL_SERVING
from kthena.api.problems import Problem, UserError, model_problems, suggest
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, clone, without_nulls
from kthena.plugins import checks
from kthena.plugins.instance import PluginInstance, instantiate
from kthena.plugins.registry import Registry
from kthena.plugins.translation import SourceStatus, Translation


class BadSourceError(UserError):
    def __init__(self, problems: list[Problem]) -> None:
        super().__init__("; ".join(map(str, problems)))
        self.problems = problems


@dataclass(frozen=True)
class Translator:
    kind: Kind
    instance: PluginInstance

    def takes(self, obj: Object) -> bool:
        return (obj.get("apiVersion"), obj.get("kind")) == (self.kind.api_version, self.kind.kind)

    def translate(self, source: Object, *, live: bool = False, current: Object | None = None) -> Translation:
        """Raises `BadSourceError`, or `HookError`."""
        arguments = {"source": without_nulls(source), "live": live, "current": clone(current)}
        with self.instance.guard("translate"):
            try:
                return checks.translation(self.instance.start("translate", **arguments))
            except ValidationError as error:
                problems = model_problems(error, BaseModel)
        raise BadSourceError(problems)

    def status(self, source: Object, serving: Object) -> SourceStatus:
        if not self.instance.implements("translate_status"):
            return SourceStatus()
        arguments = {"source": clone(source), "serving": clone(serving)}
        return self.instance.call("translate_status", checks.source_status, **arguments)

    def redirect(self, obj: Object, names: Collection[str]) -> list[Problem]:
        """Edits `obj`, and says what it has changed or could not."""
        if not self.instance.implements("translate_references"):
            return []
        return self.instance.call("translate_references", checks.problems, obj=obj, names=frozenset(names))


def manifest(source: Object, translation: Translation) -> Object:
    metadata = {key: source["metadata"][key] for key in ("name", "namespace") if source["metadata"].get(key)}
    written = {"labels": dict(translation.labels), "annotations": dict(translation.annotations)}
    return {
        "apiVersion": MODEL_SERVING.api_version,
        "kind": MODEL_SERVING.kind,
        "metadata": metadata | {key: value for key, value in written.items() if value},
        "spec": translation.spec,
    }


def in_source(problem: Problem, translation: Translation) -> Problem:
    """A problem of the ModelServing, at its place in the source where that is known."""
    for ours in sorted(translation.origins, key=len, reverse=True):
        if problem.path == ours or problem.path.startswith((f"{ours}.", f"{ours}[")):
            return replace(problem, path=translation.origins[ours] + problem.path.removeprefix(ours))
    if problem.path.startswith("metadata"):
        return problem
    return replace(problem, path="", message=f"in the ModelServing, {problem}")


def translating(registry: Registry) -> dict[str, Kind]:
    """The plugins that can translate, each with its kind."""
    able = (each for each in registry.all() if "translate" in each.hooks)
    return {each.name: kind for each in able if (kind := each.declarations.translates)}


def translators(registry: Registry, names: Iterable[str]) -> list[Translator]:
    found: dict[str, Translator] = {}
    for name in dict.fromkeys(names):
        installed = registry.get(name)
        kind = installed.declarations.translates
        if installed.error and name in registry.names:
            raise UserError(f"--translate: {installed.error}")
        if kind is None or "translate" not in installed.hooks:
            raise UserError(f"--translate: no plugin {name!r} translates a kind" + suggest(name, translating(registry)))
        instance = instantiate(PluginEntry(name=name), installed)
        if instance.problems:
            raise UserError(f"plugin {name!r} translates, so it must need no config: {instance.problems[0]}")
        if other := found.get(kind.resource):
            both = f"plugins {other.instance.name!r} and {name!r} both translate {kind.resource}"
            raise UserError(f"{both}; choose one with --translate")
        found[kind.resource] = Translator(kind, instance)
    return list(found.values())
