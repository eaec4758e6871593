"""Companion objects: making a plugin's object ours, and merging it into the one in the cluster.

An annotation lists the fields that we last set, so that the three-way merge can remove those that a plugin drops.
"""

from base64 import b64encode
from dataclasses import dataclass

import orjson

from kthena.api import names
from kthena.api.models import ModelServing
from kthena.k8s.kinds import Kind
from kthena.k8s.merge import fields_of, three_way
from kthena.k8s.objects import Object, canonical, controller_of, digest, pack
from kthena.plugins.checks import Declared
from kthena.plugins.lifetimes import retained_until
from kthena.render.blueprint import owner_reference

Key = tuple[Kind, str]


@dataclass(frozen=True, slots=True)
class Companion:
    """An object as we want it. Its body is kept as JSON bytes, to save memory when there are thousands."""

    kind: Kind
    name: str
    packed: bytes
    digest: str
    plugin: str
    replaceable: bool
    retained: bool = False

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
    body, until = declared.body | {"metadata": metadata}, retained_until(declared.body)
    if until is not None:
        metadata["labels"] |= {names.OWNER_UID: serving.metadata.uid}
    if declared.kind.resource == "secrets" and isinstance(body.get("stringData"), dict):
        # The server stores `stringData` as `data`, so compare it in that form.
        encoded = {key: b64encode(str(text).encode()).decode() for key, text in body.pop("stringData").items()}
        body["data"] = body.get("data", {}) | encoded
    applied = fields_of(body if until is None else _without_spec(body))
    metadata["annotations"] = metadata["annotations"] | {names.APPLIED_FIELDS: canonical(applied).decode()}
    if declared.kind.namespaced:
        metadata["namespace"] = serving.namespace
        if until is None or "Deleted" in until:
            metadata["ownerReferences"] = [owner_reference(serving, blocking=blocking)]
    else:
        metadata["labels"] |= {names.OWNER_UID: serving.metadata.uid, names.OWNER_NAMESPACE: serving.namespace}
    name, retained = metadata["name"], until is not None
    return Companion(declared.kind, name, pack(body), digest(body), declared.plugin, declared.replaceable, retained)


def _without_spec(body: Object) -> Object:
    return {key: value for key, value in body.items() if key != "spec"}


def merged(companion: Companion, live: Object) -> Object:
    """The live object with our fields as we want them. It equals `live` when there is nothing to repair."""
    wanted = _without_spec(companion.body) if companion.retained else companion.body
    live = _with_controller(live, wanted["metadata"].pop("ownerReferences", [])) if companion.kind.namespaced else live
    try:
        applied = orjson.loads(live["metadata"].get("annotations", {}).get(names.APPLIED_FIELDS, ""))
    except orjson.JSONDecodeError:
        # With no annotation, upstream's controller made it. Its fields all count as ours, so stale ones are removed,
        # except in a built-in kind, where the server may have allocated them, as it does a Service's addresses.
        payload = {key: value for key, value in live.items() if key not in ("metadata", "status")}
        applied = fields_of(payload) if _is_custom(companion.kind) else {}
    if companion.retained and isinstance(applied, dict):
        applied = _without_spec(applied)
    return three_way(live, wanted, applied)


def _with_controller(live: Object, ours: list[Object]) -> Object:
    """Adds or removes our owner reference when a lifetime has changed. Others may have added theirs."""
    if bool(ours) == bool(controller_of(live)):
        return live
    metadata = dict(live["metadata"])
    others = [each for each in metadata.pop("ownerReferences", ()) if not each.get("controller")]
    return live | {"metadata": metadata | ({"ownerReferences": others + ours} if others or ours else {})}


def _is_custom(kind: Kind) -> bool:
    return "." in kind.group and not kind.group.endswith(".k8s.io")
