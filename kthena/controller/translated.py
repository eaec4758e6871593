"""The ModelServing that a translated object should have, and that object's status. There is no I/O here."""

from collections.abc import Iterator
from typing import Any

from kthena.api import names
from kthena.api.parsing import parse
from kthena.k8s.objects import Object, Path, controller_uid, format_path
from kthena.plan.status.activity import stalled
from kthena.plan.status.conditions import stored_conditions
from kthena.plugins.results import Condition
from kthena.plugins.translation import SourceStatus, Translation
from kthena.plugins.translator import manifest
from kthena.state.pods import Trouble

_COPIED = ("labels", "annotations")


def is_orphan(serving: Object) -> bool:
    """Whether it was translated, and has lost its source to a restore or an orphaning deletion."""
    metadata = serving["metadata"]
    was_translated = names.TRANSLATED_KEYS in (metadata.get("annotations") or {})
    return was_translated and controller_uid(serving) is None and "deletionTimestamp" not in metadata


def wanted_serving(source: Object, translation: Translation, current: Object | None) -> Object:
    """The whole spec is the translation's. Labels and annotations that others have set stay."""
    wanted = manifest(source, translation)
    owner = {key: source[key] for key in ("apiVersion", "kind")} | {"name": source["metadata"]["name"]}
    owner |= {"uid": source["metadata"]["uid"], "controller": True, "blockOwnerDeletion": True}
    metadata = dict((current or wanted)["metadata"])
    if not (current and controller_uid(current)):
        owners = [each for each in metadata.get("ownerReferences") or () if each["uid"] != owner["uid"]]
        metadata["ownerReferences"] = [*owners, owner]
    before = (metadata.get("annotations") or {}).get(names.TRANSLATED_KEYS, "").split()
    ours = {key: wanted["metadata"].get(key, {}) for key in _COPIED}
    for key in _COPIED:
        others = {name: value for name, value in (metadata.get(key) or {}).items() if f"{key}:{name}" not in before}
        metadata[key] = others | ours[key]
    # Also when empty, since it marks the ModelServing as translated.
    keys = sorted(f"{key}:{name}" for key in _COPIED for name in ours[key])
    metadata["annotations"][names.TRANSLATED_KEYS] = " ".join(keys)
    return wanted | {"metadata": metadata}


def is_as_wanted(serving: Object, wanted: Object) -> bool:
    """With the defaults of the spec filled in."""
    if any((serving["metadata"].get(key) or {}) != wanted["metadata"][key] for key in _COPIED):
        return False
    have, want = (parse(each)[0] for each in (serving, wanted))
    return have is not None and want is not None and have.spec == want.spec


def dropped_fields(sent: Any, stored: Any, path: Path) -> Iterator[str]:
    """What the API server has pruned, as an older CRD makes it do."""
    if isinstance(sent, dict) and isinstance(stored, dict):
        for key, value in sent.items():
            if key in stored:
                yield from dropped_fields(value, stored[key], (*path, key))
            elif value:
                yield format_path((*path, key))
    elif isinstance(sent, list) and isinstance(stored, list):
        for index, pair in enumerate(zip(sent, stored, strict=False)):
            yield from dropped_fields(*pair, (*path, index))


def source_status(source: Object, theirs: SourceStatus, translated: Condition, now: float) -> Object:
    """An object that cannot be followed is stalled, whatever its ModelServing goes on doing."""
    old, generation = source.get("status") or {}, source["metadata"].get("generation", 0)
    stall = () if translated.status else stalled(Trouble(translated.reason, translated.message))
    conditions = [translated, *stall, *theirs.conditions]
    stored = stored_conditions(conditions, old.get("conditions") or (), generation, now)
    return old | dict(theirs.fields) | {"observedGeneration": generation, "conditions": stored}
