"""What a pod gets as it is created. None of it is part of a revision, so a change here restarts nothing."""

from collections.abc import Sequence

from kthena.k8s.objects import Object
from kthena.plan.actions import Effects
from kthena.plan.context import PlanContext
from kthena.plugins.contexts import PodContext
from kthena.plugins.nodes import NodeFailure
from kthena.plugins.pod_edits import containers
from kthena.plugins.results import Pod

_POLICY = "terminationMessagePolicy"
_MAX_WEIGHT = 100
_MAX_TERMS = 256


def keep_log_tail(ctx: PlanContext, pod: Pod, role: str, *, entry: bool) -> None:
    """Has the kubelet copy the end of a crashed container's log into the pod's status."""
    # `File` is the server's default, so writing it out makes no new revision, and only the live spec shows it.
    live = ctx.spec.role(role) if ctx.valid else None
    template = live and (live.entry_template if entry else live.worker_template or live.entry_template)
    written = (*template.spec.get("initContainers", ()), *template.spec.get("containers", ())) if template else ()
    opted_out = [each.get("name") for each in written if each.get(_POLICY) == "File"]
    for container in containers(pod, init=True):
        if not container.get(_POLICY) and container.get("name") not in opted_out:
            container[_POLICY] = "FallbackToLogsOnError"


def avoid_nodes(ctx: PlanContext, pod: Pod, about: PodContext, effects: Effects) -> None:
    """A preference and never a rule, so that a fault which follows the pod everywhere cannot leave it with no node."""
    failures = tuple(
        NodeFailure(node=each.node, role=each.role, reason=each.reason, seconds_ago=max(0, ctx.now - each.at))
        for each in (*ctx.record.failed_on, *ctx.newly_failed_on)
    )
    nodes, errors = ctx.chain.avoid_nodes(failures, about)
    effects.hook_failed(*errors)
    if not nodes:
        return
    # The pod's lists and mappings may be shared with a plugin's config.
    affinity = pod["spec"]["affinity"] = dict(pod["spec"].get("affinity") or {})
    of_nodes = affinity["nodeAffinity"] = dict(affinity.get("nodeAffinity") or {})
    key = "preferredDuringSchedulingIgnoredDuringExecution"
    of_nodes[key] = _outweighing(of_nodes.get(key) or [], sorted(set(nodes)))


def _outweighing(own: Sequence[Object], nodes: Sequence[str]) -> list[Object]:
    """The scheduler adds the weights up, so ours are repeated until they beat the pod's own preferences."""
    repeats = 1 + sum(each.get("weight", 0) for each in own) // _MAX_WEIGHT
    # A field selector takes one value.
    others = ({"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": [node]}]} for node in nodes)
    terms = [{"weight": _MAX_WEIGHT, "preference": each} for each in others]
    return [*own, *(terms * min(repeats, _MAX_TERMS))[:_MAX_TERMS]]
