"""Which ready hooks to call on a pod, and what to record on it."""

from kthena.api import names
from kthena.plan.actions import Effects, HookCall
from kthena.plan.context import PlanContext
from kthena.plan.plugin_view import cluster_for_call, has_passed, request_call
from kthena.plugins import calls
from kthena.render.blueprint import Blueprint
from kthena.state.pods import PodView


def hook_annotations(ctx: PlanContext, blueprint: Blueprint, pod: PodView, effects: Effects) -> dict[str, str | None]:
    """Asks for the pod's next hook, and gives the annotations to put on the pod."""
    assert pod.place is not None
    hooks = blueprint.chain.ready_hooks(pod.place[1], entry=pod.place[3] == 0)
    keys, required, done = {key for key, _ in hooks}, pod.hooks_required, set(pod.hooks_done)
    if ctx.valid:
        # The pod serves without a hook that has left the chain, so that hook's return must not take it out of traffic.
        required &= keys | done
    if not pod.ready:
        # A hook that was added since the pod was made gates it too. A ready pod is spared that, as it may be serving.
        required |= keys - done
    for key, instance in hooks if pod.ready else ():
        if key in done:
            continue
        # With the revision, as they run again after an update in place.
        if not has_passed(ctx, call_id := (pod.uid, f"{key} {blueprint.label}"), effects):
            call = calls.on_pod_ready(instance, pod.packed, blueprint.pod_context(cluster_for_call(ctx), *pod.place))
            request_call(ctx, HookCall(call_id, f"pod {pod.name}", call), effects)
            break
        done.add(key)
    lists = ((names.READY_HOOKS_REQUIRED, pod.hooks_required, required), (names.READY_HOOKS_DONE, pod.hooks_done, done))
    return {name: ",".join(sorted(new)) or None for name, old, new in lists if new != old}
