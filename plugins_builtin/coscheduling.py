from collections.abc import Collection, Iterator, Sequence

from pydantic import Field

from kthena import Context, Gang, GroupContext, Kind, Live, Plugin, Pod, Problem, hookimpl
from plugins_builtin._gangs import priority_problems, required_pods, role_gangs, total_requests

POD_GROUP = Kind("scheduling.x-k8s.io/v1alpha1", "PodGroup", "podgroups")
GROUP_LABEL = "scheduling.x-k8s.io/pod-group"


class Coscheduling(Plugin):
    """Gives each group a PodGroup for the coscheduling plugin of scheduler-plugins."""

    writes = (POD_GROUP,)

    schedule_timeout_seconds: Live[int | None] = Field(default=None, ge=1, lt=2**31, strict=True)
    """How long placed pods hold their nodes while the rest of the gang is placed. The scheduler's own by default."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        # It is the CRD's default, so this is what forgetting the field looks like.
        if ctx.model_serving.spec.scheduler_name == "volcano":
            yield Problem(
                "spec.schedulerName",
                "is volcano, which ignores coscheduling's PodGroups; name the scheduler that runs the plugin, "
                "such as scheduler-plugins-scheduler",
            )
        yield from priority_problems(ctx, "coscheduling needs one priority in a gang", unset_is_a_class=True)

    @hookimpl
    def podgroup_strategy(self, pods: Sequence[Pod], ctx: GroupContext, added: Collection[str]) -> Gang:
        required = required_pods(role_gangs(pods, ctx, added))
        pod_group = {
            "apiVersion": POD_GROUP.api_version,
            "kind": POD_GROUP.kind,
            "metadata": {"name": ctx.group_name},
            "spec": {
                # The CRD refuses 0.
                "minMember": max(1, len(required)),
                "minResources": total_requests(required),
                "scheduleTimeoutSeconds": self.schedule_timeout_seconds,
            },
        }
        return Gang(objects=[pod_group], pod_labels={GROUP_LABEL: ctx.group_name})
