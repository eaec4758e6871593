"""When a status is worth a request."""

from kthena.k8s.objects import Object

# From here up, groups turn ready faster than anyone can read about it.
_MANY_GROUPS = 20
# Clients wait for these, and later plans read them.
_URGENT = ("observedGeneration", "currentRevision", "updateRevision")


def status_differs(serving: Object, status: Object) -> bool:
    # Upstream's CRD prunes this field, so its absence is no reason to write.
    ignored = {"collisionCount": 0}
    return bool((serving.get("status") or {}) | ignored != status | ignored)


def status_can_wait(serving: Object, status: Object, *, another_pass_follows: bool, busy: bool) -> bool:
    """Whether this change may be merged with the next."""
    old = serving.get("status") or {}
    if not status_differs(serving, status):
        return False
    if any(old.get(key) != status.get(key) for key in _URGENT):
        return another_pass_follows and busy
    return another_pass_follows or (status["replicas"] >= _MANY_GROUPS and _verdicts(old) == _verdicts(status))


def _verdicts(status: Object) -> list[tuple[str, str, str]]:
    return [(each["type"], each["status"], each["reason"]) for each in status.get("conditions", ())]
