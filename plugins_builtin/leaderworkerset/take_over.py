"""Takes over a ModelServing that upstream's translator made, with no restart.

Its pods lack the `LWS_*` variables and are Volcano's to schedule. They stay so until the template changes.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kthena import Problem, Translation, parse_quantity
from plugins_builtin.leaderworkerset.api import EXCLUSIVE_TOPOLOGY, PLUGIN
from plugins_builtin.leaderworkerset.budget import comes_to_nothing

# `none`, or a digest of the LeaderWorkerSet's pods as of the take-over. What goes into it must never change.
KEPT = "modelserving.volcano.sh/kept-pods"
_BUDGET = "rollingUpdateConfiguration"
_NOTE = Problem(
    "spec.leaderWorkerTemplate",
    "the pods stay as upstream's translator made them, with no LWS_* variables, claims or exclusive placement, "
    "until the template next changes",
)


def keeping_pods(translation: Translation, source: dict[str, Any], current: dict[str, Any] | None) -> Translation:
    ours, stamp = translation.spec, _digest(source)
    if current is None or not _has_upstreams_pods(current, ours, stamp):
        return replace(translation, annotations={**translation.annotations, KEPT: "none"})
    spec = current["spec"]
    # Of our plugins, only this one shapes no pod.
    plugins = [each for each in spec.get("plugins") or () if each["name"] != "start-order"]
    plugins += [each for each in ours["plugins"] if each["name"] == "start-order"]
    kept = {"schedulerName": spec.get("schedulerName", "volcano"), "template": spec["template"], "plugins": plugins}
    kept["rolloutStrategy"] = _admissible_strategy(ours, spec)
    annotations = {**translation.annotations, KEPT: stamp}
    return replace(translation, spec=ours | kept, annotations=annotations, left_out=[_NOTE, *translation.left_out])


def _admissible_strategy(ours: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Upstream's CRD drops `maxSurge`. Until one is stored, a budget that rests on it would have each scale refused."""
    strategy: dict[str, Any] = ours["rolloutStrategy"]
    budget = strategy[_BUDGET]
    has_surge = "maxSurge" in (stored.get("rolloutStrategy") or {}).get(_BUDGET, {})
    if has_surge or "maxSurge" not in budget or not comes_to_nothing(budget["maxUnavailable"], ours.get("replicas", 1)):
        return strategy
    return strategy | {_BUDGET: budget | {"maxUnavailable": 1}}


def _has_upstreams_pods(current: dict[str, Any], ours: dict[str, Any], stamp: str) -> bool:
    spec, known = current["spec"], (current["metadata"].get("annotations") or {}).get(KEPT)
    if any(each["name"] == PLUGIN for each in spec.get("plugins") or ()):
        return False
    # We always write a strategy, and upstream's translator wipes it if it has run since.
    if known and "rolloutStrategy" in spec and known != stamp:
        return False
    # Their template may have been edited by hand, or the LeaderWorkerSet's while no translator ran.
    return _agree(ours["template"], spec["template"])


def _digest(source: dict[str, Any]) -> str:
    group = source["spec"]["leaderWorkerTemplate"]
    shapes = [group.get(key) for key in ("leaderTemplate", "workerTemplate", "size", "volumeClaimTemplates")]
    topology = source["metadata"].get("annotations", {}).get(EXCLUSIVE_TOPOLOGY)
    return hashlib.sha256(json.dumps([*shapes, topology], sort_keys=True).encode()).hexdigest()[:16]


def _agree(ours: Any, theirs: Any) -> bool:
    """In all that both state. Go's types and an older CRD drop fields, add empty ones and respell quantities."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return all(_agree(ours[key], theirs[key]) for key in ours.keys() & theirs.keys())
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_agree, ours, theirs))
    with suppress(ValueError):
        return ours == theirs or parse_quantity(ours) == parse_quantity(theirs)
    return False
