"""A plugin says how many groups each revision has. The core still picks the groups, and keeps the invariants."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from kthena.plan import scaling
from kthena.plan.actions import Effects
from kthena.plan.budgets import Proposal
from kthena.plan.context import PlanContext
from kthena.plan.health import is_due_for_restart
from kthena.plan.rollout.by_group import ByGroup
from kthena.plan.units import Fleet, Group
from kthena.plugins.steering import Step


def within_replicas(groups: Fleet[Group]) -> Fleet[Group]:
    """A step can remove no protected group, so no more may be protected than are wanted."""
    budget = groups.budget
    return (
        groups
        if budget.partition <= budget.desired
        else replace(groups, budget=replace(budget, partition=budget.desired))
    )


@dataclass(frozen=True)
class Steered(ByGroup):
    step: Step | None
    """`None` after the hook has failed. Groups are then neither added nor removed."""

    def allowed_down(self, ctx: PlanContext, groups: Fleet[Group], role: str, per_group: int) -> int:
        return (self.step or groups.budget).max_unavailable * per_group

    def roll_groups(self, ctx: PlanContext, groups: Fleet[Group]) -> Proposal[Group]:
        """The step's counts are all the rolling there is."""
        return Proposal("")

    def scale(self, ctx: PlanContext, groups: Fleet[Group], current: str, effects: Effects) -> Proposal[Group]:
        if self.step is None:
            return Proposal("")
        groups, counts = within_replicas(groups), self.step.counts or {}
        steered = [group for group in groups.staying if group.ordinal not in groups.protected]
        victims, wanted = _differences(ctx, groups, steered, counts, effects)
        doomed = set(victims)
        kept = [group for group in steered if group not in doomed]
        # Writes of one pass race each other, so a replacement is seen to be in traffic before another group leaves it.
        joining = any(group.joining and group.can_serve and not group.in_traffic for group in kept)
        is_waiting = any(condition.status is None and condition.message for condition in self.step.conditions)
        is_moving = victims or wanted or is_waiting or len({group.revision for group in kept}) > 1
        removed = [
            group
            for group in victims
            if not (joining and group.serving and group.in_traffic)
            and not any(each.moves_to for each in group.replicas)
        ]
        # How many more groups the spec wants, once these counts are met.
        room = groups.budget.desired - groups.budget.partition - len(kept) - len(wanted)
        successor = self.step.making_room_for if ctx.may_update or self.step.making_room_for != ctx.update else None
        making_room = [group for group in victims if group.revision != successor][: max(0, room)] if successor else []
        return Proposal(
            "the steering plugin's counts",
            keep=[group for group in groups.staying if group.surge],
            create=scaling.first_to_create(ctx, groups, _new_groups(ctx, groups, wanted, counts, current)),
            remove=removed,
            # In mid-rollout, what a lowered count removes cannot be told from the end of a stage.
            scaled=ctx.record.last_size > groups.budget.desired and len({group.revision for group in steered}) == 1,
            successors={group.ordinal: successor or "" for group in making_room},
            restart=[] if is_moving or ctx.paused else [group for group in kept if _can_restart(ctx, group)],
        )


def _differences(
    ctx: PlanContext, groups: Fleet[Group], steered: Sequence[Group], counts: Mapping[str, int], effects: Effects
) -> tuple[list[Group], list[str]]:
    """The groups to remove, and the revision of each group to add."""
    running, victims = Counter(group.revision for group in steered), []
    for revision in running:
        own, keep = [each for each in steered if each.revision == revision], counts.get(revision, 0)
        victims += scaling.expendable_groups(ctx, groups, own, keep, effects)
    wanted = [
        revision
        for revision, count in counts.items()
        if revision != ctx.update or ctx.may_update
        for _ in range(count - running[revision])
    ]
    backs_out = all(group.revision == ctx.update for group in victims)
    if ctx.paused or not (ctx.may_update or backs_out):
        # Only a change of replicas is followed.
        excess = len(steered) + groups.budget.partition - groups.budget.desired
        return victims[: max(0, excess)], wanted[: max(0, -excess)]
    return victims, wanted


def _new_groups(
    ctx: PlanContext, groups: Fleet[Group], wanted: Sequence[str], counts: Mapping[str, int], current: str
) -> list[tuple[int, str]]:
    present, budget = len(groups.protected), groups.budget
    # Groups that are leaving, as after a stop, still hold their GPUs.
    room = max(0, budget.desired - len(groups.units))
    ordinals = list(islice(groups.free_ordinals(), min(room, budget.partition - present)))
    protected = [
        (ordinal, _revision_to_protect(ctx, groups, position, counts, current))
        for position, ordinal in enumerate(ordinals, start=present)
    ]
    if present + len(protected) < budget.partition:
        return protected
    # The partition protects the lowest ordinals, so a new lower one would take protection from an old group.
    above = groups.free_ordinals(1 + max((*groups.protected, *ordinals), default=-1))
    first = list(islice(scaling.groups_with_state(ctx, groups), len(wanted)))
    return [*protected, *zip(chain(first, (n for n in above if n not in first)), wanted, strict=False)]


def _revision_to_protect(
    ctx: PlanContext, groups: Fleet[Group], position: int, counts: Mapping[str, int], current: str
) -> str:
    """After a rollback with no old group left, it is the revision that the step asks for."""
    revision = scaling.revision_for_new_group(ctx, groups, position, current)
    if revision != ctx.update or revision in counts:
        return revision
    return next((each for each in counts if ctx.revisions.blueprint(each)), revision)


def _can_restart(ctx: PlanContext, group: Group) -> bool:
    """`kthena rollout restart` also works where a step keeps the groups on one revision, as after a rollback."""
    if not ctx.restart_times or group.teardown:
        return False
    is_due = any(each.teardown is None and is_due_for_restart(ctx, each.role, each.pods) for each in group.staying)
    return is_due and all(ctx.revisions.can_render(each.revision, each.role) for each in group.staying)
