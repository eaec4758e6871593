from collections.abc import Iterator, Mapping
from fractions import Fraction
from math import floor
from typing import Self

from pydantic import Field, model_validator

from kthena import Context, Pace, Plugin, Problem, RoleState, ServingContext, hookimpl
from plugins_builtin._group_counts import GroupCount, groups_in


class RoleRollout(Plugin):
    """Paces a `RoleRollingUpdate` over all groups, and keeps the changed roles in step."""

    listed_once = True
    takes_no_scope = "it paces all roles together"

    max_unavailable_groups: GroupCount | None = None
    """How many groups may lack a replica at once. A percentage rounds down, to at least one group."""
    max_skew_percent: int | None = Field(None, ge=0, le=100, strict=True)
    """How far one changed role's share of updated, ready replicas may run ahead of another's."""

    @model_validator(mode="after")
    def _limits_something(self) -> Self:
        if self.max_unavailable_groups is None and self.max_skew_percent is None:
            raise ValueError("give maxUnavailableGroups, maxSkewPercent or both")
        if self.max_unavailable_groups in (0, "0%", "00%"):
            raise ValueError("maxUnavailableGroups must be above 0; to lose no replica, set the roles' maxUnavailable")
        return self

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if not ctx.model_serving.spec.rolls_by_role:
            yield Problem("spec.rolloutStrategy.type", "must be RoleRollingUpdate, which is what role-rollout paces")
        if self.max_unavailable_groups is None and len(ctx.model_serving.spec.template.roles) == 1:
            yield Problem("", "has no effect, as maxSkewPercent compares roles and there is only one", warning=True)

    @hookimpl
    def pace_roles(self, ctx: ServingContext) -> Pace:
        groups, most_updated, waiting = None, {}, {}
        if self.max_unavailable_groups is not None:
            groups = max(1, groups_in(self.max_unavailable_groups, ctx.model_serving.spec.replicas))
        if self.max_skew_percent is not None:
            for role, limit, awaited in _limits(ctx.roles, Fraction(self.max_skew_percent, 100)):
                most_updated[role], waiting[role] = limit, awaited
        return Pace(max_unavailable_groups=groups, most_updated=most_updated, waiting=waiting)


def _limits(roles: Mapping[str, RoleState], skew: Fraction) -> Iterator[tuple[str, int, str]]:
    """Each changed role, how many of its replicas may be updated, and what it waits for then."""
    changed = {name: role for name, role in roles.items() if role.changed and role.unprotected}
    shares = {name: Fraction(role.updated, role.unprotected) for name, role in changed.items()}
    for name, role in changed.items():
        share, slowest = min(((shares[other], other) for other in changed if other != name), default=(1, ""))
        if share < 1:
            # One replica past the slowest is always allowed, or two roles of one replica would wait for each other.
            limit = max(floor((share + skew) * role.unprotected), floor(share * role.unprotected) + 1)
            progress = f"{changed[slowest].updated} of its {changed[slowest].unprotected} replicas"
            yield name, limit, f"{slowest} to catch up: {progress} are updated and ready"
