"""Asks `hold_pod` about the pods that are due to be made."""

from collections.abc import Sequence

from kthena.plan.actions import Effects, Hold
from kthena.plan.context import PlanContext
from kthena.plan.units import Group, Replica
from kthena.plugins.instance import HookError
from kthena.plugins.roles import Start
from kthena.state.observed_units import ReplicaId


def held_pods(
    ctx: PlanContext, group: Group, lacking: Sequence[Replica], effects: Effects
) -> dict[ReplicaId, frozenset[int]]:
    """The worker indexes that must wait, by replica."""
    held = {}
    for replica in (each for each in lacking if ctx.revisions.can_render(each.revision, each.role)):
        blueprint = ctx.revisions.blueprint(replica.revision)
        if not (blueprint and blueprint.chain.implementing("hold_pod")):
            continue
        start, cluster, waits = _start(group, replica), ctx.cache.cluster(), {}
        for worker in replica.missing:
            try:
                why = blueprint.chain.hold_pod(
                    start, blueprint.pod_context(cluster, group.ordinal, *replica.id, worker)
                )
            except HookError as error:
                effects.hook_failed(error)
                why = "a plugin that is failing"
            if why:
                waits[worker] = why
        if waits:
            held[replica.id], name = frozenset(waits), ctx.unit_name(group.ordinal, replica.id)
            who = f"{name} waits" if 0 in waits else f"the workers of {name} wait"
            message = f"{who} for {waits[min(waits)]}"
            effects.holds.append(Hold("RolesStarted", "WaitingToStart", replica.role, message))
    return held


def _start(group: Group, replica: Replica) -> Start:
    wanted = {role: fleet for role, fleet in group.roles.items() if fleet.budget.desired}
    down = frozenset(role for role, fleet in wanted.items() if not any(each.serving for each in fleet.units))
    if (entry := replica.pods.get(0)) is None:
        return Start(roles_down=down, entry="Absent")
    return Start(roles_down=down, entry="Ready" if entry.ready else "Running" if entry.running else "Pending")
