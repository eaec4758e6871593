"""What the planner asks of a rollout strategy."""

from abc import ABC, abstractmethod

from kthena.api.budget import Budget
from kthena.api.models import ModelServingSpec
from kthena.plan import scaling
from kthena.plan.actions import Effects
from kthena.plan.budgets import Proposal
from kthena.plan.context import PlanContext, RolloutRules
from kthena.plan.units import Fleet, Group, Replica


class Strategy(ABC):
    """The defaults replace nothing, and clear away a surge that another strategy has left."""

    can_be_steered = True

    @abstractmethod
    def rules(self, spec: ModelServingSpec) -> RolloutRules: ...

    def group_budget(self, spec: ModelServingSpec, desired: int) -> Budget:
        return Budget.of(spec.rolling_update, desired)

    @abstractmethod
    def has_work(self, groups: Fleet[Group]) -> bool:
        """Whether anything is left for it to replace."""

    @abstractmethod
    def allowed_down(self, ctx: PlanContext, groups: Fleet[Group], role: str, per_group: int) -> int:
        """How many replicas of a role, over all groups, it may take down while the role still counts as ready."""

    def scale(self, ctx: PlanContext, groups: Fleet[Group], current: str, effects: Effects) -> Proposal[Group]:
        return scaling.scale_groups(ctx, groups, current, effects)

    def roll_groups(self, ctx: PlanContext, groups: Fleet[Group]) -> Proposal[Group]:
        """Asked after scaling, and only while the rollout may go on."""
        return Proposal("", retires_surge=True)

    def roll_role(self, ctx: PlanContext, replicas: Fleet[Replica]) -> Proposal[Replica]:
        """Likewise, for one role in one group. The answer may depend on nothing but its arguments and the spec."""
        return Proposal("", retires_surge=True)
