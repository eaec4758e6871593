"""Takes in the objects that have a ModelServing's labels and names but no controller, as a StatefulSet does.

They are left by `kubectl delete --cascade=orphan`, and by a restore from backup.
"""

from collections.abc import Iterator

from kthena.api import names
from kthena.api.names import MODEL_SERVING, Label
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD, Kind
from kthena.k8s.objects import Object
from kthena.plan.actions import Write
from kthena.plan.planner import Plan
from kthena.state.objects import Holdings, ObjectView
from kthena.state.pods import PodView


def is_adoptable_pod(pod: PodView, serving_name: str) -> bool:
    # One lost label must not keep a pod out, or its peers would be deleted for it.
    is_labelled = pod.serving_name == serving_name and (pod.revision is not None or not pod.mislabelled)
    return is_labelled and pod.place is not None and pod.owner_uid is None and not pod.terminating


def is_essential(serving_name: str, adoption: Write) -> bool:
    """Whether a plan would take this orphan for lost, and might restart pods. A companion only has its name taken."""
    is_own = adoption.kind == CONFIG_MAP and names.is_own_config_map(serving_name, adoption.name)
    return is_own or adoption.kind in (POD, CONTROLLER_REVISION)


def adoptions(serving: Object, orphans: Holdings, made: Plan) -> list[Write]:
    """The patches that would adopt them, the essential ones first. `made` was planned without them."""
    metadata = serving["metadata"]
    if "deletionTimestamp" in metadata:
        return []
    owner = {"apiVersion": MODEL_SERVING.api_version, "kind": MODEL_SERVING.kind, "controller": True}
    owner |= {"name": metadata["name"], "uid": metadata["uid"], "blockOwnerDeletion": True}
    writes = []
    for kind, view in _adoptable(metadata["name"], orphans, made):
        others = [each for each in view.body["metadata"].get("ownerReferences", ()) if each["uid"] != metadata["uid"]]
        # The version makes the server refuse this if the object has meanwhile got a controller, or is being deleted.
        patch = {"ownerReferences": [*others, owner], "resourceVersion": view.resource_version}
        writes.append(Write("patch", kind, view.name, {"metadata": patch}, view.uid))
    return sorted(writes, key=lambda write: not is_essential(metadata["name"], write))


def _adoptable(serving: str, orphans: Holdings, made: Plan) -> Iterator[tuple[Kind, PodView | ObjectView]]:
    wanted = {write.key for write in made.writes if write.verb == "create"}
    kinds = made.findings.ctx.chain.writes | made.findings.ctx.record.kinds if made.findings else frozenset()
    for kind, views in orphans.objects.items():
        for name, view in views.items():
            if kind == CONTROLLER_REVISION:
                is_ours = name == names.revision_name(serving, view.body["metadata"]["labels"].get(Label.REVISION, ""))
            elif kind == CONFIG_MAP and names.is_own_config_map(serving, name):
                is_ours = True
            else:
                is_ours = (kind, name) in wanted or (kind in kinds and _was_a_companion(serving, view))
            # A retained companion may have to stay without an owner. The executor reclaims it once it is wanted.
            if is_ours and kind.namespaced and not view.terminating and view.retained_until is None:
                yield kind, view
    yield from ((POD, pod) for pod in orphans.pods.values() if is_adoptable_pod(pod, serving))


def _was_a_companion(serving: str, view: ObjectView) -> bool:
    """Of one that is not wanted just now. Upstream's have no annotation, but are named after their group or pod."""
    if f"{view.name}-".startswith(f"{serving}-") and names.APPLIED_FIELDS in view.body["metadata"].get(
        "annotations", {}
    ):
        return True
    place = names.parse_pod_name(serving, view.name)
    return view.group is not None and view.group == (place[0] if place else names.parse_group_name(serving, view.name))
