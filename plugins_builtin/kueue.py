"""Queues groups with Kueue, as pod groups.

Kueue fixes a Workload's pods when it makes it, and deletes a pod that is one too many. Roles, though, scale and roll
in place. So a group's Workload is only for the role replicas that the group started with, and a replica that comes
later is a Workload of its own. A ConfigMap that goes with the group remembers which replicas those were.
"""

from collections import Counter
from collections.abc import Sequence

from kthena import CONFIG_MAP, Gang, GroupContext, Label, Plugin, Pod, hookimpl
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
    def podgroup_strategy(self, pods: Sequence[Pod], ctx: GroupContext) -> Gang:
        name = f"{ctx.group_name}-kueue"
        founders = _founders(pods, name, ctx)

        def workload(pod: Pod) -> str:
            own = f"{ctx.group_name}-{pod['metadata']['labels'][Label.ROLE_ID]}"
            return ctx.group_name if _identity(pod) in founders else own

        sizes = Counter(map(workload, pods))
        # Kueue's webhook sets `managed` only on pods with no suspending parent.
        labels = {PREFIX + "queue-name": self.queue, PREFIX + "managed": "true"}
        labels |= {PREFIX + "priority-class": self.priority_class} if self.priority_class else {}
        annotations = {
            PREFIX + "pod-group-serving": "true",
            # Without this, a finalizer holds a deleted pod until its replacement exists, which needs the same name.
            PREFIX + "pod-suspending-parent": "kthena",
        }
        roster = {
            "apiVersion": CONFIG_MAP.api_version,
            "kind": CONFIG_MAP.kind,
            "metadata": {"name": name},
            "data": {"replicas": " ".join(sorted(founders))},
        }
        return Gang(
            objects=[roster],
            pod_labels=lambda pod: labels | {PREFIX + "pod-group-name": workload(pod)},
            pod_annotations=lambda pod: annotations | {PREFIX + "pod-group-total-count": str(sizes[workload(pod)])},
        )


def _founders(pods: Sequence[Pod], roster: str, ctx: GroupContext) -> set[str]:
    """The role replicas in the group's own Workload. One that has left cannot return: its place may be gone."""
    if stored := ctx.cluster.get(CONFIG_MAP, roster):
        return set(stored.get("data", {}).get("replicas", "").split()).intersection(map(_identity, pods))
    if ctx.model_serving.spec.rolls_by_role:
        # A shared Workload would keep the quota of each old replica, which its successor needs.
        return set()
    return set(map(_identity, required_pods(role_gangs(pods, ctx))))


def _identity(pod: Pod) -> str:
    """With the template, as a Workload has no place for a pod of another shape."""
    labels = pod["metadata"]["labels"]
    return f"{labels[Label.ROLE_ID]}@{labels[Label.ROLE_TEMPLATE_HASH]}"
