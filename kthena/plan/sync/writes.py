"""Puts the writes of the ModelServing and of all its groups together, in order."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, Kind
from kthena.plan.actions import Effects, Write
from kthena.plan.context import PlanContext
from kthena.plan.existing_companions import Children, find_children
from kthena.plan.sample import find_sample
from kthena.plan.sync import companions
from kthena.plan.sync.group import Allowance, Wishes, sync_group
from kthena.plan.sync.pods import Shared
from kthena.plan.sync.removed_pods import sync_roster
from kthena.plan.sync.serving_companions import declared_for_serving
from kthena.plan.sync.steps import Step
from kthena.plan.units import Fleet, Group, revisions_in_use
from kthena.render.companions import Companion, Key, own
from kthena.state.pods import Trouble
from kthena.state.roster import Listed


@dataclass(frozen=True)
class Synced:
    steps: list[list[Write]]
    """In the order of `Step`."""
    kinds: frozenset[Kind]
    roster: Mapping[str, Listed]
    recheck_from: int
    effects: Effects


def sync(ctx: PlanContext, groups: Fleet[Group], dead_pods: Collection[str], keep: Collection[str]) -> Synced:
    """`keep` has the revisions to keep although no group uses them."""
    in_use, dead = revisions_in_use(groups), frozenset(dead_pods)
    children = find_children(ctx, in_use)
    # Only with front roles, or each change of this would have every group planned again.
    shared = Shared(find_sample(ctx, groups), bool(ctx.front_roles) and any(each.serving for each in groups.units))
    allowance = Allowance(max(ctx.max_creates, len(ctx.holdings.pods) // 8), ctx.cache.render_from)
    # Recovery gives a new `Group` for each one that has a dead pod, so `dead` need not be among the inputs.
    of_groups = ctx.cache.per_group(
        "sync",
        (ctx.inputs, children.inputs, shared),
        ((group.ordinal, group) for group in groups.with_abandoned),
        lambda _, group: sync_group(ctx, children, group, dead, shared, allowance),
    )
    all_wishes = [*of_groups.values(), _of_serving(ctx, children, groups)]
    effects = Effects(ctx.now).add(*(each.effects for each in all_wishes))
    in_order = {group.ordinal for group in groups.with_abandoned}.difference(of_groups)
    wanted, claimed = _claims(ctx, children, all_wishes, in_order, effects)
    members = [ctx.holdings.groups[each] for each in sorted(ctx.holdings.groups.keys() - in_order)]
    unsettled = {group.ordinal: group for group in groups.with_abandoned if group.ordinal in of_groups}
    held = {owner for each in all_wishes for owner in each.held}
    roster, roster_writes = sync_roster(ctx, effects)
    steps: dict[Step, list[Write]] = {step: [] for step in Step}
    for step, write in (
        *(pair for each in all_wishes for pair in each.pods),
        *claimed,
        *((Step.ROSTER, write) for write in roster_writes),
        *companions.leftovers(ctx, children, unsettled, [ctx.holdings.ungrouped, *members], wanted, held, effects),
        *_relabel_own_objects(ctx),
        *_surplus_revisions(ctx, in_use.union(keep)),
    ):
        steps[step].append(write)
    kinds = companions.kinds_to_record(ctx, children, wanted)
    return Synced(list(steps.values()), kinds, roster, allowance.first_deferred, effects)


def _of_serving(ctx: PlanContext, children: Children, groups: Fleet[Group]) -> Wishes:
    wishes = Wishes(Effects(ctx.now))
    if ctx.stopped:
        # The route and whatever else answers stream through must outlast the drain.
        wishes.held = [(None, None)] * any(group.draining for group in groups.units)
        return wishes
    if ctx.valid:
        declared, errors = declared_for_serving(ctx, groups)
        wishes.effects.hook_failed(*errors)
        for each in declared:
            companion = own(each, ctx.serving, {Label.NAME: ctx.serving.name})
            write = companions.write_for(ctx, children, companion, wishes.effects)
            wishes.companions.append((Step.SERVING_COMPANIONS, companion, write))
    if wishes.effects.hook_errors or not ctx.valid:
        wishes.held.append((None, None))
    return wishes


def _claims(
    ctx: PlanContext, children: Children, all_wishes: Sequence[Wishes], in_order: Collection[int], effects: Effects
) -> tuple[dict[Key, Companion], list[tuple[Step, Write]]]:
    """Each name goes to the first who asks for it. A group that is in order keeps every object that it has."""
    wanted: dict[Key, Companion] = {}
    writes = []
    for step, companion, write in (each for wishes in all_wishes for each in wishes.companions):
        key, child = companion.key, companions.child_of(children, companion)
        is_reserved = companion.kind == CONFIG_MAP and names.is_own_config_map(ctx.serving.name, companion.name)
        if not (key in wanted or is_reserved or (child is not None and child.group in in_order)):
            wanted[key] = companion
            writes += [(step, write)] if write else []
        elif key not in wanted or wanted[key].digest != companion.digest:
            message = f"{companion.kind.kind} {companion.name} is declared twice, in different forms"
            effects.troubles.append(Trouble("CompanionConflict", message))
    return wanted, writes


def _relabel_own_objects(ctx: PlanContext) -> Iterator[tuple[Step, Write]]:
    """The revisions, the record and the roster. A companion's labels are repaired with the rest of it."""
    labelled = {"metadata": {"labels": {Label.NAME: ctx.serving.name}}}
    for kind in (CONTROLLER_REVISION, CONFIG_MAP):
        for name, view in ctx.snapshot.world.children(kind).items():
            if view.mislabelled and (kind != CONFIG_MAP or names.is_own_config_map(ctx.serving.name, name)):
                yield Step.RELABEL, Write("patch", kind, name, labelled, view.uid)


def _surplus_revisions(ctx: PlanContext, in_use: set[str]) -> Iterator[tuple[Step, Write]]:
    named = {ctx.update, *(ctx.old_status.get(key, "") for key in ("currentRevision", "updateRevision"))}
    # Old revisions may be what fills the quota that refuses the new one.
    may_prune = ctx.valid or ctx.target.refusal
    for each in ctx.target.history.surplus(in_use | named, ctx.spec.revision_history_limit) if may_prune else ():
        name = names.revision_name(ctx.serving.name, each.label)
        yield Step.DELETE_REVISIONS, Write("delete", CONTROLLER_REVISION, name, uid=each.uid)
