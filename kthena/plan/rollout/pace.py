"""Shares out a role rollout's next steps over the groups, within the limits that `pace_roles` sets.

On a full cluster a surge may find no node, or take the one that a replacement needs. Neither may hold a limit for good.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from kthena.api import names
from kthena.k8s.kinds import POD
from kthena.plan.actions import Action, Decision, Effects, Hold
from kthena.plan.budgets import admit
from kthena.plan.context import PlanContext
from kthena.plan.plugin_view import serving_context
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.units import Fleet, Group, Replica
from kthena.plugins.roles import Pace, RoleState
from kthena.state.observed_units import ReplicaId

Step = tuple[int, str, Action]
"""In one group, for one role."""

# A queue such as Kueue's holds every pod for a moment, and a gang scheduler may not say why a pod waits.
_PLACEMENT_SECONDS = 30
# The statuses with which an admission webhook, a ResourceQuota and an admission policy refuse by default.
_DENIALS = (400, 403, 422)


class Allowance(NamedTuple):
    steps: Mapping[Step, int]
    """How many of each may be taken."""
    given_up: frozenset[tuple[int, ReplicaId]] = frozenset()
    """The surge replicas that make way, each with its group."""


def roll_decisions(ctx: PlanContext, strategy: Strategy, group: Group, allowance: Allowance | None) -> list[Decision]:
    proposed = _within_budgets(ctx, strategy, group)
    if allowance is None:
        return proposed
    going = [each.id for each in group.staying if (group.ordinal, each.id) in allowance.given_up]
    decisions = [Decision(Action.REMOVE, group.ordinal, each, "its surge makes way") for each in going]
    taken = Counter[Step]()
    for decision in (each for each in proposed if each.replica not in going):
        if (step := _step(decision, _subject(group, decision))) is None:
            decisions.append(decision)
        elif taken[step] < allowance.steps.get(step, 0):
            taken[step] += 1
            decisions.append(decision)
    return decisions


def pace(ctx: PlanContext, strategy: Strategy, groups: Fleet[Group], effects: Effects) -> Allowance | None:
    """`None` where nothing limits the rollout."""
    if not (ctx.may_roll and ctx.rules.mixes_revisions and ctx.chain.implementing("pace_roles")):
        return None
    if not (strategy.has_work(groups) or any(each.surge for group in groups.staying for each in group.staying)):
        return None
    paces, errors = ctx.chain.pace_roles(view := serving_context(ctx, groups))
    effects.hook_failed(*errors)
    if errors:
        return Allowance({})
    pacer = _Pacer(ctx, paces, groups, view.roles, effects)
    proposed = [
        (group, step, replica)
        for group in pacer.standing
        for decision in _within_budgets(ctx, strategy, group)
        if (step := _step(decision, replica := _subject(group, decision)))
    ]
    waits: dict[str, str] = {}
    # Drains go first. Each is decided again in every plan, and a new surge must not take its place.
    for group, step, replica in sorted(proposed, key=lambda each: not (each[2] and each[2].draining)):
        if awaited := pacer.take(group, step, replica):
            waits.setdefault(step[1], awaited)
    effects.holds += (Hold("RolesUpdated", "Paced", x, f"{x} waits for {why}") for x, why in waits.items())
    return Allowance(pacer.steps, frozenset(pacer.surges_to_give_up()))


class _Pacer:
    """Keeps count of the limits while one plan's steps are taken."""

    def __init__(
        self,
        ctx: PlanContext,
        paces: Sequence[Pace],
        groups: Fleet[Group],
        roles: Mapping[str, RoleState],
        effects: Effects,
    ) -> None:
        ranked = sorted(groups.staying, key=_turn)
        self.standing = [group for group in ranked if group.teardown is None]
        self.steps = Counter[Step]()
        self._ctx, self._paces = ctx, paces
        limits = (each.max_unavailable_groups for each in paces)
        self._most_groups = min((each for each in limits if each is not None), default=None)
        # Groups that are down already use the limit up, and the first of them may go on.
        self._open_groups = set([group.ordinal for group in ranked if _is_down(group)][: self._most_groups])
        self._started, self._stopping = _started(groups), Counter[tuple[int, str]]()
        changed = {name for name, role in roles.items() if role.changed}
        waiting = [(group, x) for group in self.standing for x in group.staying if _has_no_node(ctx, group, x, effects)]
        unplaced = [(group, each) for group, each in waiting if each.role in changed and not each.outdated]
        self._without_node = {each for _, each in waiting}
        self._unplaced_surges = Counter(each.role for _, each in unplaced if each.surge)
        self._replacement_waits = any(_is_replacement(group, each) for group, each in unplaced)
        self._needed_surge_waits = any(each.surge and _needs_surge(group, each.role) for group, each in unplaced)

    def take(self, group: Group, step: Step, stopped: Replica | None) -> str | None:
        """Gives what the step has to wait for, if anything."""
        _, role, action = step
        most, awaited = self._most_updated(role)
        # A surge with no node yields its share of the limit to a replacement, and is given up for it.
        started = self._started[role] - (self._unplaced_surges[role] if action is Action.REPLACE else 0)
        if action is not Action.REMOVE and started >= most:
            return awaited
        if action is Action.CREATE and most < inf and self._makes_way(group, role):
            return "room: an updated replica has no node, and comes before a new surge"
        if stopped and not self._stop(group, stopped):
            busy = ", ".join(map(self._ctx.group_name, sorted(self._open_groups)[:5]))
            return f"its turn: at most {self._most_groups} groups may be unavailable ({busy})"
        self.steps[step] += 1
        self._started[role] += action is not Action.REMOVE
        return None

    def surges_to_give_up(self) -> Iterator[tuple[int, ReplicaId]]:
        """After the steps, in the roles that can go no further. They would hold their nodes while they wait."""
        surges = [(group, each) for group in self.standing for each in group.staying if each.surge]
        for group, surge in surges:
            role, excess = surge.role, self._started[surge.role] - self._most_updated(surge.role)[0]
            is_spare = surge.ready and self._left_without(group, surge) >= group.roles[role].budget.min_available
            if surge in self._without_node and excess > 0:
                self._started[role] -= not surge.outdated
                yield group.ordinal, surge.id
            elif is_spare and excess >= 0 and self._makes_way(group, role) and self._stop(group, surge):
                yield group.ordinal, surge.id

    def _most_updated(self, role: str) -> tuple[float, str]:
        """The lowest limit, and what the role waits for once it is there."""
        limits = ((x.most_updated.get(role, inf), x.waiting.get(role, "a plugin's limit to rise")) for x in self._paces)
        return min(limits, default=(inf, ""))

    def _makes_way(self, group: Group, role: str) -> bool:
        """Two roles that both need their surge do not, or they would take one node from each other for ever."""
        return self._replacement_waits or (self._needed_surge_waits and not _needs_surge(group, role))

    def _left_without(self, group: Group, replica: Replica) -> int:
        """One that is draining may be unavailable already, as it would need its ready hooks again."""
        available = sum(each.available for each in group.roles[replica.role].staying if each is not replica)
        return available - self._stopping[group.ordinal, replica.role]

    def _stop(self, group: Group, replica: Replica) -> bool:
        """Says whether it may. One that a surge covers takes no turn, as the group that has it may need the nodes."""
        if self._left_without(group, replica) < group.roles[replica.role].budget.desired:
            if self._most_groups is not None and len(self._open_groups - {group.ordinal}) >= self._most_groups:
                return False
            self._open_groups.add(group.ordinal)
        self._stopping[group.ordinal, replica.role] += replica.available
        return True


def _within_budgets(ctx: PlanContext, strategy: Strategy, group: Group) -> list[Decision]:
    if not any(replica.outdated or replica.surge for replica in group.replicas):
        return []
    return [each for role in group.roles.values() for each in admit(role, strategy.roll_role(ctx, role))]


def _subject(group: Group, decision: Decision) -> Replica | None:
    """`None` for one that is to be made."""
    return next((each for each in group.replicas if each.id == decision.replica), None)


def _step(decision: Decision, replica: Replica | None) -> Step | None:
    """`None` for what is never held back: stopping what serves nobody."""
    assert decision.replica is not None
    is_step = decision.action is Action.CREATE or (replica is not None and replica.ready)
    return (decision.group, decision.replica[0], decision.action) if is_step else None


def _has_no_node(ctx: PlanContext, group: Group, replica: Replica, effects: Effects) -> bool:
    """Whether it waits for room: at the scheduler, in a queue, or at a quota that refuses its pods."""
    if replica.ready or replica.teardown:
        return False
    missing = ((POD, names.pod_name(ctx.serving.name, group.ordinal, *replica.id, each)) for each in replica.missing)
    unbound = (pod for pod in replica.pods.values() if not (pod.node or pod.running or pod.terminating))
    return (
        any(cause.reason == "Unschedulable" for cause in replica.causes)
        or any(ctx.snapshot.outcomes.failed_writes.get(each) in _DENIALS for each in missing)
        or any(not effects.waits_until(pod.created + _PLACEMENT_SECONDS) for pod in unbound)
    )


def _is_replacement(group: Group, replica: Replica) -> bool:
    return not (replica.surge or replica.scaling_up or group.protects(replica))


def _needs_surge(group: Group, role: str) -> bool:
    return not group.roles[role].budget.max_unavailable


def _is_down(group: Group) -> bool:
    """A role's scale-up that does not fit must not hold the rollout. A new group counts, as in a Deployment."""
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
        if (replica.teardown or not replica.outdated) and not (group.protects(replica) or replica.scaling_up)
    )
