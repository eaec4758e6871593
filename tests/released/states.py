"""Takes a namespace out of a cluster, puts it into another, and tells what becomes of its pods."""

import json
import re
import time

from kthena import MODEL_SERVING, Kind, Label, find_condition
from kthena.k8s.kinds import POD
from kthena.k8s.times import format_time, parse_time
from tests.support.site import image

HTTP_ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")
_KEPT_METADATA = ("name", "labels", "annotations", "ownerReferences", "finalizers")
# As text, or as seconds since the epoch inside the record.
_TIME = re.compile(r"(?P<text>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)|(?<=[:,\[])(?P<seconds>\d{10})(?=[.,\]}])")


def restore(site, recording, seconds_later=0):
    """Creates the recorded objects as if they had been recorded that long ago. No controller may be running."""
    text = _shifted(json.dumps(recording["objects"]), round(time.time() - recording["at"] - seconds_later))
    text = text.replace(recording["namespace"], site.namespace)
    # Owners come first, and each gets a new uid.
    for index in range(len(recording["objects"])):
        obj = json.loads(text)[index]
        text = text.replace(obj["metadata"]["uid"], _create(site, obj)["metadata"]["uid"])


def _shifted(text, seconds):
    def shift(match):
        return format_time(parse_time(match[0]) + seconds) if match["text"] else str(int(match[0]) + seconds)

    return _TIME.sub(shift, text)


def _create(site, obj):
    metadata, kind = obj["metadata"], site.api.kind_of(obj)
    name, body = metadata["name"], {key: value for key, value in obj.items() if key != "status"}
    if obj["kind"] == "Service" and obj["spec"]["clusterIP"] != "None":
        del body["spec"]["clusterIP"], body["spec"]["clusterIPs"]
    kept = {key: metadata[key] for key in _KEPT_METADATA if key in metadata}
    created = site.api.create(body | {"metadata": kept}, site.namespace)
    if kind == POD:
        # The simulated node reports a pod once, and must not do so after us.
        site.until(lambda: find_condition(site.get(POD, name), "Ready"), f"the node to report {name}")
        site.set_status(name, obj["status"])
    elif obj.get("status"):
        site.patch(kind, name, {"status": _at_first_generation(obj["status"], metadata.get("generation"))}, "status")
    if "managedFields" in metadata:
        site.patch(kind, name, {"metadata": {"managedFields": metadata["managedFields"]}})
    return created


def _at_first_generation(status, generation):
    def renumber(fields):
        if "observedGeneration" in fields:
            fields["observedGeneration"] = int(fields["observedGeneration"] == generation)
        return fields

    return json.loads(json.dumps(status), object_hook=renumber)


def perform(site, step):
    """A step is JSON, so that a recording holds all that its test needs."""
    ((verb, argument),) = step.items()
    if verb == "patch":
        site.patch(MODEL_SERVING, "llm", argument)
    elif verb == "lose":
        site.delete(POD, argument)
    elif verb == "ready":
        site.set_ready(argument)
    elif verb == "rollout":
        done = site.kthena("rollout", argument, "llm")
        assert done.returncode == 0, done.stderr


def outcome(site, first_uids):
    """What a user would see: each pod, the traffic, and the status's counts and revisions."""
    pods = {
        name: {
            "image": image(pod),
            "kept": first_uids.get(name) == pod["metadata"]["uid"],
            "serving": Label.SERVING in pod["metadata"]["labels"],
        }
        if "deletionTimestamp" not in pod["metadata"]
        else "terminating"
        for name, pod in site.pods().items()
    }
    weights = [
        {each["name"]: each["weight"] for each in rule["backendRefs"]}
        for route in site.list(HTTP_ROUTE)
        for rule in route["spec"]["rules"]
    ]
    fields = ("replicas", "availableReplicas", "updatedReplicas", "currentRevision", "updateRevision")
    status = site.get()
    rolled_out = (find_condition(status, "RolledOut") or {}).get("reason")
    counts = {key: status["status"].get(key) for key in fields}
    return {"pods": pods, "weights": weights, "status": counts, "rolledOut": rolled_out}
