"""What the metrics say of one ModelServing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kthena.plan.status.findings import Progress
from kthena.plan.units import Group, Replica
from kthena.state.devices import held_devices
from kthena.state.pods import PodView

_STATES = ("available", "starting", "failing", "draining", "terminating")


class Gauges(NamedTuple):
    groups: Mapping[str, int] = {}
    """By state."""
    wanted: Mapping[str, int] = {}
    serving: Mapping[str, int] = {}
    """Both are replicas by role."""
    idle_pods: Sequence[PodView] = ()
    rollout: str = ""

    @property
    def idle_devices(self) -> Mapping[str, int]:
        """Worked out for a scrape, since it reads each pod's JSON and plans are far more frequent."""
        return held_devices(self.idle_pods)


def gauges(state: Progress, rollout: str) -> Gauges:
    groups = [*state.groups.units, *state.groups.abandoned]
    unsettled = [group for group in groups if not group.available or group.has_drain or group.surplus]
    idle = [(group, each) for group in unsettled for each in _idle(group)]
    # Most groups are settled, so it is quicker to take away from those that are available than to count anew.
    standing = ((group, each) for group, each in idle if each.available and not (group.teardown or each.teardown))
    out = Counter(each.role for group, each in standing if group.draining or not each.serving)
    counts = Counter(map(_state, groups))
    return Gauges(
        groups={name: counts[name] for name in _STATES},
        wanted=dict(state.wanted),
        serving={role: state.available[role] - out[role] for role in {**state.wanted, **state.available}},
        idle_pods=tuple(pod for _, each in idle for pod in each.pods.values()),
        rollout=rollout,
    )


def _idle(group: Group) -> Iterator[Replica]:
    """A sound prefill serves nobody while its group has no decode."""
    return (each for each in group.replicas if not (group.serving and each.serving))


def _state(group: Group) -> str:
    if group.teardown or group.draining:
        return "terminating" if group.teardown else "draining"
    return "available" if group.available else "failing" if group.cause else "starting"
