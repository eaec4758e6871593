"""Lays the entries that follow a preset over the preset's own."""

from collections.abc import Iterator, Sequence
from typing import Any

from kthena import PluginEntry, PluginScope

# Lists whose items Kubernetes merges by a key. Any other list is replaced whole.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# An item of these has one source, so two of one name cannot be blended.
_ONE_SOURCE = ("env", "volumes")


def combine(preset: Sequence[PluginEntry], rest: Sequence[PluginEntry], roles: Sequence[str]) -> list[PluginEntry]:
    """The preset's entries in their order, with overrides applied, and then what overrode nothing."""
    chain, others = list(preset), []
    for later in rest:
        bases = [entry for entry in chain if _overrides(later, entry)]
        chain = [part for entry in chain for part in (_split(entry, later, roles) if entry in bases else [entry])]
        unmatched = [role for role in _scope(later).roles if not any(_scope(base).covers(role) for base in bases)]
        if not bases:
            others.append(later)
        elif unmatched:
            others.append(_for_roles(later, unmatched))
    return chain + others


def _scope(entry: PluginEntry) -> PluginScope:
    return entry.scope or PluginScope()


def _overrides(later: PluginEntry, base: PluginEntry) -> bool:
    return later.name == base.name and _scope(later).target in (None, "All", _scope(base).target)


def _split(base: PluginEntry, later: PluginEntry, roles: Sequence[str]) -> Iterator[PluginEntry]:
    """An override for some roles must not take the plugin away from the others, nor change it for them."""
    both = base.model_copy(update={"config": merged(base.config, later.config)})
    covered = _scope(base).roles or roles
    shared = [role for role in covered if _scope(later).covers(role)]
    if len(shared) == len(covered):
        yield both
    elif not shared:
        yield base
    else:
        yield _for_roles(base, [role for role in covered if role not in shared])
        yield _for_roles(both, shared)


def _for_roles(entry: PluginEntry, roles: list[str]) -> PluginEntry:
    return entry.model_copy(update={"scope": PluginScope(roles=roles, target=_scope(entry).target)})


def merged(base: Any, over: Any, field: str = "") -> Any:
    """`over` laid on `base`. What it leaves unset stays."""
    if over is None:
        return base
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: merged(base.get(key), value, key) for key, value in over.items()}
    key = _MERGE_KEYS.get(field)
    if key is None or not (_is_keyed(base, key) and _is_keyed(over, key)):
        return over
    known, overrides = {item[key] for item in base}, {item[key]: item for item in over}
    kept = [
        overrides.get(item[key], item) if field in _ONE_SOURCE else merged(item, overrides.get(item[key]))
        for item in base
    ]
    return kept + [item for item in over if item[key] not in known]


def _is_keyed(items: Any, key: str) -> bool:
    """Config is any plugin's, so a list named `ports` may hold anything."""
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str | int) for item in items
    )
