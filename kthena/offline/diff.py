"""What an edit would do to a running ModelServing, found by simulating it."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object, controller_uid
from kthena.offline.forecast import Forecast
from kthena.offline.render import require_reconciled, simulate
from kthena.offline.role_changes import Before, RoleImpact, role_changes
from kthena.plan.actions import Draining
from kthena.plan.assess import Assessment
from kthena.plan.units import Group
from kthena.plugins.cluster import Source
from kthena.plugins.registry import Registry
from kthena.state.devices import requested_devices
from kthena.state.observed_units import ReplicaId

_NEVER = 1e9
_CLAIMS = "persistentvolumeclaims"


@dataclass
class Drains:
    """The units that are drained, and the longest that one of them takes."""

    groups: int = 0
    replicas: int = 0
    seconds: float = 0
    hook_seconds: float = 0


class Devices(NamedTuple):
    """By resource name."""

    now: Counter[str]
    peak: Counter[str]
    after: Counter[str]


@dataclass(kw_only=True)
class Impact:
    model: Literal["kept", "added", "removed"] = "kept"
    roles: list[RoleImpact]
    fewest_serving: int
    most_existing: int
    outage: bool
    devices: Devices
    stages: list[str] = field(default_factory=list)
    drains: Drains = field(default_factory=Drains)
    on_empty_claims: list[str] = field(default_factory=list)
    """The pods that start on a claim which is made for them."""
    deleted_claims: list[str] = field(default_factory=list)
    holds: list[str] = field(default_factory=list)
    """What plugins keep from happening, for good."""
    notes: list[str] = field(default_factory=list)
    """What else a reader must know to trust the numbers."""
    under_way: bool = False
    """The cluster would do the same without the edit."""

    @property
    def restarts_pods(self) -> bool:
        return any(role.replaced or role.updated for role in self.roles)


def impact(old: Object | None, new: Object, registry: Registry, old_others: Source, new_others: Source) -> Impact:
    """From `old` as it would be once it is up, or from nothing."""
    forecast = Forecast(registry, time.time())
    if old is not None:
        forecast.apply(old, old_others)
        forecast.settle()
        require_reconciled(forecast)
    result = play(forecast, new, new_others)
    require_reconciled(forecast)
    return result


def removal(old: Object, registry: Registry, others: Source) -> Impact:
    """Deleting a ModelServing drains nothing: the garbage collector takes all that it owns."""
    simulator = simulate(old, registry, others)
    state, pods = simulator.assess(), simulator.world.pods()
    counts = Counter(pod.place[1] for pod in pods if pod.place)
    devices = sum((requested_devices(pod.body) for pod in pods), Counter[str]())
    owned = (key for key, body in simulator.created.items() if controller_uid(body))
    return Impact(
        model="removed",
        roles=[RoleImpact(role.name, removed=counts[role.name]) for role in state.ctx.spec.template.roles],
        fewest_serving=0,
        most_existing=len(state.groups.units),
        outage=_serving(state) > 0,
        devices=Devices(devices, devices, Counter()),
        deleted_claims=sorted(name for kind, name in owned if kind.resource == _CLAIMS),
    )


def play(forecast: Forecast, new: Object, outside: Source) -> Impact:
    """Applies `new`, and plans until nothing is left to do."""
    start, devices = forecast.assess() if forecast.serving else None, forecast.devices.copy()
    before = Before.of(forecast, start) if start else Before()
    serving, existing = ([_serving(start)], [len(start.groups.units)]) if start else ([0], [0])
    # The running pods are older than anything that the edit asks for.
    forecast.now += 1
    forecast.edit(new, outside)
    stages: list[str] = []
    drains: dict[tuple[int, ReplicaId | None], Draining] = {}
    claims, on_empty_claims, holds = defaultdict[str, set[str]](set), dict[str, None](), list[str]()
    for made in forecast.plans():
        holds = [each.message for each in made.effects.holds]
        for write in made.writes:
            new_pod = write.body if write.verb == "create" and write.kind == POD else None
            if write.kind.resource == _CLAIMS:
                claims[write.verb].add(write.name)
            elif new_pod and claims["create"].intersection(_claims(new_pod)):
                on_empty_claims[write.name] = None
        drains |= {(each.decision.group, each.decision.replica): each for each in made.effects.draining}
        for call in made.effects.calls:
            # Every check passes here, so there is no need to play each of its repeats through a long pause.
            forecast.outcomes.hooks[call.id] = replace(forecast.outcomes.hooks[call.id], at=forecast.now + _NEVER)
        state = forecast.assess()
        serving.append(_serving(state))
        existing.append(sum(any(group.pods) for group in state.groups.units))
        stages += filter(None, [state.ctx.record.steering and state.ctx.record.steering.summary])
    end = forecast.assess()
    return Impact(
        model="kept" if start else "added",
        roles=role_changes(before, forecast, end.ctx),
        fewest_serving=min(serving),
        most_existing=max(existing),
        outage=min(serving) == 0 and serving[0] > 0,
        devices=Devices(devices, forecast.peak, forecast.devices),
        stages=list(dict.fromkeys(stages)),
        drains=_sum(drains.values()),
        on_empty_claims=list(on_empty_claims),
        deleted_claims=sorted(claims["delete"]),
        holds=holds,
        notes=list(_left_undone(end)),
    )


def _left_undone(end: Assessment) -> Iterator[str]:
    outdated = sum(group.outdated for group in end.groups.staying if group.ordinal not in end.groups.protected)
    if end.ctx.paused and outdated:
        yield f"it is paused, with {outdated} group{'s' * (outdated != 1)} left to update when it is resumed"
    if end.ctx.stopped:
        yield "it is stopped"
    if end.ctx.record.steering and end.ctx.record.steering.failure:
        yield f"this template is not rolled out: {end.ctx.record.steering.failure}"


def _claims(pod: Object) -> list[str]:
    return [(each.get("persistentVolumeClaim") or {}).get("claimName", "") for each in pod["spec"].get("volumes") or ()]


def _sum(drains: Collection[Draining]) -> Drains:
    groups = sum(each.decision.replica is None for each in drains)
    seconds = max((each.seconds for each in drains), default=0)
    return Drains(groups, len(drains) - groups, seconds, max((each.hook_seconds for each in drains), default=0))


def _serving(state: Assessment) -> int:
    groups = (group for group in state.groups.units if group.replicas)
    return sum(group.serving and not _is_between_fronts(state.ctx.front_roles, group) for group in groups)


def _is_between_fronts(front_roles: Collection[str], group: Group) -> bool:
    """Whether it gives a role up before the routed one serves, as when a role rollout renames that."""
    fronts = [fleet for role, fleet in group.roles.items() if role in front_roles and fleet.budget.desired]
    drops_role = any(fleet.units and not fleet.budget.desired for fleet in group.roles.values())
    return bool(fronts) and drops_role and not any(each.serving for fleet in fronts for each in fleet.units)
