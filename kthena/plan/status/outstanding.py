"""What is left to do before the cluster is as the spec says."""

from collections.abc import Iterator, Sequence

from kthena.plan.actions import Hold
from kthena.plan.context import PlanContext
from kthena.plan.status.conditions import group_names
from kthena.plan.units import Fleet, Group
from kthena.plugins.results import Condition


def unit_waits(ctx: PlanContext, groups: Fleet[Group], *, counted: bool = True) -> Iterator[str]:
    """What is awaited of groups and replicas, the most telling first. `counted`: their number is up to the spec."""
    if starting := [each.ordinal for each in groups.units if not (each.available or each.teardown or each.draining)]:
        yield f"{group_names(ctx, starting)} to be available"
    if draining := [each.ordinal for each in groups.units if each.has_drain]:
        yield f"pods of {group_names(ctx, draining)} to drain"
    if stopping := [each.ordinal for each in groups.units if each.teardown or _is_shrinking(each)]:
        yield f"pods of {group_names(ctx, stopping)} to stop"
    if surging := [each.ordinal for each in groups.units if each.surplus and any(x.surge for x in each.replicas)]:
        yield f"the surge in {group_names(ctx, surging)} to end"
    if counted and (excess := len(groups.units) - groups.budget.desired):
        yield f"{abs(excess)} group{'s' * (abs(excess) > 1)} to be {'removed' if excess > 0 else 'created'}"
    if groups.abandoned:
        yield f"pods of {group_names(ctx, [each.ordinal for each in groups.abandoned])} to stop"


def _is_shrinking(group: Group) -> bool:
    """A surplus that a plugin has pinned is not on its way out."""
    return group.surplus and any(each.teardown for each in group.replicas)


def other_waits(holds: Sequence[Hold], conditions: Sequence[Condition], *, has_work: bool) -> Iterator[str]:
    """`conditions` are the plugins'."""
    yield from (each.message for each in holds if not each.is_lasting)
    if has_work:
        yield "outdated pods have yet to be replaced"
    for each in conditions:
        if each.status if each.type == "Reconciling" else each.parent and not each.status:
            yield f"{each.type} is {each.status if each.status is not None else 'Unknown'}: {each.message}"
