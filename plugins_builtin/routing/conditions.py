"""Making the conditions under `RouterReady`, and reading those of gateways, routes and pools."""

from collections.abc import Iterable
from dataclasses import replace

from kthena import Condition, Kind
from plugins_builtin.routing.objects import Object

# As long as a drain waits for a gateway.
_UPTAKE_SECONDS = 30


def ready(name: str, reason: str = "Ready", message: str = "") -> Condition:
    return Condition(name, True, reason, message, "RouterReady")


def not_ready(name: str, reason: str, message: str) -> Condition:
    return Condition(name, False, reason, message, "RouterReady")


def stopped(name: str) -> Condition:
    return not_ready(name, "Stopped", "The ModelServing is stopped")


def missing_crd(name: str, kind: Kind) -> Condition:
    message = f"the cluster does not serve {kind.api_version} {kind.kind}; install the CRD {kind.resource}"
    return not_ready(name, "CRDNotFound", message)


def worst(conditions: Iterable[Condition], otherwise: Condition) -> Condition:
    unmet = (condition for condition in conditions if not condition.status)
    return min(unmet, key=lambda condition: condition.grace_seconds, default=otherwise)


def being_taken_up(condition: Condition) -> Condition:
    """For a change that a gateway has yet to answer. If the condition was True, it stays so meanwhile."""
    return replace(condition, grace_seconds=_UPTAKE_SECONDS)


def entry_of(holder: Object, condition_type: str) -> Object | None:
    return next((each for each in holder.get("conditions") or () if each.get("type") == condition_type), None)


def is_stale(entry: Object, obj: Object) -> bool:
    return bool(0 < (entry.get("observedGeneration") or 0) < obj["metadata"].get("generation", 0))


def objection(holder: Object, condition_type: str, obj: Object) -> str | None:
    """Why a condition in `holder`, a part of `obj`'s status, does not count as True."""
    entry = entry_of(holder, condition_type)
    if entry is None:
        return f"{condition_type} is not reported yet"
    if is_stale(entry, obj):
        return f"{condition_type} is not reported for generation {obj['metadata']['generation']} yet"
    if entry.get("status") == "True":
        return None
    cause = ": ".join(filter(None, (entry.get("reason"), entry.get("message"))))
    return f"{condition_type} is {entry.get('status')}" + (f" ({cause})" if cause else "")
