"""The selector of the scale subresource. It finds one pod in each group, since an autoscaler takes pods for groups."""

from typing import NamedTuple

from kthena.api import names
from kthena.api.names import Label
from kthena.plan.context import PlanContext
from kthena.plan.units import Fleet, Group, Replica


class Sample(NamedTuple):
    role: str
    by_label: bool
    """Some group has no replica 0 of the role, so upstream's selector would miss it."""

    def selector(self, serving: str) -> str:
        which = f"{names.SAMPLE}=true" if self.by_label else f"{Label.ROLE_ID}={names.role_id(self.role, 0)}"
        return f"{Label.ENTRY}=true,{Label.NAME}={serving},{which},{Label.ROLE}={self.role}"

    def labels(self, group: Group, replica: Replica) -> bool:
        """Whether the replica's entry pod should have the label."""
        return self.by_label and replica.role == self.role and replica in group.roles[self.role].staying[:1]


def find_sample(ctx: PlanContext, groups: Fleet[Group]) -> Sample | None:
    """`None` while the spec is invalid, when the selector and the labels stay as they are."""
    if not ctx.valid:
        return None
    # A role that is counted by itself has a selector of its own, and two autoscalers stop if theirs overlap.
    role = min(ctx.spec.template.roles, key=lambda each: (each.replicas <= 0, each.name in ctx.totals)).name
    fleets = (group.roles[role] for group in groups.staying if role in group.roles)
    return Sample(role, any(fleet.staying and fleet.staying[0].ordinal for fleet in fleets))
