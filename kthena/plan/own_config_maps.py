"""The writes for the ConfigMaps that are the controller's own: the record and the roster."""

from collections.abc import Mapping

from kthena.api.names import Label
from kthena.k8s.kinds import CONFIG_MAP
from kthena.k8s.objects import Object
from kthena.plan.actions import Write
from kthena.plan.context import PlanContext
from kthena.render.blueprint import owner_reference


def store(ctx: PlanContext, name: str, data: Mapping[str, str]) -> Write:
    if stored := ctx.snapshot.world.children(CONFIG_MAP).get(name):
        # The body has the resourceVersion that we read, so a controller that has missed a write cannot act.
        return Write("update", CONFIG_MAP, name, stored.body | {"data": data}, stored.uid)
    metadata: Object = {"name": name, "namespace": ctx.serving.namespace, "labels": {Label.NAME: ctx.serving.name}}
    metadata["ownerReferences"] = [owner_reference(ctx.serving)]
    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}
    return Write("create", CONFIG_MAP, name, body)
