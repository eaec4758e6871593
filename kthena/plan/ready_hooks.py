"""Which ready hooks to call on a pod, and what to record on it."""

from kthena.api import names
from kthena.plan.actions import HookCall
from kthena.plan.situation import Situation
from kthena.plugins.instance import PluginInstance
from kthena.render.blueprint import Blueprint
from kthena.state.pods import PodView

MAX_RETRY_SECONDS = 60


def hook_annotations(situation: Situation, blueprint: Blueprint, pod: PodView) -> dict[str, str]:
    """Asks for the pod's next hook, and gives the annotations to put on the pod."""
    assert pod.place is not None
    hooks = blueprint.chain.ready_hooks(pod.place[1], entry=pod.place[3] == 0)
    keys = {key for key, _ in hooks}
    if not pod.ready:
        # A hook that was added since the pod was made gates it too, but only while that takes nothing away.
        required = pod.hooks_required | (keys - pod.hooks_done)
        return {} if required == pod.hooks_required else {names.READY_HOOKS_REQUIRED: ",".join(sorted(required))}
    done = set(pod.hooks_done)
    for key, instance in hooks:
        if key in done:
            continue
        outcome = situation.memo.outcomes.get((pod.uid, key))
        if outcome is None or outcome.error:
            retry_at = outcome.at + min(MAX_RETRY_SECONDS, 2.0 ** min(outcome.failures - 2, 16)) if outcome else 0
            situation.request_call(_call(situation, blueprint, pod, key, instance), not_before=retry_at)
            break
        situation.wanted_outcomes.add((pod.uid, key))
        done.add(key)
    return {} if done == pod.hooks_done else {names.READY_HOOKS_DONE: ",".join(sorted(done))}


def _call(situation: Situation, blueprint: Blueprint, pod: PodView, key: str, instance: PluginInstance) -> HookCall:
    place, cluster = pod.place, situation.recall.cluster()
    assert place is not None
    return HookCall(
        (pod.uid, key),
        instance,
        "on_pod_ready",
        f"pod {pod.name}",
        lambda: {"pod": pod.body, "ctx": blueprint.pod_context(cluster, *place)},
        lambda result: None,
    )
