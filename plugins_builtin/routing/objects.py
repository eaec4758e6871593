"""Building the objects that routing plugins return."""

import hashlib
from typing import Any

import orjson

from kthena import Context, Kind

Object = dict[str, Any]
PREFIX = "modelserving.volcano.sh/"
_COMPONENT = "app.kubernetes.io/component"


def app_labels(ctx: Context, component: str) -> dict[str, str]:
    return {
        "app.kubernetes.io/name": ctx.model_serving.name,
        _COMPONENT: f"modelserving-{component}",
        "app.kubernetes.io/part-of": "modelserving",
    }


def has_component(obj: Object, component: str) -> bool:
    return bool(obj["metadata"].get("labels", {}).get(_COMPONENT) == f"modelserving-{component}")


def manifest(kind: Kind, name: str, labels: dict[str, str], **payload: Any) -> Object:
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": name, "labels": labels}, **payload}


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def annotation(obj: Object | None, key: str) -> str | None:
    value: str | None = (obj["metadata"].get("annotations") or {}).get(key) if obj else None
    return value


def annotate(obj: Object, key: str, value: str) -> None:
    obj["metadata"].setdefault("annotations", {})[key] = value
