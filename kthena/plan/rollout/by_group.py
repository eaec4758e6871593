"""`ServingGroupRollingUpdate`: an outdated group is replaced as a whole."""

from kthena.api.models import ModelServingSpec
from kthena.plan.budgets import Proposal
from kthena.plan.context import PlanContext, RolloutRules
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.units import Fleet, Group


class ByGroup(Strategy):
    def rules(self, spec: ModelServingSpec) -> RolloutRules:
        return RolloutRules({}, mixes_revisions=False)

    def has_work(self, groups: Fleet[Group]) -> bool:
        return any(
            group.ordinal not in groups.protected for group in groups.staying if group.outdated or group.updating
        )

    def allowed_down(self, ctx: PlanContext, groups: Fleet[Group], role: str, per_group: int) -> int:
        return groups.budget.max_unavailable * per_group

    def roll_groups(self, ctx: PlanContext, groups: Fleet[Group]) -> Proposal[Group]:
        outdated = [group for group in groups.units if group.outdated]
        return Proposal("it is outdated", replace=outdated, surge_on=ctx.update, retires_surge=True)
