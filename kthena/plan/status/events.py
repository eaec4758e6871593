"""Upstream's three Normal events."""

from collections.abc import Iterator

from kthena.api import names
from kthena.plan.context import PlanContext
from kthena.plan.units import Fleet, Group
from kthena.plugins.results import Event


def replica_events(ctx: PlanContext, groups: Fleet[Group]) -> Iterator[Event]:
    """One for each change in a role replica's state."""
    announced = ctx.snapshot.outcomes.announced
    for group in groups.units:
        if announced.get(group.ordinal) is group.replica_states or group.teardown:
            continue
        before = announced.get(group.ordinal, {})
        for replica in group.replicas:
            state = group.replica_states[replica.id]
            # A replica that is seen for the first time is news only if it is about to be made.
            if state != before.get(replica.id, state if replica.pods else None):
                who = f"{replica.role}/{names.role_id(*replica.id)} in ServingGroup {ctx.group_name(group.ordinal)}"
                yield Event("Normal", f"Role{state}", f"Role {who} is now {state}")
