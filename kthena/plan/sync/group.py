"""The writes for one group: its pods, and its own and its replicas' companions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kthena.api import names
from kthena.plan.actions import Effects, Write
from kthena.plan.context import PlanContext
from kthena.plan.existing_companions import Children
from kthena.plan.sync import companions, pods
from kthena.plan.sync.companions import Owner
from kthena.plan.sync.holds import held_pods
from kthena.plan.sync.steps import Step
from kthena.plan.units import Group
from kthena.plugins.cluster import Cluster
from kthena.plugins.instance import HookError
from kthena.plugins.results import Pod
from kthena.render.blueprint import Blueprint
from kthena.render.companions import Companion
from kthena.render.group import GroupObjects, Slot, render_group
from kthena.render.live_spec import MAX_GROUP_MIB
from kthena.state.observed_units import ReplicaId
from kthena.state.pods import Trouble

_Held = Mapping[ReplicaId, frozenset[int]]


@dataclass
class Allowance:
    """How much one plan may still render, which bounds its time and its memory."""

    rechecks: int
    """Pods to render only to check their group's companions, as after an edit or a restart."""
    recheck_from: int
    first_deferred: int = 0
    creates: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By revision and role, so that a shape which a quota refuses cannot keep the others from healing."""


@dataclass
class Wishes:
    """What a group, or the ModelServing itself, asks for."""

    effects: Effects
    pods: list[tuple[Step, Write]] = field(default_factory=list)
    companions: list[tuple[Step, Companion, Write | None]] = field(default_factory=list)
    held: list[Owner] = field(default_factory=list)
    """The owners that keep all their companions, since it is not known which of them are still wanted."""


def sync_group(
    ctx: PlanContext,
    children: Children,
    group: Group,
    dead: frozenset[str],
    shared: pods.Shared,
    allowance: Allowance,
) -> Wishes | None:
    """`None` when it has all that it should, and nothing else."""
    wishes = Wishes(Effects(ctx.now))
    for replica in group.replicas:
        wishes.pods += pods.existing_pods(ctx, group, replica, shared, dead, wishes.effects)
    if moving := [names.role_id(*replica.id) for replica in group.replicas if replica.moves_to]:
        wishes.held = [(group.ordinal, owner) for owner in (*moving, *[None] * bool(group.teardown))]
    if group.teardown:
        return wishes
    is_known = _sync_standing(ctx, children, group, allowance, wishes)
    if not (is_known and ctx.valid):
        standing = (names.role_id(*replica.id) for replica in group.replicas if replica.teardown is None)
        wishes.held += [(group.ordinal, owner) for owner in (None, *standing)]
    if not is_known or wishes.pods or wishes.effects or any(write for _, _, write in wishes.companions):
        return wishes
    had = {(kind, each.name): each for kind, each in children.among(ctx.holdings.groups.get(group.ordinal))}
    wanted = [companion.key for _, companion, _ in wishes.companions]
    in_order = len(wanted) == len(had) and had.keys() == set(wanted) and not any(x.terminating for x in had.values())
    return None if in_order else wishes


def _sync_standing(ctx: PlanContext, children: Children, group: Group, allowance: Allowance, wishes: Wishes) -> bool:
    """Says whether all of its companions are known."""
    standing = [replica for replica in group.replicas if replica.teardown is None]
    # Under the other policies, a replica that has lost a pod is rebuilt.
    refills = ctx.recovery.policy == "None"
    lacking = [each for each in standing if each.missing and (refills or not each.record.whole)]
    held = held_pods(ctx, group, lacking, wishes.effects) if lacking else {}
    due = {each: [worker for worker in each.missing if worker not in held.get(each.id, ())] for each in lacking}
    lacking = [] if group.draining else [each for each in lacking if due[each]]
    if lacking and all(allowance.creates[each.revision, each.role] >= ctx.max_creates for each in lacking):
        # Its turn comes in a later plan, which the writes of this one bring about.
        return False
    rendered = _render(ctx, group, held, allowance, wishes.effects, with_pods=bool(lacking))
    if rendered is None:
        return False
    made, objects = rendered
    wishes.effects.hook_failed(*objects.errors)
    of_replicas = [each for replica in standing for each in objects.of_replica[replica.id]]
    # A gang must follow the holds even while the spec is invalid, or it would wait for pods that wait for it.
    follows_holds = bool(ctx.chain.implementing("hold_pod"))
    for step, wanted, may_repair in (
        (Step.GROUP_COMPANIONS, objects.gang.values(), ctx.valid or follows_holds),
        (Step.GROUP_COMPANIONS, [*objects.of_group, *(each for each in of_replicas if each.retained)], ctx.valid),
        (Step.ROLE_COMPANIONS, [each for each in of_replicas if not each.retained], ctx.valid),
    ):
        wishes.companions += [
            (step, each, companions.write_for(ctx, children, each, wishes.effects, may_repair=may_repair))
            for each in wanted
        ]
    has_gang = True
    for position, (step, each, write) in enumerate(wishes.companions[: len(objects.gang)]):
        if each.kind not in children.unreadable:
            has_gang &= companions.will_exist(children, each, write)
        # Without a list, a gang is taken to be there while its group has pods, since it was made before them.
        elif lacking and not any(group.pods):
            wishes.companions[position] = step, each, companions.create(each, may_exist=True)
    if made and has_gang:
        order = list(group.roles)
        for replica in sorted(lacking, key=lambda each: (order.index(each.role), each.ordinal)):
            wishes.pods += pods.missing_pods(
                ctx, group, replica, due[replica], made, tuple(objects.gang), wishes.effects
            )
            allowance.creates[replica.revision, replica.role] += len(due[replica])
    return not objects.errors


def _render(
    ctx: PlanContext, group: Group, held: _Held, allowance: Allowance, effects: Effects, *, with_pods: bool
) -> tuple[Mapping[str, Pod], GroupObjects] | None:
    sources = _sources(ctx, group, held, effects)
    if sources is None:
        return None
    if not with_pods:
        if (known := ctx.cache.rendered(group.ordinal, sources)) is not None:
            return {}, known
        if allowance.rechecks <= 0 or group.ordinal < allowance.recheck_from:
            if allowance.rechecks <= 0:
                allowance.first_deferred = allowance.first_deferred or group.ordinal
            effects.wake(ctx.now)
            return None
    if (mib := _stored_mib(ctx, sources[1])) > MAX_GROUP_MIB:
        message = f"the pods of group {ctx.group_name(group.ordinal)} come to {mib:,} MiB of JSON on their old revision"
        effects.troubles.append(Trouble("GroupTooLarge", f"{message}; the limit is {MAX_GROUP_MIB}, so none is made"))
        return None
    made: dict[str, Pod] = {}

    def render(cluster: Cluster) -> GroupObjects:
        rendered, objects = render_group(group.ordinal, *sources, cluster)
        made.update(rendered)
        return objects

    objects = ctx.cache.render(group.ordinal, sources, render, keep=lambda objects: not objects.errors)
    # One that fails is rendered in every plan, and must not use up the others' turn.
    allowance.rechecks -= 0 if with_pods or objects.errors else len(made)
    return made, objects


def _stored_mib(ctx: PlanContext, slots: Sequence[Slot]) -> int:
    """The size of the pods that validation has not measured: those of an old template, in the spec's numbers."""
    total, cluster = 0, ctx.cache.cluster()
    # Rendering the group reports a hook's failure.
    with suppress(HookError):
        for slot in (each for each in slots if not (ctx.valid and each.blueprint.label == ctx.update)):
            workers = slot.blueprint.roles[slot.role].worker_replicas
            total += slot.blueprint.pod_bytes(cluster, slot.role, entry=True)
            total += workers and workers * slot.blueprint.pod_bytes(cluster, slot.role, entry=False)
    return total // 2**20


def _sources(ctx: PlanContext, group: Group, held: _Held, effects: Effects) -> tuple[Blueprint, list[Slot]] | None:
    """What the group and each of its replicas is rendered from."""
    revisions, staying = ctx.revisions, group.staying
    label = ctx.update if ctx.roles_follow_spec else group.revision
    unreadable = [each for each in {label, *(each.revision for each in staying)} if not revisions.blueprint(each)]
    effects.troubles += map(revisions.trouble_with, sorted(unreadable))
    blueprint, slots = revisions.blueprint(label), []
    for replica in staying:
        own = revisions.blueprint(replica.revision)
        if blueprint is None or own is None or replica.role not in own.data.roles:
            return None
        follows_update = ctx.valid and label == ctx.update and replica.current
        newest = blueprint if follows_update else own
        waiting = held.get(replica.id, frozenset())
        from_scratch = bool(waiting) and not any(group.pods)
        slots.append(Slot(*replica.id, own, newest, replica.record.added, waiting, from_scratch))
    return (blueprint, slots) if blueprint else None
