"""Brings the number of groups, and of each role's replicas in them, to what is wanted."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TypeVar

from kthena.plan import fleet
from kthena.plan.actions import MAX_CREATES
from kthena.plan.judging import can_render, judge_group
from kthena.plan.situation import Situation
from kthena.plan.units import Group, Replica, Unit
from kthena.plugins.instance import HookError
from kthena.state.record import Teardown

_U = TypeVar("_U", bound=Unit)


def scale_groups(situation: Situation) -> None:
    budget = situation.budget
    for group in expendable_groups(situation, fleet.regular(situation.groups), budget.desired):
        group.tear_down(Teardown.REMOVE)
    if not situation.may_roll and sum(group.surge for group in situation.staying) > budget.max_surge:
        fleet.retire_surge(situation.groups, budget)
    # Groups join as fast as their pods can be made, so that a large bring-up is not planned over and over.
    room = MAX_CREATES - sum(_unmade(group) for group in situation.active if group.teardown is None)
    for ordinal in fleet.grow(situation.groups, budget.desired, budget.partition):
        if room <= 0:
            break
        add_group(situation, ordinal, revision_for_new_group(situation, ordinal))
        room -= max(1, _unmade(situation.groups[-1]))
    put_in_order(situation)


def _unmade(group: Group) -> int:
    return sum(len(replica.missing) for replica in group.replicas if not replica.whole)


def revision_for_new_group(situation: Situation, ordinal: int) -> str:
    if situation.by_role:
        protected = any(
            situation.role_budget(role.name, role.replicas).partition for role in situation.spec.template.roles
        )
    else:
        protected = ordinal < situation.budget.partition
    stays_behind = protected or not situation.may_roll
    if stays_behind and situation.catalog.blueprint(situation.current_revision):
        return situation.current_revision
    return situation.update


def add_group(situation: Situation, ordinal: int, revision: str, *, surge: bool = False) -> None:
    group = Group(ordinal=ordinal, revision=revision, surge=surge)
    situation.groups.append(group)
    judge_group(situation, group)
    scale_roles(situation, group)


def put_in_order(situation: Situation) -> None:
    situation.groups.sort(key=attrgetter("ordinal"))
    fleet.protect(situation.groups, 0 if situation.by_role else situation.budget.partition)


def scale_roles(situation: Situation, group: Group) -> None:
    changed = False
    for role, desired in group.wanted.items():
        replicas = group.of_role(role)
        if len(replicas) == desired and not any(replica.surge for replica in replicas):
            continue
        cost = partial(_replica_cost, situation, group)
        surplus = _expendable(situation, fleet.regular(replicas) if desired else replicas, desired, cost)
        for replica in surplus:
            replica.tear_down(Teardown.REMOVE)
        for ordinal in fleet.grow(replicas, desired, situation.role_budget(role, desired).partition):
            if revision := _revision_for_new_replica(situation, group, replicas, role, ordinal):
                group.replicas.append(Replica(role=role, ordinal=ordinal, revision=revision))
        changed = True
    if changed:
        judge_group(situation, group)


def _revision_for_new_replica(
    situation: Situation, group: Group, siblings: list[Replica], role: str, ordinal: int
) -> str | None:
    protected = ordinal < situation.role_budget(role, group.wanted[role]).partition
    if situation.by_role and situation.may_roll and not protected:
        return situation.update
    # Like its siblings, so that templates never mix in a group; but under the newest label that means the same.
    behind = [each.revision for each in fleet.regular(siblings) if not each.current]
    ahead = [situation.update] if situation.by_role and situation.may_roll else []
    for revision in behind[:1] or [group.revision, *(each.revision for each in siblings[:1]), *ahead]:
        if can_render(situation, Replica(role=role, ordinal=ordinal, revision=revision)):
            return revision
    return None


def expendable_groups(situation: Situation, groups: Sequence[Group], keep: int) -> list[Group]:
    return _expendable(situation, groups, keep, partial(_group_cost, situation))


def _expendable(situation: Situation, units: Sequence[_U], keep: int, cost: Callable[[_U], int]) -> list[_U]:
    try:
        return fleet.expendable(units, keep, cost)
    except HookError as error:
        situation.hook_failed(error)
        return []


def _group_cost(situation: Situation, group: Group) -> int:
    # Scorers come from the live spec, and the context from the unit's own revision.
    blueprint = situation.catalog.blueprint(group.revision) or situation.catalog.blueprint(situation.update)
    assert blueprint is not None
    ctx = blueprint.group_context(situation.recall.cluster(), group.ordinal)
    return situation.live.chain.deletion_cost([pod.body for pod in group.pods], ctx)


def _replica_cost(situation: Situation, group: Group, replica: Replica) -> int:
    blueprint = situation.catalog.blueprint(replica.revision if can_render(situation, replica) else situation.update)
    assert blueprint is not None
    ctx = blueprint.role_context(situation.recall.cluster(), group.ordinal, replica.role, replica.ordinal)
    return situation.live.chain.deletion_cost([pod.body for pod in replica.pods.values()], ctx)
