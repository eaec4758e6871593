"""Writes a ModelServing's status and its warnings, when that is worth a request."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from sys import intern

from kthena.api.names import MODEL_SERVING
from kthena.client.client import Client
from kthena.client.queue import Result
from kthena.controller.readers import ServingKey
from kthena.controller.tracked import Tracked
from kthena.k8s.objects import Object
from kthena.plan.status.report import Report, stalled_status
from kthena.plugins.results import Event
from kthena.state.objects import view_object
from kthena.state.pods import Trouble

log = logging.getLogger(__name__)

_MERGE_STATUS_SECONDS = 1.0
_STALLED_RETRY_SECONDS = 5.0

# From here up, groups turn ready faster than anyone can read about it.
_MANY_GROUPS = 20
# Clients wait for these, and later plans read them.
_URGENT = ("observedGeneration", "currentRevision", "updateRevision")


@dataclass
class StatusWriter:
    client: Client
    is_crowded: Callable[[ServingKey], bool]

    async def report(
        self,
        key: ServingKey,
        serving: Object,
        tracked: Tracked,
        report: Report,
        now: float,
        *,
        another_pass_follows: bool,
    ) -> None:
        tracked.outcomes.warned, tracked.gauges = report.warned, report.gauges
        for warning in report.warnings:
            # The message stays on the object: the API server's refusals can quote env values.
            log.warning("%s/%s: %s; `kthena status` has the cause", *key, warning.reason)
            tracked.notifier.emit(serving, warning)
        clock, busy = self.client.clock(), self.is_crowded(key)
        # Under load a pass can take longer than the whole window, and that is when merging matters most.
        due, tracked.status_due = tracked.status_due or (clock if busy else now) + _MERGE_STATUS_SECONDS, None
        if clock < due and _can_wait(serving, report.status, another_pass_follows=another_pass_follows, busy=busy):
            tracked.status_due = due
        else:
            await self._write(serving, tracked, report.status)

    async def stall(self, serving: Object, tracked: Tracked, trouble: Trouble) -> Result:
        """There is no plan to act on. Pods are left alone, and the status says why."""
        if await self._write(serving, tracked, stalled_status(serving, trouble, self.client.clock())):
            tracked.notifier.emit(serving, Event("Warning", *trouble))
        # With no plan there are no reads, whose change would bring the next pass.
        return Result(True, _STALLED_RETRY_SECONDS if trouble.reason == "KindUnavailable" else None)

    async def _write(self, serving: Object, tracked: Tracked, status: Object) -> bool:
        tracked.conditions = tuple((intern(each["type"]), intern(each["status"])) for each in status["conditions"])
        if not status_differs(serving, status):
            return False
        metadata = serving["metadata"]
        patch = [
            {"op": "test", "path": "/metadata/uid", "value": metadata["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        written = await self.client.patch(MODEL_SERVING, metadata["namespace"], metadata["name"], patch, "status")
        written["metadata"].pop("managedFields", None)
        tracked.ahead = view_object(written)
        return True


def status_differs(serving: Object, status: Object) -> bool:
    # Upstream's CRD prunes this field, so its absence is no reason to write.
    ignored = {"collisionCount": 0}
    return bool((serving.get("status") or {}) | ignored != status | ignored)


def _can_wait(serving: Object, status: Object, *, another_pass_follows: bool, busy: bool) -> bool:
    """Whether this change may be merged with the next."""
    old = serving.get("status") or {}
    if not status_differs(serving, status):
        return False
    if any(old.get(key) != status.get(key) for key in _URGENT):
        return another_pass_follows and busy
    return another_pass_follows or (status["replicas"] >= _MANY_GROUPS and _verdicts(old) == _verdicts(status))


def _verdicts(status: Object) -> list[tuple[str, str, str]]:
    return [(each["type"], each["status"], each["reason"]) for each in status.get("conditions", ())]
