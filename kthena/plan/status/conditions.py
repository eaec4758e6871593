"""The tree of conditions: rolling leaves up, and storing the result flat."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kthena.k8s.objects import Object
from kthena.k8s.times import format_time, parse_time
from kthena.plan.actions import Effects
from kthena.plan.context import PlanContext
from kthena.plugins.results import Condition, Parent
from kthena.state.pods import Trouble

# Enough to see a pattern, and little enough that a status stays readable with thousands of pods in trouble.
MAX_LISTED = 5
_MAX_MESSAGE = 4000
# The message carries the start of a grace: users see it there, and it outlasts a restart of the controller.
_SINCE = re.compile(r"\(since ([-0-9T:]+Z)\)")
_STATUS = {True: "True", False: "False", None: "Unknown"}


def roll_up(name: Parent, conditions: Sequence[Condition], parent: Parent | None) -> Condition:
    """False with the first False child's cause, else Unknown with the first Unknown one's, else True.

    Children count in the order given, which never depends on timing.
    """
    children = [condition for condition in conditions if condition.parent == name]
    for status in (False, None):
        for child in children:
            if child.status is status:
                return replace(child, type=name, parent=parent)
    return Condition(name, True, parent=parent)


def by_type(conditions: Sequence[Condition]) -> list[Condition]:
    """One for each type, sorted, so that the chain's order does not choose the root cause. The worst status stands."""
    folded = []
    for name in sorted({condition.type for condition in conditions}):
        same = [condition for condition in conditions if condition.type == name]
        worst = min(same, key=lambda condition: (False, None, True).index(condition.status))
        messages = dict.fromkeys(str(each.message) for each in same if each.status is worst.status and each.message)
        folded.append(replace(worst, message="; ".join(messages)))
    return folded


def with_grace(condition: Condition, old: Sequence[Object], effects: Effects) -> Condition:
    """Keeps a condition True while its `grace_seconds` last, if the old status has it so."""
    if condition.status or not condition.grace_seconds:
        return condition
    shown = next((entry for entry in old if entry.get("type") == condition.type), {})
    if shown.get("status") != "True":
        return condition
    mark = _SINCE.search(shown.get("message") or "")
    since = parse_time(mark[1] if mark else None) or effects.now
    if not effects.waits_until(since + condition.grace_seconds):
        return condition
    return replace(
        condition, status=True, message=f"{str(condition.message)[: _MAX_MESSAGE // 2]} (since {format_time(since)})"
    )


def summarise(name: str, troubles: Sequence[Trouble], parent: Parent | None = None, reason: str = "Ready") -> Condition:
    """True, or False with the first trouble's reason and the messages of the first few."""
    if not troubles:
        return Condition(name, True, reason, parent=parent)
    return Condition(name, False, troubles[0].reason, listing([each.message for each in troubles], "; "), parent)


def listing(items: Sequence[object], separator: str = ", ", limit: int = MAX_LISTED) -> str:
    more = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join([*map(str, items[:limit]), *more])


def group_names(ctx: PlanContext, ordinals: Sequence[int], limit: int = MAX_LISTED) -> str:
    """By name, since a bare ordinal reads like a count."""
    names = [*map(ctx.group_name, ordinals[:limit]), *ordinals[limit:]]
    return f"group{'s' * (len(ordinals) > 1)} {listing(names, limit=limit)}"


def role_condition_type(role: str) -> str:
    return "".join(part[:1].upper() + part[1:] for part in re.split("[^A-Za-z0-9]", role)) + "RoleReady"


def valid_reason(reason: object) -> str:
    """Reasons are copied from other objects, and one that does not fit would have the whole status refused."""
    return re.sub("^[^A-Za-z]+|[^A-Za-z0-9_]", "", str(reason))[:128] or "Unknown"


def stored_conditions(
    conditions: Iterable[Condition], old: Sequence[Object], generation: int, now: float
) -> list[Object]:
    """Sorted by type. Of two with one type, the first stands. A transition time moves only with the status."""
    before = {entry.get("type"): entry for entry in old}
    stored: dict[str, Object] = {}
    for condition in conditions:
        status, previous = _STATUS[condition.status], before.get(condition.type, {})
        entry = {
            "type": condition.type,
            "status": status,
            "reason": valid_reason(condition.reason),
            "message": str(condition.message)[:_MAX_MESSAGE],
            "observedGeneration": generation,
            "lastTransitionTime": previous["lastTransitionTime"]
            if previous.get("status") == status
            else format_time(now),
        }
        stored.setdefault(condition.type, entry)
    return [stored[name] for name in sorted(stored)]
