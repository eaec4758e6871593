"""The structural merge of Kubernetes objects and their parts. It changes no argument, and its result may share parts.

`overlay` lays one written value over another. `three_way` lays what we want over an object in the cluster, as
`kubectl apply` does: given the fields that we last set, it removes those that we no longer want, and keeps the server's
defaults and other owners' fields.

Server-side apply cannot replace `three_way`: it never removes a field that a create or an update set, as upstream's
controller and our releases do, and it is refused for good once someone renumbers a Service's named port. Seeing without
a request that nothing needs repair, and simulating offline, would still take a merge of our own.
"""

from collections.abc import Collection
from typing import Any

from kthena.k8s.objects import Object
from kthena.k8s.quantity import holds_quantity, same_quantity

# The lists that `overlay` merges item by item, and the field that identifies an item. It replaces any other list.
# Pods are made from its results, so a change here restarts pods on upgrade.
_ITEM_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# An item of these lists has exactly one source, so a blend of two items is invalid.
_ONE_SOURCE = frozenset({"env", "volumes"})
_PROBE_HANDLERS = frozenset({"exec", "grpc", "httpGet", "tcpSocket"})
# What the API server chooses for a union whose `type` is left out.
_DEFAULT_TYPES = frozenset({"ClusterIP", "RollingUpdate"})

# In the cluster, others add items to these lists, such as sidecars and pull secrets. Any other list is wholly ours.
# `fields_of` records their items by name, and that record is stored on objects.
_SHARED_LISTS = frozenset({"containers", "initContainers", "volumes", "volumeMounts", "imagePullSecrets", "secrets"})
# The API server keeps an empty string in these maps. Elsewhere it drops most empty values.
_TEXT_MAPS = frozenset({"data", "labels", "annotations"})
# A key that someone adds to a selector changes what it selects, so selectors are wholly ours.
_SELECTORS = frozenset({"selector", "matchLabels"})


def overlay(base: Any, over: Any) -> Any:
    """`over` laid on `base`, as a partial pod template is laid on a whole one. Absent and null fields erase nothing.

    Mappings merge by key. Containers, `env` and `volumes` match by name, `volumeMounts` by path, and `ports` by number,
    or by name where numbers would give a clash. A matched item is merged, except in `env` and `volumes`, where it is
    replaced. Other lists and values are replaced, and so is a probe's handler.
    """
    return _overlay(base, over, "")


def three_way(live: Object, wanted: Object, applied: Any) -> Object:
    """`live` with our fields as in `wanted`; equal to `live` if they are. `applied` is `fields_of` what we last set."""
    result: Object = _repair(live, wanted, applied, "", "")
    return result


def fields_of(value: Any, field: str = "") -> Any:
    """The keys of an object at every depth, with 0 in the place of each value."""
    if isinstance(value, dict):
        return {key: fields_of(item, key) for key, item in value.items() if field or key not in ("apiVersion", "kind")}
    if field in _SHARED_LISTS and _is_keyed(value, "name"):
        return {item["name"]: fields_of(item, field) for item in value}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [fields_of(item, field) for item in value]
    return 0


def _is_keyed(items: Any, key: str) -> bool:
    """A plugin's config or a custom resource may use a well-known list's name for something else."""
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str | int) for item in items
    )


def _without_other_handlers(base: Object, over: Object, field: str) -> Object:
    """A probe has one handler, so the one that `over` sets displaces the others."""
    chosen = {key for key in _PROBE_HANDLERS if over.get(key) is not None} if field.endswith("Probe") else None
    return _without(base, _PROBE_HANDLERS - chosen) if chosen else base


def _without_other_type(live: Object, wanted: Object) -> Object:
    """Undoes a switch of a union to a type that we do not want.

    By Kubernetes' convention, `type: ExternalName` selects the field `externalName` beside it. Such a pair is not an
    addition that can stay beside our fields: it makes them invalid, or makes the server ignore them.
    """
    chosen = live.get("type")
    if not isinstance(chosen, str):
        return live
    member = chosen[:1].lower() + chosen[1:]
    is_wanted = wanted["type"] == chosen if wanted.get("type") else chosen in _DEFAULT_TYPES
    return live if is_wanted or member in wanted or member not in live else _without(live, ("type", member))


def _without(mapping: Object, keys: Collection[str]) -> Object:
    return {key: value for key, value in mapping.items() if key not in keys}


def _overlay(base: Any, over: Any, field: str) -> Any:
    if over is None:
        return base
    if isinstance(base, dict) and isinstance(over, dict):
        base = _without_other_handlers(base, over, field)
        return base | {key: _overlay(base.get(key), value, key) for key, value in over.items()}
    key = _ITEM_KEYS.get(field)
    if key is None or not (_is_keyed(base, key) and _is_keyed(over, key)):
        return over
    merged = list(base)
    for item in over:
        matches = [at for at, each in enumerate(base) if each[key] == item[key]]
        for at in matches:
            merged[at] = item if field in _ONE_SOURCE else overlay(merged[at], item)
        if not matches:
            merged.append(item)
    return _overlay_ports(base, over) if field == "ports" and not _ports_fit(merged, over) else merged


def _ports_fit(merged: list[Object], over: list[Object]) -> bool:
    """No two ports clash, and no override was lost under another."""
    names = [port["name"] for port in merged if port.get("name")]
    sockets = [_socket(port) for port in merged]
    is_unique = all(each.count(item) == 1 for each in (names, sockets) for item in each)
    # Overrides for one number's TCP and UDP need a port each.
    has_room = all(_socket(port) in sockets for port in over if _count(over, port) > 1)
    return is_unique and has_room and all(any(overlay(port, wanted) == port for port in merged) for wanted in over)


def _count(ports: list[Object], like: Object) -> int:
    return sum(port["containerPort"] == like["containerPort"] for port in ports)


def _socket(port: Object) -> tuple[Any, Any]:
    return port["containerPort"], port.get("protocol") or "TCP"


def _overlay_ports(base: list[Object], over: list[Object]) -> list[Object]:
    """Gives each override a port of its own: the one of its name, else of its number and protocol, else a new one."""
    merged, free, left = list(base), dict(enumerate(base)), list(over)
    for identity in (lambda port: port.get("name"), _socket):
        for port in list(left):
            at = next((at for at, each in free.items() if identity(port) and identity(each) == identity(port)), None)
            if at is not None:
                merged[at] = overlay(free.pop(at), port)
                left.remove(port)
    return merged + left


def _repair(live: Any, wanted: Any, applied: Any, field: str, parent: str) -> Any:
    if isinstance(wanted, dict) and isinstance(live, dict) and field not in _SELECTORS:
        return _repair_mapping(live, wanted, applied if isinstance(applied, dict) else {}, field)
    if isinstance(wanted, list) and isinstance(live, list):
        return _repair_list(live, wanted, applied, field, parent)
    return live if holds_quantity(parent, field) and same_quantity(wanted, live) else wanted


def _repair_mapping(live: Object, wanted: Object, applied: Object, field: str) -> Object:
    if field not in _TEXT_MAPS:
        live = _without_other_type(_without_other_handlers(live, wanted, field), wanted)
    result = {}
    for key, value in live.items():
        if key in wanted or key not in applied:
            result[key] = value
        elif (
            key in _SHARED_LISTS
            and isinstance(value, list)
            and (others := _repair_list(value, [], applied[key], key, field))
        ):
            result[key] = others
    for key, value in wanted.items():
        if key in live:
            result[key] = _repair(live[key], value, applied.get(key), key, field)
        # An empty value that we sent before is absent because the server dropped it. A new one may matter, as
        # `emptyDir: {}` does.
        elif value not in ("", [], {}) or key not in applied or field in _TEXT_MAPS:
            result[key] = value
    return result


def _repair_list(live: list[Any], wanted: list[Any], applied: Any, field: str, parent: str) -> list[Any]:
    if field in _SHARED_LISTS and _is_keyed(wanted + live, "name"):
        ours = {item["name"]: item for item in wanted}
        before = applied if isinstance(applied, dict) else {}
        kept = [item for item in live if item["name"] in ours or item["name"] not in before]
        if [item["name"] for item in kept if item["name"] in ours] != list(ours):
            return wanted + [item for item in kept if item["name"] not in ours]
        return [
            _repair(item, ours[item["name"]], before.get(item["name"]), field, parent) if item["name"] in ours else item
            for item in kept
        ]
    if len(wanted) != len(live):
        return wanted
    fields = applied if isinstance(applied, list) and len(applied) == len(live) else [None] * len(live)
    pairwise = [_repair(*items, field, parent) for items in zip(live, wanted, fields, strict=True)]
    # If any item differs, the items may have moved. Send ours, so that none inherits the defaults of another.
    return live if pairwise == live else wanted
