"""Creates, repairs and prunes the objects that plugins declare."""

from collections.abc import Collection, Iterator, Mapping

from kthena.k8s.kinds import Kind
from kthena.k8s.nesting import is_cut
from kthena.plan.actions import Effects, Write
from kthena.plan.context import PlanContext
from kthena.plan.existing_companions import Children
from kthena.plan.sync.retained import as_declared_now, has_ended, release
from kthena.plan.sync.steps import Step
from kthena.plan.sync.stuck import report_if_stuck
from kthena.plan.units import Group
from kthena.plugins.cluster import Read
from kthena.render.companions import Companion, Key, merged
from kthena.state.objects import Members, ObjectView
from kthena.state.pods import Trouble

Owner = tuple[int | None, str | None]
"""A group's ordinal and a role id: both for a role replica, neither for the ModelServing itself."""


def child_of(children: Children, companion: Companion) -> ObjectView | None:
    return children.by_kind.get(companion.kind, {}).get(companion.name)


def write_for(
    ctx: PlanContext, children: Children, companion: Companion, effects: Effects, *, may_repair: bool = True
) -> Write | None:
    kind, child = companion.kind, child_of(children, companion)
    if kind in children.unreadable:
        effects.troubles.append(Trouble("KindUnavailable", children.unreadable[kind]))
    elif child is not None:
        return _repair(ctx, companion, child, effects) if may_repair and not child.terminating else None
    elif ctx.snapshot.world.schema(Read(kind, owned=True, schema=True)) is None:
        message = f"the cluster does not serve {kind.api_version} {kind.kind}; install the CRD {kind.resource}"
        effects.troubles.append(Trouble("KindUnavailable", message))
    else:
        return create(companion)
    return None


def create(companion: Companion, *, may_exist: bool = False) -> Write:
    kind = companion.kind
    return Write("create", kind, companion.name, companion.body, lane=kind, companion=companion, may_exist=may_exist)


def will_exist(children: Children, companion: Companion, write: Write | None) -> bool:
    if write is not None:
        return write.verb != "delete"
    child = child_of(children, companion)
    return child is not None and not child.terminating


def _repair(ctx: PlanContext, companion: Companion, child: ObjectView, effects: Effects) -> Write | None:
    key, outcomes, state = companion.key, ctx.snapshot.outcomes, (companion.digest, child.resource_version)
    if state in (outcomes.written.get(key), ctx.cache.in_order.get(key)):
        return None
    if companion.retained and companion.plugin not in ctx.chain.plugins:
        # This comes from an old revision's config, and the lifetime may have been edited since.
        return None
    if is_cut(child.packed):
        message = f"{companion.kind.kind} {child.name} is nested too deep to be checked or repaired; edit or delete it"
        effects.troubles.append(Trouble("CompanionUnreadable", message))
        return None
    live = child.body
    if (body := merged(companion, live)) == live:
        ctx.cache.in_order[key] = state
        return None
    if companion.replaceable and outcomes.immutable.get(key) == companion.digest:
        # A later plan finds it missing, and makes it again.
        return Write("delete", companion.kind, child.name, uid=child.uid)
    return Write("update", companion.kind, child.name, body, child.uid, companion=companion)


def leftovers(
    ctx: PlanContext,
    children: Children,
    groups: Mapping[int, Group],
    members: Collection[Members],
    wanted: Collection[Key],
    held: Collection[Owner],
    effects: Effects,
) -> Iterator[tuple[Step, Write]]:
    """Deletes what nobody wants, except from the owners that are `held` because their wishes are not known."""
    # One object shows under each version of its kind.
    names = {(kind.resource, name) for kind, name in wanted}
    for kind, child in (pair for each in members for pair in children.among(each)):
        report_if_stuck(kind, child, effects)
        if (kind.resource, child.name) in names:
            continue
        may_go = not child.terminating and (child.group, child.role_id) not in held
        if may_go and child.retained_until is not None:
            declared = as_declared_now(ctx, kind, child)
            if write := _repair(ctx, declared, child, effects) if declared else release(ctx, kind, child):
                yield Step.ROLE_COMPANIONS, write
                continue
            if not has_ended(ctx, None if child.group is None else groups.get(child.group), child):
                continue
        ctx.cache.in_order.pop((kind, child.name), None)
        if may_go:
            of_group = child.group is not None and not child.role_id
            step = Step.DELETE_GROUP_COMPANIONS if of_group else Step.DELETE_OTHER_COMPANIONS
            yield step, Write("delete", kind, child.name, uid=child.uid)


def kinds_to_record(ctx: PlanContext, children: Children, wanted: Collection[Key]) -> frozenset[Kind]:
    """Each is recorded before its first object is made, and until its last is gone."""
    asked = {kind for kind, _ in wanted}
    present = {kind for kind, found in children.by_kind.items() if found}
    known = asked | (ctx.record.kinds & (present | children.unreadable.keys()))
    resources = {kind.resource for kind in known}
    return frozenset(known | {kind for kind in present if kind.resource not in resources})
