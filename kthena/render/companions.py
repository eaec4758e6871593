"""Companion objects: making a plugin's object ours, and merging it into the one in the cluster.

The merge is three-way, like `kubectl apply`. An annotation lists the keys that we last set, so a key that a plugin
drops is removed while the server's defaults and other owners' keys stay. Server-side apply cannot serve here: it
cannot create an object without taking over one that is someone else's.
"""

from base64 import b64encode
from dataclasses import dataclass
from typing import Any

import orjson

from kthena.api import names
from kthena.api.models import ModelServing
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, canonical, digest, pack
from kthena.k8s.quantity import holds_quantity, same_quantity
from kthena.plugins.checks import Declared
from kthena.render.blueprint import owner_reference

Key = tuple[Kind, str]

# Others add named items to these lists: injected sidecars, generated pull secrets.
_SHARED_LISTS = frozenset({"containers", "initContainers", "volumes", "volumeMounts", "imagePullSecrets", "secrets"})
# In these an empty value is a value.
_TEXT_MAPS = frozenset({"data", "labels", "annotations"})
# A key added to one of these changes what the whole means, so nobody shares them.
_WHOLE_MAPS = frozenset({"selector", "matchLabels"})


@dataclass(frozen=True, slots=True)
class Companion:
    """An object as we want it, packed, since thousands are kept."""

    kind: Kind
    name: str
    packed: bytes
    digest: str
    plugin: str
    replaceable: bool

    @property
    def key(self) -> Key:
        return self.kind, self.name

    @property
    def body(self) -> Object:
        body: Object = orjson.loads(self.packed)
        return body


def own(declared: Declared, serving: ModelServing, labels: dict[str, str], *, blocking: bool = True) -> Companion:
    written = declared.body["metadata"]
    # These labels say which unit the object belongs to, so a plugin cannot set them.
    unit_keys = (names.Label.GROUP_NAME, names.Label.ROLE_ID)
    metadata = {
        "name": written["name"],
        "labels": {key: value for key, value in written.get("labels", {}).items() if key not in unit_keys} | labels,
        "annotations": written.get("annotations", {}),
    }
    body = {key: value for key, value in declared.body.items() if key != "status"} | {"metadata": metadata}
    if declared.kind.resource == "secrets" and isinstance(body.get("stringData"), dict):
        # The server moves it into `data`, where it has to be compared.
        encoded = {key: b64encode(str(text).encode()).decode() for key, text in body.pop("stringData").items()}
        body["data"] = body.get("data", {}) | encoded
    metadata["annotations"] = metadata["annotations"] | {names.APPLIED_FIELDS: canonical(_keys(body, "")).decode()}
    if declared.kind.namespaced:
        metadata |= {"namespace": serving.namespace, "ownerReferences": [owner_reference(serving, blocking=blocking)]}
    else:
        metadata["labels"] |= {names.OWNER_UID: serving.metadata.uid, names.OWNER_NAMESPACE: serving.namespace}
    return Companion(declared.kind, metadata["name"], pack(body), digest(body), declared.plugin, declared.replaceable)


def merged(companion: Companion, live: Object) -> Object:
    """The live object with our fields as we want them. It equals `live` when there is nothing to repair."""
    wanted = companion.body
    # It is ours already, and may have other owners too.
    wanted["metadata"].pop("ownerReferences", None)
    try:
        applied = orjson.loads(live["metadata"].get("annotations", {}).get(names.APPLIED_FIELDS, ""))
    except orjson.JSONDecodeError:
        # Upstream's controller made it, and had the payload to itself.
        applied = _keys({key: value for key, value in live.items() if key not in ("metadata", "status")}, "")
        applied = applied if _has_no_server_state(companion.kind) else {}
    result: Object = _merge(wanted, live, applied, "", "")
    return result


def _has_no_server_state(kind: Kind) -> bool:
    """Built-in kinds keep allocations in their spec, such as a Service's addresses. Custom ones only get defaults."""
    return "." in kind.group and not kind.group.endswith(".k8s.io")


def _is_shared(field: str, items: list[Any]) -> bool:
    return field in _SHARED_LISTS and all(isinstance(item, dict) and "name" in item for item in items)


def _keys(value: Any, field: str) -> Any:
    if isinstance(value, dict):
        return {key: _keys(item, key) for key, item in value.items() if field or key not in ("apiVersion", "kind")}
    if isinstance(value, list) and _is_shared(field, value):
        return {item["name"]: _keys(item, field) for item in value}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [_keys(item, field) for item in value]
    return 0


def _merge(wanted: Any, live: Any, applied: Any, field: str, parent: str) -> Any:
    if isinstance(wanted, dict) and isinstance(live, dict) and field not in _WHOLE_MAPS:
        return _merge_mapping(wanted, live, applied if isinstance(applied, dict) else {}, field)
    if isinstance(wanted, list) and isinstance(live, list):
        return _merge_list(wanted, live, applied, field, parent)
    return live if holds_quantity(parent, field) and same_quantity(wanted, live) else wanted


def _merge_mapping(wanted: Object, live: Object, applied: Object, field: str) -> Object:
    result = {}
    for key, value in live.items():
        if key in wanted or key not in applied:
            result[key] = value
        elif (
            key in _SHARED_LISTS
            and isinstance(value, list)
            and (others := _merge_list([], value, applied[key], key, field))
        ):
            result[key] = others
    for key, value in wanted.items():
        if key in live:
            result[key] = _merge(value, live[key], applied.get(key), key, field)
        # The server drops most empty values. One is sent only when it is new, as `emptyDir: {}` means something.
        elif value not in ("", [], {}) or key not in applied or field in _TEXT_MAPS:
            result[key] = value
    return result


def _merge_list(wanted: list[Any], live: list[Any], applied: Any, field: str, parent: str) -> list[Any]:
    if _is_shared(field, wanted + live):
        ours = {item["name"]: item for item in wanted}
        before = applied if isinstance(applied, dict) else {}
        kept = [item for item in live if item["name"] in ours or item["name"] not in before]
        if [item["name"] for item in kept if item["name"] in ours] != list(ours):
            return wanted + [item for item in kept if item["name"] not in ours]
        return [
            _merge(ours[item["name"]], item, before.get(item["name"]), field, parent) if item["name"] in ours else item
            for item in kept
        ]
    if len(wanted) != len(live):
        return wanted
    keys = applied if isinstance(applied, list) and len(applied) == len(live) else [None] * len(live)
    pairwise = [_merge(*items, field, parent) for items in zip(wanted, live, keys, strict=True)]
    # Items that changed may have moved, and must not inherit a neighbour's defaults.
    return live if pairwise == live else wanted
