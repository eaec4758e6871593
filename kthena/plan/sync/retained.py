"""What becomes of a retained companion that no unit asks for at the moment."""

from kthena.api.names import RETAINED_UNTIL
from kthena.k8s.kinds import Kind
from kthena.plan.actions import Write
from kthena.plan.context import PlanContext
from kthena.plan.units import Group
from kthena.plugins.cluster import Cluster
from kthena.render.companions import Companion
from kthena.render.group import GroupObjects, unit_companions
from kthena.state.objects import ObjectView


def has_ended(ctx: PlanContext, group: Group | None, child: ObjectView) -> bool:
    """Whether one of the ends that it is retained until has come."""
    until = child.retained_until or frozenset()
    if child.group is None:
        return "Dropped" in until and not ctx.stopped
    if group is None:
        return False
    replica = group.replica_named(child.role_id)
    if group.is_scaled_away(child.role_id):
        # While a pod is left, the removal may yet be taken back.
        return "Scaled" in until and not (replica.pods if replica and not group.leaving else any(group.pods))
    is_up = group.teardown is None and (child.role_id is None or (replica is not None and replica.teardown is None))
    return "Dropped" in until and is_up


def as_declared_now(ctx: PlanContext, kind: Kind, child: ObjectView) -> Companion | None:
    """What its unit would ask for if it were up, so that an edit of the lifetime reaches it too."""
    objects = _of_unit(ctx, child)
    return next((each for each in objects or () if each.key == (kind, child.name) and each.retained), None)


def release(ctx: PlanContext, kind: Kind, child: ObjectView) -> Write | None:
    """Keeps for good what no hook declares any more, since no later edit of its lifetime could reach it."""
    ends = child.retained_until or frozenset()
    if "Dropped" in ends or not ends & {"Scaled", "Deleted"} or _of_unit(ctx, child) is None:
        return None
    metadata = child.body["metadata"]
    others = [each for each in metadata.get("ownerReferences", ()) if not each.get("controller")]
    patch = {"annotations": {RETAINED_UNTIL: ""}, "ownerReferences": others or None}
    return Write("patch", kind, child.name, {"metadata": patch}, child.uid)


def _of_unit(ctx: PlanContext, child: ObjectView) -> list[Companion] | None:
    """What the child's unit asks for on the update revision. `None` where that cannot be told."""
    blueprint, group = ctx.revisions.blueprint(ctx.update), child.group
    role, _, ordinal = (child.role_id or "").rpartition("-")
    if not (ctx.valid and blueprint and group is not None):
        return None
    if child.role_id and not (role in blueprint.roles and ordinal.isdecimal()):
        return []

    def render(cluster: Cluster) -> GroupObjects:
        objects = GroupObjects()
        about = blueprint.role_context(cluster, group, role, int(ordinal)) if role else None
        objects.of_group = unit_companions(blueprint, about or blueprint.group_context(cluster, group), objects)
        return objects

    objects = ctx.cache.value(("retained", group, child.role_id), blueprint, render, keep=lambda each: not each.errors)
    return None if objects.errors else objects.of_group
