"""Whether today's plugins make the same pods of a role from two revisions.

Its template and its plugins may be equal in both while its pods are not, since a plugin can look at the other roles.
"""

from dataclasses import replace

from kthena.api.models import PodTemplate
from kthena.api.names import Label
from kthena.k8s.objects import Object, differences, without_nulls
from kthena.plugins.cluster import Cluster
from kthena.plugins.instance import HookError
from kthena.render.blueprint import Blueprint
from kthena.revisions.equality import Comparison
from kthena.revisions.normalize import template_meaning


def compare_rendered(old: Blueprint, new: Blueprint, role: str, cluster: Cluster) -> Comparison:
    """By an entry pod and a worker."""
    if not (old.chain.implementing("on_pod_create") or new.chain.implementing("on_pod_create")):
        return Comparison.SAME
    try:
        for worker in range(min(2, new.roles[role].worker_replicas + 1)):
            before, after = (_meaning(each, role, worker, cluster) for each in (old, new))
            if before == after:
                continue
            # A plugin that is not deterministic, as with a random id, must not make every role differ.
            noise = {path for path, _, _ in differences(before, _meaning(old, role, worker, cluster))}
            if any(path not in noise for path, _, _ in differences(before, after)):
                return Comparison.REPLACE
    except HookError:
        return Comparison.UNKNOWN
    return Comparison.SAME


def _meaning(blueprint: Blueprint, role: str, worker: int, cluster: Cluster) -> Object:
    # Under one label, or a plugin that copies the revision into the pod would make every role differ.
    ctx = replace(blueprint.pod_context(cluster, 0, role, 0, worker), revision="any")
    pod = blueprint.unshaped_pod(ctx)
    pod["metadata"]["labels"] |= dict.fromkeys((Label.REVISION, Label.ROLE_TEMPLATE_HASH), "any")
    blueprint.chain.on_pod_create(pod, ctx)
    metadata = {key: pod["metadata"].get(key) or {} for key in ("labels", "annotations")}
    return template_meaning(PodTemplate.model_validate({"metadata": metadata, "spec": without_nulls(pod["spec"])}))
