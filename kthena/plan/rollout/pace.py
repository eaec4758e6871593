"""Shares out a role rollout's next steps over the groups, within the limits that `pace_roles` sets."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from kthena.plan.actions import Action, Decision, Effects, Hold
from kthena.plan.budgets import admit
from kthena.plan.context import PlanContext
from kthena.plan.plugin_view import serving_context
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.units import Fleet, Group

Allowance = Mapping[tuple[int, str], int]
"""How many steps each role may take in each group."""


def roll_decisions(ctx: PlanContext, strategy: Strategy, group: Group) -> list[Decision]:
    """What the roles' own budgets allow."""
    if not any(replica.outdated or replica.surge for replica in group.replicas):
        return []
    return [each for role in group.roles.values() for each in admit(role, strategy.roll_role(ctx, role))]


def within(allowance: Allowance | None, group: Group, decisions: Sequence[Decision]) -> Iterator[Decision]:
    taken = Counter[str]()
    for decision in decisions:
        if allowance is None or (role := _role_of_step(group, decision)) is None:
            yield decision
        elif taken[role] < allowance.get((group.ordinal, role), 0):
            taken[role] += 1
            yield decision


def pace(ctx: PlanContext, strategy: Strategy, groups: Fleet[Group], effects: Effects) -> Allowance | None:
    """`None` where nothing limits the rollout."""
    is_paced = ctx.may_roll and ctx.rules.mixes_revisions and ctx.chain.implementing("pace_roles")
    if not (is_paced and (strategy.has_work(groups) or _has_surge(groups))):
        return None
    paces, errors = ctx.chain.pace_roles(serving_context(ctx, groups))
    effects.hook_failed(*errors)
    if errors:
        return {}
    most_groups = min((x.max_unavailable_groups for x in paces if x.max_unavailable_groups is not None), default=None)
    ranked = sorted(groups.staying, key=_turn)
    # Groups that are down already use the limit up, and the first of them may go on.
    down = [group.ordinal for group in ranked if _is_down(group)]
    open_groups = set(down[:most_groups])
    started, allowance, waits = _started(groups), Counter[tuple[int, str]](), dict[str, str]()
    for group in (each for each in ranked if each.teardown is None):
        for decision in roll_decisions(ctx, strategy, group):
            if (role := _role_of_step(group, decision)) is None:
                continue
            needs_turn = decision.action is not Action.CREATE and group.ordinal not in open_groups
            updates = decision.action is not Action.REMOVE
            reached = (x for x in paces if updates and started[role] >= x.most_updated.get(role, started[role] + 1))
            if limit := next(reached, None):
                waits.setdefault(role, limit.waiting.get(role, "a plugin's limit to rise"))
            elif needs_turn and most_groups is not None and len(open_groups) >= most_groups:
                busy = ", ".join(map(ctx.group_name, sorted(open_groups)[:5]))
                waits.setdefault(role, f"its turn: at most {most_groups} groups may be unavailable ({busy})")
            else:
                open_groups |= {group.ordinal} if needs_turn else set()
                allowance[group.ordinal, role] += 1
                started[role] += updates
    effects.holds += (Hold("RolesUpdated", "Paced", role, f"{role} waits for {why}") for role, why in waits.items())
    return allowance


def _role_of_step(group: Group, decision: Decision) -> str | None:
    """`None` for what is never held back: stopping what serves nobody, and a surge that its role can do without."""
    assert decision.replica is not None
    role, action = decision.replica[0], decision.action
    replicas = group.roles[role]
    is_ready = any(each.ready for each in replicas.units if each.id == decision.replica)
    if action is Action.REMOVE and sum(each.available for each in replicas.regular) >= replicas.budget.desired:
        return None
    return role if action is Action.CREATE or is_ready else None


def _has_surge(groups: Fleet[Group]) -> bool:
    return any(replica.surge for group in groups.staying for replica in group.staying)


def _is_down(group: Group) -> bool:
    """A scale-up that does not fit must not hold the rollout for good."""
    lacks = any(not (each.available or each.surge or each.record.added) for each in group.staying)
    return not group.available and (lacks or not group.can_serve)


def _turn(group: Group) -> tuple[int, ...]:
    """Drains go on, and a group that has begun is finished first."""
    outdated = sum(each.outdated for each in group.replicas)
    return group.can_serve, not group.has_drain, outdated, -group.ordinal


def _started(groups: Fleet[Group]) -> Counter[str]:
    return Counter(
        replica.role
        for group in groups.staying
        for replica in group.staying
        if (replica.teardown or not replica.outdated)
        and not (group.protects(replica) or (replica.record.added and not replica.surge))
    )
