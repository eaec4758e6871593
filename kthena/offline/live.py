"""`diff --live`: the same simulation, started from what a cluster holds. The caller does the reading."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kthena.api import names
from kthena.api.problems import UserError
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, find_condition
from kthena.manifests.apply import applied
from kthena.offline.diff import Impact, play
from kthena.offline.forecast import Forecast
from kthena.offline.render import require_reconciled
from kthena.plugins.cluster import ANY_SCHEMA, Read, Source, StaticSource
from kthena.plugins.registry import Registry
from kthena.state.devices import held_devices
from kthena.state.pods import DELETION_SLACK_SECONDS, PodView


@dataclass(frozen=True)
class Running:
    serving: Object
    owned: Sequence[tuple[Kind, Object]]
    """Its pods, revisions, record and companions."""
    now: float
    """By the API server's clock."""

    def forecast(self, registry: Registry, cluster: Source) -> Forecast:
        forecast = Forecast(registry, self.now)
        forecast.load(self.serving, cluster, self.owned)
        return forecast


class WithFiles:
    """A cluster's objects, once the files' have been applied too."""

    def __init__(self, cluster: Source, written: Sequence[Object]) -> None:
        self._cluster, self._files = cluster, StaticSource(written)
        self.controller_namespace = cluster.controller_namespace

    def objects(self, read: Read) -> list[Object]:
        found = {obj["metadata"]["name"]: obj for obj in self._cluster.objects(read)}
        for obj in () if read.owned else self._files.objects(read):
            name = obj["metadata"]["name"]
            found[name] = applied(found[name], obj) if name in found else obj
        return list(found.values())

    def schema(self, read: Read) -> Object | None:
        written = self._files.schema(read)
        return self._cluster.schema(read) if written is ANY_SCHEMA else written

    def version(self, read: Read) -> object:
        return id(self)


def live_impact(running: Running, new: Object, registry: Registry, cluster: Source, outside: Source) -> Impact:
    """`new` is the ModelServing once the file is applied, and `outside` the cluster once the other objects are."""
    forecast = running.forecast(registry, cluster)
    pods = forecast.world.pods()
    result = play(forecast, new, outside)
    result.devices = result.devices._replace(now=held_devices(pods))
    result.notes += [*_unready(pods), *_stuck(pods, running.now)]
    trouble = find_condition(forecast.serving, "Reconciled") or {}
    known = find_condition(running.serving, "Reconciled") or {}
    if trouble.get("status") == "False" and trouble["message"] == known.get("message"):
        result.notes.append(f"the controller reports, now and afterwards: {trouble['message']}")
    else:
        require_reconciled(forecast)
    if result.restarts_pods or result.outage:
        # If the cluster's own spec cannot be played, then the edit is what makes the difference.
        with suppress(UserError):
            untouched = running.forecast(registry, cluster)
            anyway = play(untouched, running.serving, cluster)
            is_as_gentle = result.fewest_serving >= anyway.fewest_serving
            result.under_way = is_as_gentle and _outcome(untouched, anyway) == _outcome(forecast, result)
    return result


def _outcome(forecast: Forecast, result: Impact) -> tuple[Any, ...]:
    annotations = forecast.serving["metadata"].get("annotations", {})
    return (
        forecast.serving["status"].get("updateRevision"),
        {key: value for key, value in annotations.items() if key.startswith(names.RESTARTED_AT)},
        {role.role: (role.replaced, role.updated) for role in result.roles},
        result.outage,
    )


def _unready(pods: Sequence[PodView]) -> Iterator[str]:
    unready = sorted((pod for pod in pods if not (pod.ready or pod.terminating)), key=lambda x: (not x.cause, x.name))
    if unready:
        first = unready[0].name + (f" ({unready[0].cause.reason})" if unready[0].cause else "")
        which = f"{first} is" if len(unready) == 1 else f"{len(unready)} pods, such as {first}, are"
        yield f"{which} not ready; this takes every pod to come up in the end"


def _stuck(pods: Sequence[PodView], now: float) -> Iterator[str]:
    if stuck := sorted(pod.name for pod in pods if pod.deadline and pod.deadline + DELETION_SLACK_SECONDS < now):
        which = f"{stuck[0]} is" if len(stuck) == 1 else f"{len(stuck)} pods, such as {stuck[0]}, are"
        yield f"{which} stuck terminating, which can hold a rollout up; this takes every pod to go in the end"
