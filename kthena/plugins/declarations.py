"""The class attributes that were added to `Plugin` after its first release.

An older plugin may use one of these names for a field or a helper of its own, so the core never reads them directly.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from kthena.k8s.kinds import CRD, Kind
from kthena.k8s.objects import Object
from kthena.plugins.base import Plugin


class Declarations(NamedTuple):
    """With their defaults. `Plugin` says what each means."""

    derived: tuple[Kind, ...] = ()
    replaceable: tuple[Kind, ...] = ()
    crds: tuple[Object, ...] = ()
    translates: Kind | None = None
    listed_once: bool | str = False
    takes_no_scope: bool | str = False
    takes_no_roles: bool | str = False
    takes_no_target: bool | str = False

    def brings(self, kind: Kind) -> bool:
        return any(each["metadata"]["name"] == kind.resource for each in self.crds)


@cache
def declarations(plugin: type[Plugin]) -> Declarations:
    return Declarations(**{name: value for name, value, wanted in _written(plugin) if wanted is None})


def ignored_declarations(plugin: type[Plugin]) -> list[str]:
    ignored = [f"{name} declares nothing, as it is not {wanted}" for name, _, wanted in _written(plugin) if wanted]
    unwritten = [kind for kind in declarations(plugin).replaceable if kind not in plugin.writes]
    return ignored + [f"replaceable has {kind.resource}, which is not in writes" for kind in unwritten]


def _written(plugin: type[Plugin]) -> Iterator[tuple[str, Any, str | None]]:
    """Each name that the class uses, its value, and what that should be if it is no declaration."""
    for name, default in Declarations()._asdict().items():
        value = None if name in plugin.model_fields else inspect.getattr_static(plugin, name, default)
        if name == "crds":
            fits = isinstance(value, tuple) and all(_defines(item, plugin.writes) for item in value)
            yield name, value, None if fits else "a class-level tuple of CRDs, as dicts, of kinds in writes"
        elif name == "translates":
            fits = value is None and name not in plugin.model_fields
            fits |= isinstance(value, Kind) and value.namespaced
            yield name, value, None if fits else "a class-level kthena.Kind that is namespaced"
        elif isinstance(default, tuple):
            fits = isinstance(value, tuple) and all(isinstance(item, Kind) for item in value)
            yield name, value, None if fits else "a class-level tuple of kthena.Kind"
        else:
            yield name, value, None if isinstance(value, bool | str) else "a class-level bool or str"


def _defines(item: object, kinds: tuple[Kind, ...]) -> bool:
    if not (isinstance(item, dict) and item.get("kind") == CRD.kind and isinstance(item.get("metadata"), dict)):
        return False
    return item["metadata"].get("name") in [kind.resource for kind in kinds]
