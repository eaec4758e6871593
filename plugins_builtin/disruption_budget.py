"""One PodDisruptionBudget over all of a ModelServing's pods.

A budget counts pods, and evicting any one pod can take its group down. Every group that is down lacks at least one
healthy pod, so a budget that lets N pods be missing lets at most N groups be down. That holds however evictions race,
and while the controller is away, as long as the budget never expects fewer pods than could be healthy.
"""

from collections.abc import Iterator
from typing import Any, Literal

from kthena import Condition, Context, Kind, Label, Plugin, ServingContext, hookimpl
from plugins_builtin._group_counts import GroupCount, groups_in

BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")


class DisruptionBudget(Plugin):
    """Keeps node drains from taking down more groups at once than allowed."""

    writes = (BUDGET,)
    takes_no_scope = "a group needs all its pods, so the budget covers them all"

    max_unavailable: GroupCount = 1
    """Groups that evictions may leave down at once. A percentage rounds down. One group always stays."""
    unhealthy_pod_eviction_policy: Literal["IfHealthyBudget", "AlwaysAllow"] = "IfHealthyBudget"
    """`AlwaysAllow` lets a drain evict a pod that is running but not ready even when the budget is spent."""

    @hookimpl
    def serving_companions(self, ctx: ServingContext) -> Iterator[dict[str, Any]]:
        if not ctx.groups:
            return
        # Kubernetes' own count has the pods that no group wants any more, which are healthy until they are deleted.
        pods = max(sum(group.size for group in ctx.groups), _status(ctx).get("expectedPods", 0))
        yield {
            "apiVersion": BUDGET.api_version,
            "kind": BUDGET.kind,
            "metadata": {"name": ctx.model_serving.name},
            "spec": {
                # Not maxUnavailable, which Kubernetes takes from the owner's scale: groups, where it expects pods.
                "minAvailable": max(0, pods - max(0, self._allowed(ctx) - _down_unseen(ctx))),
                "selector": {
                    "matchLabels": {Label.NAME: ctx.model_serving.name},
                    "matchExpressions": [{"key": Label.ROLE_ID, "operator": "Exists"}],
                },
                "unhealthyPodEvictionPolicy": self.unhealthy_pod_eviction_policy,
            },
        }

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        if ctx.groups and not ctx.stopped:
            yield Condition("DisruptionAllowed", *self._verdict(ctx))

    def _verdict(self, ctx: ServingContext) -> tuple[bool | None, str, str]:
        replicas, allowed, status = ctx.model_serving.spec.replicas, self._allowed(ctx), _status(ctx)
        blocks = "so the budget allows no eviction, and a drain of its nodes will not finish"
        if replicas == 1:
            return False, "SingleGroup", f"There is only one group, {blocks}; scale to 2 first"
        if not allowed:
            return False, "ZeroBudget", f"maxUnavailable comes to 0 of {replicas} groups, {blocks}"
        if not status.get("observedGeneration"):
            return None, "BudgetPending", "Kubernetes has not counted the pods yet"
        if not status.get("disruptionsAllowed"):
            return False, "BudgetSpent", "Evictions wait until the groups that are down are back"
        return True, "WithinBudget", f"Evictions may take down {allowed} of {replicas} groups at once"

    def _allowed(self, ctx: Context) -> int:
        replicas = ctx.model_serving.spec.replicas
        return max(0, min(groups_in(self.max_unavailable, replicas), replicas - 1))


def _down_unseen(ctx: ServingContext) -> int:
    """Groups that may serve nothing although the budget misses none of their pods."""
    # Kubernetes counts a Ready pod as healthy, but its group serves only once its ready hooks have passed. If the
    # budget tightened only when the pods turned Ready, an eviction could get in first. So with ready hooks in the
    # chain, every group that is not available counts.
    has_ready_hooks = any(hasattr(plugin, "on_pod_ready") for plugin in ctx.plugins.values())
    idle = sum(group.draining or (has_ready_hooks and not group.available) for group in ctx.groups)
    # A staged rollout may remove a group before it adds the next.
    return idle + max(0, ctx.model_serving.spec.replicas - len(ctx.groups))


def _status(ctx: Context) -> dict[str, Any]:
    status: dict[str, Any] = (ctx.cluster.get(BUDGET, ctx.model_serving.name) or {}).get("status", {})
    return status
