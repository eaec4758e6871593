import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from kthena import (
    Context,
    Gang,
    GroupContext,
    Label,
    Live,
    Plugin,
    Pod,
    Problem,
    effective_requests,
    format_quantity,
    hookimpl,
)

PREFIX = "yunikorn.apache.org/"
# A placeholder must land where the real pod can, so it needs the same constraints.
PLACEMENT = ("nodeSelector", "tolerations", "affinity", "topologySpreadConstraints")


class YunikornGang(Plugin):
    """Makes each group a YuniKorn application, whose room is reserved before any of its pods starts."""

    queue: str | None = None
    """The queue's full name, such as `root.inference`. By default YuniKorn's placement rules choose."""
    style: Live[Literal["Soft", "Hard"]] = "Soft"
    """When the room is not found in time, Soft schedules the pods one by one and Hard fails them."""
    timeout_seconds: Live[int] = Field(default=900, ge=1)
    """How long a partial reservation is held."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if ctx.model_serving.spec.scheduler_name != "yunikorn":
            yield Problem("spec.schedulerName", "must be yunikorn, as no other scheduler knows its gangs")

    @hookimpl
    def podgroup_strategy(self, pods: Sequence[Pod], ctx: GroupContext) -> Gang:
        task_groups = {group["name"]: group for group in _task_groups(pods, ctx)}
        shared = {PREFIX + "queue": self.queue} if self.queue else {}
        # YuniKorn reads the gang from whichever pod it sees first, so all of them carry it.
        shared[PREFIX + "task-groups"] = json.dumps(list(task_groups.values()))
        shared[PREFIX + "schedulingPolicyParameters"] = (
            f"placeholderTimeoutInSeconds={self.timeout_seconds} gangSchedulingStyle={self.style}"
        )

        def annotations(pod: Pod) -> dict[str, str]:
            name = _task_group_name(pod)
            return shared | ({PREFIX + "task-group-name": name} if name in task_groups else {})

        return Gang(pod_labels={"applicationId": _application_id(ctx)}, pod_annotations=annotations)


def _application_id(ctx: GroupContext) -> str:
    """Unique in the cluster, and a label value. A new one reserves the whole group's room again."""
    serving = ctx.model_serving
    # In a role rollout most of the group keeps running, and must not be reserved for twice.
    revision = "" if serving.spec.rolls_by_role else ctx.revision
    identity = f"{serving.namespace}/{serving.metadata.uid}/{ctx.group_name}/{revision}"
    return f"{ctx.group_name[:50]}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def _task_group_name(pod: Pod) -> str:
    labels = pod["metadata"]["labels"]
    return f"{labels[Label.ROLE]}-{'entry' if Label.ENTRY in labels else 'worker'}"


def _task_groups(pods: Sequence[Pod], ctx: GroupContext) -> Iterator[dict[str, Any]]:
    """One for each kind of pod, since all the members of a task group have one size."""
    template = ctx.model_serving.spec.template
    minimums = (template.gang_policy and template.gang_policy.min_role_replicas) or {}
    samples = {_task_group_name(pod): pod for pod in pods}
    for role in template.roles:
        replicas = min(role.replicas, minimums.get(role.name, role.replicas))
        for name, members in (
            (f"{role.name}-entry", replicas),
            (f"{role.name}-worker", replicas * role.worker_replicas),
        ):
            if members and (pod := samples.get(name)):
                size = {resource: format_quantity(amount) for resource, amount in effective_requests(pod).items()}
                placement = {key: pod["spec"][key] for key in PLACEMENT if key in pod["spec"]}
                yield {"name": name, "minMember": members, "minResource": size, **placement}
