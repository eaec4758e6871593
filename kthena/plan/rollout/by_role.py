"""`RoleRollingUpdate`: outdated role replicas are replaced in all groups at once, each role within its own budget."""

from dataclasses import replace

from kthena.api.budget import Budget
from kthena.api.models import ModelServingSpec
from kthena.plan.budgets import Proposal
from kthena.plan.context import PlanContext, RolloutRules
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.units import Fleet, Group, Replica


class ByRole(Strategy):
    can_be_steered = False

    def rules(self, spec: ModelServingSpec) -> RolloutRules:
        budgets = {role.name: Budget.of(role, role.replicas) for role in spec.template.roles}
        return RolloutRules(budgets, mixes_revisions=True)

    def group_budget(self, spec: ModelServingSpec, desired: int) -> Budget:
        return replace(super().group_budget(spec, desired), partition=0)

    def has_work(self, groups: Fleet[Group]) -> bool:
        return any(_has_work(group) for group in groups.staying if group.outdated or group.updating)

    def allowed_down(self, ctx: PlanContext, groups: Fleet[Group], role: str, per_group: int) -> int:
        return max(1, groups.budget.desired) * ctx.role_budget(role, per_group).max_unavailable

    def roll_role(self, ctx: PlanContext, replicas: Fleet[Replica]) -> Proposal[Replica]:
        outdated = [replica for replica in replicas.units if replica.outdated]
        return Proposal("it is outdated", replace=outdated, surge_on=ctx.update, retires_surge=True)


def _has_work(group: Group) -> bool:
    lacks_role = any(fleet.budget.desired and not fleet.units for fleet in group.roles.values())
    return (lacks_role and group.outdated) or any(each.outdated and not group.protects(each) for each in group.staying)
