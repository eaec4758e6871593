"""A provisioner that gives every claim a folder on the node. Kubernetes' own controller binds them."""

import asyncio
from functools import partial

from kthena.client.client import Client
from kthena.client.informer import Informer
from kthena.client.store import Store
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object
from kthena.sandbox.api import insist
from kthena.state.objects import ObjectView, view_object

_CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
_VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", namespaced=False)
# A real node has a /var/lib of its own, which goes with it.
_FOLDER = "/var/lib/volumes"


async def provision(client: Client) -> None:
    store = Store(view_object)
    async with asyncio.TaskGroup() as tasks:

        def changed(old: ObjectView | None, new: ObjectView | None) -> None:
            if new and (old is None or old.uid != new.uid) and _wants_new_volume(claim := new.body):
                tasks.create_task(insist(partial(client.create, _VOLUME, None, _volume_for(claim))))

        store.on_change = changed
        await Informer(client, store, _CLAIM, None, {}).run()


def _wants_new_volume(claim: Object) -> bool:
    spec = claim["spec"]
    return not (spec.get("volumeName") or spec.get("selector") or spec.get("storageClassName") == "")


def _volume_for(claim: Object) -> Object:
    metadata, wanted = claim["metadata"], claim["spec"]
    spec = {key: wanted[key] for key in ("accessModes", "storageClassName", "volumeMode") if key in wanted} | {
        "capacity": wanted["resources"]["requests"],
        "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        "hostPath": {"path": f"{_FOLDER}/{metadata['uid']}", "type": "DirectoryOrCreate"},
    }
    return {"metadata": {"name": f"pvc-{metadata['uid']}"}, "spec": spec}
