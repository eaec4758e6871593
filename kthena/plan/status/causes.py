"""Why pods are not ready: as their status says, and else as their events do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kthena.k8s.objects import Object
from kthena.plan.units import Fleet, Group, Replica
from kthena.state.pod_events import cause_in, probe_kill_in, worth_asking
from kthena.state.pods import Trouble

# Each costs a request.
_MAX_ASKED = 4


class Cause(NamedTuple):
    role: str
    trouble: Trouble
    is_from_events: bool = False


def pod_causes(groups: Fleet[Group], events: Mapping[str, Sequence[Object]]) -> list[Cause]:
    """`events` are by the pod's uid. What a status says comes first: the other pods may be waiting for that one."""
    replicas = _unready(groups)
    pods = [(each.role, pod) for each in replicas for pod in each.pods.values() if pod.uid in events] if events else []
    kills = {pod.cause: probe_kill_in(events[pod.uid], pod.name) for _, pod in pods if pod.down or pod.restarted}
    causes = [Cause(each.role, kills.get(cause) or cause) for each in replicas for cause in each.causes]
    for role, pod in sorted(pods, key=lambda pair: pair[1].running):
        if not (pod.ready or pod.terminating or pod.cause) and (trouble := cause_in(events[pod.uid], pod.body)):
            causes.append(Cause(role, trouble, is_from_events=True))
    return causes


def unexplained(groups: Fleet[Group]) -> list[str]:
    """The uids of the pods whose events are worth reading if they stay as they are."""
    pods = (pod for replica in _unready(groups) for pod in replica.pods.values())
    return [pod.uid for pod in worth_asking(pods, _MAX_ASKED)]


def _unready(groups: Fleet[Group]) -> list[Replica]:
    unsettled = (group for group in groups.units if (group.surplus or not group.available) and not group.teardown)
    return [each for group in unsettled for each in group.replicas if not (each.ready or each.teardown)]
