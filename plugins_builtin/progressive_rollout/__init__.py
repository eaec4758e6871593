"""Knative's staged rollout, for a fixed number of groups: counts lead, and traffic follows the ready ones."""

from collections.abc import Iterator

from kthena import Context, Plugin, Problem, Rollout, ServingContext, Step, hookimpl
from plugins_builtin.progressive_rollout.config import Config
from plugins_builtin.progressive_rollout.stages import Stages


class ProgressiveRollout(Config, Plugin):
    """Moves groups and traffic to a new revision in stages, and rolls back when a stage fails."""

    listed_once = True
    takes_no_roles = "progressive-rollout moves whole groups"

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        spec = ctx.model_serving.spec
        if spec.rolls_by_role:
            yield Problem(
                "spec.rolloutStrategy.type",
                "progressive-rollout moves whole groups, so it cannot be used with RoleRollingUpdate",
            )

    @hookimpl
    def steer_rollout(self, rollout: Rollout, ctx: ServingContext) -> Step:
        return Stages(self, rollout, ctx.groups, ctx.update_revision).step()
