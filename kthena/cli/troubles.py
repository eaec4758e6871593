"""What is wrong with a ModelServing, with each cause given once.

The status repeats a cause in every condition that follows from it, and once for each pod that has it.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from kthena.k8s.objects import Object, find_condition
from kthena.state.pod_events import PATIENCE_SECONDS, cause_in, probe_kill_in
from kthena.state.pods import PodView

# `Ready` is False with these while nothing is wrong.
_EXPECTED = ("Progressing", "WaitingToStart", "Stopped")
# Each with the status that means trouble. A condition comes after those whose messages it copies.
_ALARMS = {"SpecValid": "False", "Reconciled": "False", "PodsHealthy": "False", "Stalled": "True", "Ready": "False"}


@dataclass
class SharedCause:
    reason: str
    message: str
    pods: list[PodView] = field(default_factory=list)
    """Empty where only a condition gives it."""


class Told:
    """The messages that have been shown, so that those which quote them can leave them out."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def add(self, message: str) -> None:
        self._messages[message] = None

    def news_in(self, message: str) -> str:
        """What is left of a message without the parts that were told. It then counts as told too."""
        rest = message
        for told in sorted((each for each in self._messages if each and each in message), key=len, reverse=True):
            rest = re.sub(rf"(^|[:;] )([A-Z]\w*: )?{re.escape(told)}(?=; |$)", "", rest)
        if rest != message:
            rest = re.sub(r"; and \d+ more$", "", rest).removeprefix("; ")
        for part in (message, *message.split("; ")):
            self.add(part)
        return rest


def explained(pod: PodView, events: Sequence[Object], now: float) -> PodView:
    """The pod with the cause that its events give, where that says more than its status."""
    if pod.ready or pod.terminating:
        return pod
    if (pod.down or pod.restarted) and (kill := probe_kill_in(events, pod.name)):
        return replace(pod, cause=kill)
    if pod.cause or abs(now - max(pod.created, pod.ready_changed)) < PATIENCE_SECONDS:
        return pod
    return replace(pod, cause=cause_in(events, pod.body))


def find_troubles(serving: Object, pods: Iterable[PodView], told: Told) -> list[SharedCause]:
    """What holds up the whole ModelServing comes first, then the pods' causes."""
    of_pods: dict[tuple[str, str], SharedCause] = {}
    for pod in pods:
        if pod.cause:
            told.add(pod.cause.message)
            message = without_pod(pod.cause.message, pod.name)
            # A probe's failure names the address that it tried.
            key = pod.cause.reason, re.sub(rf"\b{re.escape(pod.ip)}\b", "POD_IP", message) if pod.ip else message
            of_pods.setdefault(key, SharedCause(*key)).pods.append(pod)
    found: list[SharedCause] = []
    for name, alarm in _ALARMS.items():
        condition = find_condition(serving, name) or {}
        reason = condition.get("reason", name)
        follows = name == "Ready" and reason in (*_EXPECTED, *(each.reason for each in (*found, *of_pods.values())))
        if condition.get("status") == alarm and not follows and (news := told.news_in(condition.get("message", ""))):
            found.insert(0 if name == "Stalled" else len(found), SharedCause(reason, news))
    # A pod that runs is often unready only because it waits for a peer that does not.
    return found + sorted(of_pods.values(), key=lambda each: each.reason == "ProbeFailing")


def without_pod(message: str, pod: str) -> str:
    return re.sub(rf"^pod {re.escape(pod)}[:,]? ", "", message)
