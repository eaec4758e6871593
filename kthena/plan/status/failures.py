"""The last few failures, which the record keeps after they have healed."""

from collections.abc import Iterable, Mapping, Sequence

import orjson

from kthena.k8s.objects import Object
from kthena.plan.actions import Failure
from kthena.state.pod_events import probe_kill_in
from kthena.state.pods import log_tail
from kthena.state.record import PastFailure

MAX_FAILURES = 5
MAX_BYTES = 8 * 1024
# So that any one entry fits, even if each of its characters takes six bytes in JSON.
_MAX_LOG, _MAX_MESSAGE = 800, 400
_EXITS = ("ContainerFailed", "InitContainerFailed")
_PROBE_KILLS = ("LivenessProbeFailed", "StartupProbeFailed")
# In seconds. After a restart, the controller does not ask again about older ones.
_RECENT = 600


def past_failures(
    stored: Sequence[PastFailure], found: Sequence[Failure], events: Mapping[str, Sequence[Object]]
) -> tuple[PastFailure, ...]:
    """`events` are by the pod's uid. They often come when the pod has been replaced already."""
    if not (stored or found):
        return ()
    known = {(each.at, each.pod, each.uid): each for each in stored}
    fresh = {(each.at, each.pod_name, each.pod.uid if each.pod else ""): each for each in found}
    # Only these are read, however many pods are failing.
    newest = sorted(known.keys() | fresh.keys())[-MAX_FAILURES:]
    entries = [_entry(fresh[key], known.get(key)) if key in fresh else known[key] for key in newest]
    entries = [_explained(each, events.get(each.uid, ())) for each in entries]
    while len(orjson.dumps([each._asdict() for each in entries], default=bytes.decode)) > MAX_BYTES:
        del entries[0]
    return tuple(entries)


def exits_in(failures: Iterable[PastFailure], now: float) -> list[str]:
    """The uids of the pods that have failed of late, where a probe may be the cause."""
    recent = (each for each in failures if now < (each.next_try or each.at) + _RECENT)
    return [each.uid for each in recent if each.reason in (*_EXITS, *_PROBE_KILLS)]


def _entry(failure: Failure, before: PastFailure | None) -> PastFailure:
    pod, (reason, message) = failure.pod, failure.cause
    entry = PastFailure(failure.at, failure.pod_name, reason=reason, message=message[:_MAX_MESSAGE])
    if pod is not None:
        entry = entry._replace(uid=pod.uid, node=pod.node, log=log_tail(pod)[-_MAX_LOG:])
    if before is not None:
        entry = entry._replace(log=entry.log or before.log, unknown=before.unknown)
        if reason in _EXITS and before.reason in _PROBE_KILLS:
            entry = entry._replace(reason=before.reason, message=before.message)
    return entry._replace(rebuilds=failure.rebuilds, next_try=failure.next_try)


def _explained(entry: PastFailure, events: Sequence[Object]) -> PastFailure:
    if entry.reason in _EXITS and (kill := probe_kill_in(events, entry.pod)):
        return entry._replace(reason=kill.reason, message=kill.message[:_MAX_MESSAGE])
    return entry
