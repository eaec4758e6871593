"""What holds for every group throughout one plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kthena.api import names
from kthena.api.budget import Budget
from kthena.api.models import ModelServing, ModelServingSpec, Role
from kthena.k8s.objects import Object
from kthena.plan.actions import MAX_CREATES
from kthena.plan.cache import CacheSession
from kthena.plan.revisions import Revisions
from kthena.plan.update_revision import Target
from kthena.plugins.chain import Chain
from kthena.render.live_spec import LiveSpec
from kthena.state.objects import Holdings
from kthena.state.observed_units import ReplicaId
from kthena.state.pods import Trouble
from kthena.state.record import FailedOn, Record
from kthena.state.snapshot import Snapshot


@dataclass(frozen=True)
class RolloutRules:
    """What a rollout strategy means for the steps that do not know which strategy it is."""

    role_budgets: Mapping[str, Budget]
    """Of each role's replicas in one group, where the strategy has such budgets."""
    mixes_revisions: bool
    """Roles move to the update revision inside a group that stays up."""


class Recovery(NamedTuple):
    policy: str = "RoleRecreate"
    grace_seconds: int = 0


_GENTLEST_FIRST = ("None", "RoleRecreate", "ServingGroupRecreate")


@dataclass(frozen=True, eq=False)
class PlanContext:
    snapshot: Snapshot
    holdings: Holdings
    live: LiveSpec
    record: Record
    """As it is stored, not as this plan will leave it."""
    target: Target
    revisions: Revisions
    rules: RolloutRules
    restart_times: Mapping[str, float]
    """For each role, the time before which its pods must have been replaced."""
    totals: Mapping[str, int]
    """Over all groups, for the roles that a plugin counts."""
    cache: CacheSession
    refusal: Trouble | None = None
    """Why the update revision's pods cannot be made."""
    newly_failed_on: tuple[FailedOn, ...] = ()
    """What the record has yet to hold. A stand-in is made in the very plan that gives up on a node."""

    @cached_property
    def inputs(self) -> object:
        """All of this that the work on one group depends on, for the cache."""
        rules = self.routed, self.front_roles, self.restart_times, self.totals, self.refusal, self.recovery
        return self.revisions.inputs, rules, self.record.parked

    @property
    def now(self) -> float:
        return self.snapshot.now

    @property
    def serving(self) -> ModelServing:
        return self.live.serving

    @property
    def spec(self) -> ModelServingSpec:
        return self.live.serving.spec

    @property
    def old_status(self) -> Object:
        return self.snapshot.serving.get("status") or {}

    @property
    def update(self) -> str:
        return self.target.update

    @property
    def valid(self) -> bool:
        """The spec can be acted on. If not, groups are kept as they are, and healed."""
        return self.target.stands_for_spec

    @cached_property
    def paused(self) -> bool:
        return self.live.flag(names.PAUSE)

    @cached_property
    def stopped(self) -> bool:
        return self.live.flag(names.STOP)

    @property
    def may_update(self) -> bool:
        return self.valid and self.refusal is None

    @property
    def may_roll(self) -> bool:
        return self.may_update and not self.paused

    @cached_property
    def roles_follow_spec(self) -> bool:
        """Every group now takes the spec's roles, whatever its own revision has."""
        return self.rules.mixes_revisions and self.may_roll

    @cached_property
    def routed(self) -> bool:
        """Pods in traffic carry the serving labels."""
        if self.valid and not self.stopped:
            return any(plugin.routes_traffic for plugin in self.live.chain.plugins.values())
        return self.record.routed

    @cached_property
    def front_roles(self) -> frozenset[str]:
        """The roles that the routes are scoped to, which pass requests on to the others. Empty if a route has all."""
        scopes = [each.scope.roles for each in self.chain.instances if each.plugin and each.plugin.routes_traffic]
        return frozenset[str]().union(*scopes) if all(scopes) else frozenset()

    @cached_property
    def chain(self) -> Chain:
        """The last valid chain."""
        blueprint = self.revisions.blueprint(self.update)
        return blueprint.chain if blueprint else self.live.chain

    @cached_property
    def recovery(self) -> Recovery:
        """An invalid spec can make recovery gentler than the last valid one, but never harsher."""
        written = Recovery(self.spec.recovery_policy, self.spec.template.restart_grace_period_seconds)
        if self.valid or not self.record.digest:
            return written
        last = Recovery(*self.record.recovery or ())
        policy = min(written.policy, last.policy, key=_GENTLEST_FIRST.index)
        return Recovery(policy, max(written.grace_seconds, last.grace_seconds))

    @property
    def max_creates(self) -> int:
        """The pods of one role that one plan may make."""
        return max(1, MAX_CREATES // self.live.pod_weight)

    def even_share(self, role: Role) -> int:
        """Its replicas in a group that has no share of its own."""
        return self.totals[role.name] // max(1, self.spec.replicas) if role.name in self.totals else role.replicas

    def total(self, role: Role, groups: int) -> int:
        """Its replicas over all groups, when that many groups are wanted."""
        return groups and self.totals.get(role.name, groups * role.replicas)

    def role_budget(self, role: str, desired: int) -> Budget:
        if role in self.totals and role in self.rules.role_budgets and (settings := self.spec.role(role)):
            return Budget.of(settings, desired)
        return self.rules.role_budgets.get(role) or Budget(desired, 1, 0, 0)

    def group_name(self, ordinal: int) -> str:
        return names.group_name(self.serving.name, ordinal)

    def unit_name(self, group: int, replica: ReplicaId | None) -> str:
        """For messages."""
        return (f"{names.role_id(*replica)} in " if replica else "") + f"group {self.group_name(group)}"
