"""Lays the entries that follow a preset over the preset's own."""

from collections.abc import Iterator, Sequence

from kthena import PluginEntry, PluginScope, overlay


def combine(preset: Sequence[PluginEntry], rest: Sequence[PluginEntry], roles: Sequence[str]) -> list[PluginEntry]:
    """The preset's entries in their order, with overrides applied, and then the later entries that match none."""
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
    """`base` with `later` merged over it. If `later` covers only some of its roles, the others keep `base` as it is."""
    both = base.model_copy(update={"config": overlay(base.config, later.config)})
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
