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
    is_named = pod.serving_name == serving_name and pod.place is not None and not pod.mislabelled
    return is_named and pod.owner_uid is None and not pod.terminating


def adoptions(serving: Object, orphans: Holdings, made: Plan) -> list[Write]:
    """While there are any, `made` was planned without them, and must not be carried out."""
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
    return writes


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
                is_ours = (kind, name) in wanted or (kind in kinds and _is_named_after_unit(serving, view))
            if is_ours and kind.namespaced and not view.terminating:
                yield kind, view
    yield from ((POD, pod) for pod in orphans.pods.values() if is_adoptable_pod(pod, serving))


def _is_named_after_unit(serving: str, view: ObjectView) -> bool:
    place = names.parse_pod_name(serving, view.name)
    return view.group is not None and view.group == (place[0] if place else names.parse_group_name(serving, view.name))
