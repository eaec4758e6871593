"""What `kubectl apply` makes of an object that exists, worked out with no request."""

from typing import Any

import orjson

from kthena.k8s.objects import Object, clone, merge_patch

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def applied(live: Object, written: Object) -> Object:
    """A field that the file omits goes if the last apply set it, and stays otherwise. Lists are replaced whole."""
    wanted = _settable(written)
    # A scale or a status is never the manifest's. Of the other managers, the one that deploys it has the most fields.
    managers = live["metadata"].get("managedFields", ())
    writers = (each for each in managers if not each.get("subresource"))
    main: Object = max(writers, key=lambda each: len(orjson.dumps(each.get("fieldsV1"))), default={})
    if main.get("operation") == "Apply":
        others = [each.get("fieldsV1", {}) for each in managers if each is not main]
        dropped = _dropped_by_server(main.get("fieldsV1", {}), others, wanted)
    else:
        dropped = _dropped_by_client(_settable(_last_applied(live)), wanted)
    result: Object = clone(merge_patch(merge_patch(live, dropped), wanted))
    return result


def _settable(obj: Object) -> Object:
    metadata = obj["metadata"] if isinstance(obj.get("metadata"), dict) else {}
    own = {key: value for key, value in metadata.items() if key in ("labels", "annotations")}
    # kubectl always sends an annotation of its own, so it never drops them all.
    return {key: value for key, value in obj.items() if key != "status"} | {"metadata": {"annotations": {}} | own}


def _last_applied(live: Object) -> Object:
    try:
        last: Any = orjson.loads(live["metadata"].get("annotations", {}).get(LAST_APPLIED, ""))
    except orjson.JSONDecodeError:
        return {}
    return last if isinstance(last, dict) else {}


def _dropped_by_client(last: Object, wanted: Object) -> Object:
    """As a merge patch."""
    patch: Object = {}
    for key, value in last.items():
        if key not in wanted:
            patch[key] = None
        elif isinstance(value, dict) and isinstance(wanted[key], dict):
            patch[key] = _dropped_by_client(value, wanted[key])
    return patch


def _dropped_by_server(owned: Object, others: list[Object], wanted: Any) -> Object:
    """The same, from `managedFields`. Server-side apply keeps a field that another manager has too."""
    patch: Object = {}
    for field, inner in owned.items() if isinstance(wanted, dict) else ():
        key, shared = field.removeprefix("f:"), [each[field] for each in others if field in each]
        if key == field:
            continue
        if key not in wanted and not shared:
            patch[key] = None
        elif within := _dropped_by_server(inner, shared, wanted.get(key, {})):
            patch[key] = within
    return patch
