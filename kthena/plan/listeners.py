"""The hooks that only hear of things: of events, and of pods that are gone."""

from collections.abc import Iterator
from dataclasses import dataclass

from kthena.api.names import Label
from kthena.k8s.objects import pack
from kthena.plan.actions import HookCall
from kthena.plan.context import PlanContext
from kthena.plan.plugin_view import cluster_for_call
from kthena.plugins import calls
from kthena.plugins.chain import Chain
from kthena.plugins.contexts import Context
from kthena.plugins.results import Event
from kthena.state.roster import Listed


@dataclass(frozen=True)
class Listeners:
    """It outlives its plan: some events come only from carrying that out, and a deleted ModelServing has no plan."""

    chain: Chain
    about: Context

    @classmethod
    def of(cls, ctx: PlanContext) -> "Listeners | None":
        if ctx.chain.implementing("on_event") or ctx.chain.implementing("on_pod_removed"):
            return cls(ctx.chain, ctx.live.context(cluster_for_call(ctx)))
        return None

    def event_calls(self, event: Event) -> Iterator[HookCall]:
        for position, instance in enumerate(self.chain.implementing("on_event")):
            call = calls.on_event(instance, event, self.about)
            yield HookCall(("event", str(position)), f"event {event.reason}", call)

    def removal_calls(self, uid: str, listed: Listed) -> Iterator[HookCall]:
        pod = listed.as_pod(uid, self.about.model_serving.namespace)
        labels = pod["metadata"]["labels"]
        for position, instance in enumerate(self.chain.implementing("on_pod_removed")):
            if instance.scope.covers(labels.get(Label.ROLE, ""), entry=Label.ENTRY in labels):
                call = calls.on_pod_removed(instance, pack(pod), self.about)
                yield HookCall((uid, f"removed {instance.name} {position}"), f"pod {listed.name}", call)
