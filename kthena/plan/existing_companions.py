"""The companions that exist, of every kind that the record or a chain in use mentions."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, Kind
from kthena.plan.context import PlanContext
from kthena.plan.units import Group
from kthena.plugins.cluster import Read, UnreadableError
from kthena.state.objects import Members, ObjectView


@dataclass(frozen=True)
class Children:
    by_kind: Mapping[Kind, Mapping[str, ObjectView]]
    unreadable: Mapping[Kind, str]
    """With the cause."""
    inputs: Mapping[Kind, object]
    """For the cache. A change to the objects themselves shows in their group's stamp."""

    def among(self, members: Members | None) -> Iterator[tuple[Kind, ObjectView]]:
        for (kind, name), child in members.companions.items() if members else ():
            if name in self.by_kind.get(kind, ()):
                yield kind, child


def holds_up(group: Group, child: ObjectView) -> bool:
    """Whether its unit is not gone while it is there. The unit's record is all that says why a retained one must go."""
    until = child.retained_until
    return until is None or ("Scaled" in until and not child.terminating and group.is_scaled_away(child.role_id))


def find_children(ctx: PlanContext, revisions: Iterable[str]) -> Children:
    blueprints = filter(None, map(ctx.revisions.blueprint, {ctx.update, *revisions}))
    kinds = ctx.record.kinds.union(ctx.live.chain.writes, *(each.chain.writes for each in blueprints))
    by_kind, unreadable, inputs = {}, {}, {}
    for kind in kinds:
        inputs[kind] = ctx.cache.version(Read(kind, owned=True, schema=True))
        try:
            # The revisions are ours, and no plugin's.
            found = ctx.snapshot.world.children(kind) if kind != CONTROLLER_REVISION else {}
        except UnreadableError as error:
            unreadable[kind] = str(error)
            continue
        if kind == CONFIG_MAP:
            found = {name: view for name, view in found.items() if not names.is_own_config_map(ctx.serving.name, name)}
        by_kind[kind] = found
    return Children(by_kind, unreadable, inputs)
