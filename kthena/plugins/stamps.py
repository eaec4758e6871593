"""Stamps, by which a plugin tells whether the object in the cluster is the one that it asks for now.

Comparing the two would not do: the API server and admission webhooks default, respell and rewrite fields.
"""

from collections.abc import Iterable

from kthena.api.names import PREFIX
from kthena.k8s.objects import Object, digest

# Released controllers stored this key and its value. A change to either would edit every stamped object.
_STAMP = PREFIX + "spec-digest"
_ENVELOPE = ("apiVersion", "kind", "metadata", "status")


def stamp(obj: Object, *, ignoring: Iterable[str] = ()) -> Object:
    """Annotates a finished companion with a digest of its content, for `Cluster.is_applied`, and returns it.

    The content is its `spec` or, for a kind such as ConfigMap that has none, its fields other than `metadata`.
    `ignoring` names keys of the content that others decide, such as `replicas` under an autoscaler.
    """
    if isinstance(ignoring, str):
        raise TypeError(f"ignoring takes a list of keys, such as [{ignoring!r}]")
    content = obj["spec"] if "spec" in obj else {key: value for key, value in obj.items() if key not in _ENVELOPE}
    annotations = obj["metadata"].get("annotations") or {}
    obj["metadata"]["annotations"] = annotations | {_STAMP: digest(content | dict.fromkeys(ignoring))}
    return obj


def stamp_of(obj: Object) -> str | None:
    found: str | None = (obj["metadata"].get("annotations") or {}).get(_STAMP)
    return found
