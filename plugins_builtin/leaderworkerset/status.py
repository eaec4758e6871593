"""A LeaderWorkerSet's status, from its ModelServing's."""

from typing import Any

from kthena import Condition, SourceStatus, find_condition

_COUNTS = {"replicas": "replicas", "readyReplicas": "availableReplicas", "updatedReplicas": "updatedReplicas"}


def report(serving: dict[str, Any]) -> SourceStatus:
    status = serving["status"]
    fields = {theirs: status.get(ours, 0) for theirs, ours in _COUNTS.items()}
    fields |= {"hpaPodSelector": status["labelSelector"]} if status.get("labelSelector") else {}
    work, stall, available, update = (
        find_condition(serving, each) or {} for each in ("Reconciling", "Stalled", "Available", "UpdateInProgress")
    )
    # As with the operator, Available is never True together with one of the other two.
    is_updating = work.get("reason") == "RollingOut" or update.get("status") == "True"
    is_available = available.get("status") == "True" and not is_updating
    is_progressing = not is_available and work.get("reason") != "Stopped"
    why = work.get("message") or stall.get("message") or available.get("message", "")
    conditions = [
        Condition("Available", is_available, "AllGroupsReady", why),
        Condition("Progressing", is_progressing, "GroupsProgressing", why * is_progressing),
        Condition("UpdateInProgress", is_updating, "GroupsUpdating", why * is_updating),
        *(
            Condition(each["type"], each["status"] == "True", each["reason"], each["message"])
            for each in (work, stall)
            if each
        ),
    ]
    return SourceStatus(fields=fields, conditions=conditions)
