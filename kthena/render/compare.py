"""Whether today's plugins make the same pods of a role from two revisions, or pods that differ only in images.

Its template and its plugins may be equal in both while its pods are not, since a plugin can look at the other roles.
"""

from dataclasses import replace

from kthena.api.models import PodTemplate
from kthena.api.names import Label
from kthena.k8s.objects import Object, differences, without_nulls
from kthena.k8s.pods import is_restarted, long_running
from kthena.plugins.cluster import Cluster
from kthena.plugins.instance import HookError
from kthena.render.blueprint import Blueprint
from kthena.revisions.equality import Comparison
from kthena.revisions.normalize import default_pull_policy, template_meaning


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
    return _pod_meaning(pod)


def image_changes(old: Object, new: Object) -> dict[str, str] | None:
    """The new images by container, if a kubelet can turn the one pod into the other. It changes its arguments."""
    before, after = (_take_images(pod) for pod in (old, new))
    if _pod_meaning(old) != _pod_meaning(new):
        return None
    changes = {name: image for name, image in after.items() if before[name] != image}
    # Under another restart policy, the pod could end with the container that is stopped.
    is_safe = all(is_restarted(new, each, 0) for each in long_running(new) if each["name"] in changes)
    return changes if is_safe and all(changes.values()) else None


def _take_images(pod: Object) -> dict[str, str]:
    images = {}
    for container in long_running(pod):
        image = images[container.setdefault("name", "")] = container.pop("image", "")
        # The default follows from the image, and cannot be changed on a pod.
        container["imagePullPolicy"] = container.get("imagePullPolicy") or default_pull_policy(image)
    return images


def _pod_meaning(pod: Object) -> Object:
    metadata = {key: pod["metadata"].get(key) or {} for key in ("labels", "annotations")}
    return template_meaning(PodTemplate.model_validate({"metadata": metadata, "spec": without_nulls(pod["spec"])}))
