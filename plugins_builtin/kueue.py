"""Queues groups with Kueue, as pod groups.

Kueue fixes a Workload's pods when it makes it, and deletes a pod that is one too many. Roles, though, scale and roll
in place. So a group's Workload is only for the role replicas that the group started with, and a replica that comes
later is a Workload of its own. A ConfigMap that goes with the group remembers which replicas those were.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kthena import CONFIG_MAP, Gang, GroupContext, Label, Plugin, Pod, RoleContext, hookimpl
from plugins_builtin._gangs import required_pods, role_gangs
from plugins_builtin._name_types import LabelValue

PREFIX = "kueue.x-k8s.io/"


class Kueue(Plugin):
    """Has Kueue admit each group as a whole, against a LocalQueue's quota."""

    writes = (CONFIG_MAP,)
    takes_no_target = "an entry pod and its workers are admitted together"

    queue: LabelValue
    """The LocalQueue, in the ModelServing's namespace."""
    priority_class: LabelValue | None = None
    """A WorkloadPriorityClass. Without one, Kueue goes by the pods' own priority."""

    @hookimpl
    def podgroup_strategy(
        self, pods: Sequence[Pod], ctx: GroupContext, added: Collection[str], held: Sequence[Pod], from_scratch: bool
    ) -> Gang:
        # A Workload goes with its pods. The next one must not count a founder that now waits for the others.
        roster = _next_roster(None if from_scratch else _Roster.stored(ctx), pods, held, added, ctx)

        def workload(pod: Pod) -> str:
            own = f"{ctx.group_name}-{_role_id(pod)}"
            if _role_id(pod) in roster.split and Label.ENTRY not in pod["metadata"]["labels"]:
                return f"{own}-workers"
            return ctx.group_name if _role_id(pod) in roster.founders else own

        sizes = Counter(map(workload, (*pods, *held)))
        # Kueue's webhook sets `managed` only on pods with no suspending parent.
        labels = {PREFIX + "queue-name": self.queue, PREFIX + "managed": "true"}
        labels |= {PREFIX + "priority-class": self.priority_class} if self.priority_class else {}
        annotations = {
            PREFIX + "pod-group-serving": "true",
            # Without this, a finalizer holds a deleted pod until its replacement exists, which needs the same name.
            PREFIX + "pod-suspending-parent": "kthena",
        }
        return Gang(
            objects=[roster.as_config_map(ctx)],
            pod_labels=lambda pod: labels | {PREFIX + "pod-group-name": workload(pod)},
            pod_annotations=lambda pod: annotations | {PREFIX + "pod-group-total-count": str(sizes[workload(pod)])},
        )

    @hookimpl
    def pin_replica(self, ctx: RoleContext) -> str | None:
        # Kueue evicts a Workload that stays short of pods for as long as its `waitForPodsReady` allows.
        roster = _Roster.stored(ctx)
        if roster and ctx.role_id in roster.founders:
            by_role = ctx.model_serving.spec.rolls_by_role
            remedy = "stopping and resuming the ModelServing" if by_role else "`kthena rollout restart`"
            return f"Kueue's Workload {ctx.group_name} cannot shrink; {remedy} starts a smaller one"
        return None


class _Roster(NamedTuple):
    founders: Mapping[str, str]
    """The role ids in the group's own Workload, each with the hash of its template."""
    split: Collection[str]
    """The role ids whose workers start after their entry pod, and so have a Workload of their own."""

    @classmethod
    def stored(cls, ctx: GroupContext) -> "_Roster | None":
        if (found := ctx.cluster.get(CONFIG_MAP, f"{ctx.group_name}-kueue")) is None:
            return None
        replicas, split = (found.get("data", {}).get(key, "").split() for key in ("replicas", "split"))
        return cls({role_id: shape for role_id, _, shape in (each.partition("@") for each in replicas)}, split)

    def as_config_map(self, ctx: GroupContext) -> dict[str, Any]:
        data = {"replicas": " ".join(sorted(f"{role_id}@{shape}" for role_id, shape in self.founders.items()))}
        return {
            "apiVersion": CONFIG_MAP.api_version,
            "kind": CONFIG_MAP.kind,
            "metadata": {"name": f"{ctx.group_name}-kueue"},
            "data": data | ({"split": " ".join(sorted(self.split))} if self.split else {}),
        }


def _next_roster(
    stored: _Roster | None, pods: Sequence[Pod], held: Sequence[Pod], added: Collection[str], ctx: GroupContext
) -> _Roster:
    shapes = {_role_id(pod): pod["metadata"]["labels"][Label.ROLE_TEMPLATE_HASH] for pod in (*pods, *held)}
    by_role = ctx.model_serving.spec.rolls_by_role
    split = set(map(_role_id, pods)).intersection(map(_role_id, held))
    if stored is None:
        # In a role rollout, a shared Workload would keep the quota of each old replica, which its successor needs.
        first = [] if by_role else required_pods(role_gangs(pods, ctx, added))
        return _Roster({role_id: shapes[role_id] for role_id in map(_role_id, first)}, split)
    # A founder that has left cannot return, and a Workload has no place for a pod of another shape. In a group
    # rollout a template changes only by an update in place, which keeps the shape.
    founders = {
        role_id: shapes[role_id]
        for role_id, shape in stored.founders.items()
        if role_id in shapes and (shape == shapes[role_id] or not by_role)
    }
    return _Roster(founders, (split - founders.keys()) | (shapes.keys() & stored.split))


def _role_id(pod: Pod) -> str:
    role_id: str = pod["metadata"]["labels"][Label.ROLE_ID]
    return role_id
