"""Prometheus metrics. They are read from the controller's own counts when scraped, so the hot paths pay little."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from kthena.client.client import Client
from kthena.controller.manager import Manager
from kthena.controller.readers import ServingKey
from kthena.controller.tracked import Tracked
from kthena.plugins.registry import Registry

_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


class Metrics(Collector):
    def __init__(self, manager: Manager, client: Client, plugins: Registry, leading: Callable[[], bool]) -> None:
        self._manager, self._plugins, self._leading = manager, plugins, leading
        self._requests = Counter[tuple[str, int]]()
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        passes = Histogram(
            "kthena_reconcile_seconds", "One pass, its writes included.", buckets=_SECONDS, registry=self._registry
        )
        self._registry.register(self)
        manager.on_pass = passes.observe
        client.on_response = lambda method, status: self._requests.update([(method, status)])

    async def text(self) -> bytes:
        """On a thread: a thousand ModelServings have some 50,000 series."""
        return await asyncio.to_thread(generate_latest, self._registry)

    def collect(self) -> Iterable[Metric]:
        """What the event loop changes meanwhile is copied first, each in one step."""
        reconciler = self._manager.reconciler
        yield GaugeMetricFamily("kthena_leader", "1 while this replica may write.", self._leading())
        yield GaugeMetricFamily("kthena_queue_depth", "ModelServings that wait for a pass.", len(self._manager.queue))

        requests = CounterMetricFamily("kthena_api_requests", "Code 0 had no answer.", labels=["method", "code"])
        for (method, status), count in dict(self._requests).items():
            requests.add_metric([method, str(status)], count)
        yield requests

        seconds = SummaryMetricFamily("kthena_hook_seconds", "Time spent in hooks.", labels=["plugin", "hook"])
        errors = CounterMetricFamily("kthena_hook_errors", "Hook calls that failed.", labels=["plugin", "hook"])
        for installed in self._plugins.all():
            for hook, usage in installed.usage.items():
                seconds.add_metric([installed.name, hook], usage.calls, usage.seconds)
                errors.add_metric([installed.name, hook], usage.errors)
        yield from (seconds, errors)

        yield from _of_servings(reconciler.tracked.copy())


def _of_servings(servings: Mapping[ServingKey, Tracked]) -> Iterable[Metric]:
    def gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"kthena_{name}", description, labels=["namespace", "name", *labels])

    conditions = gauge("condition", "1 for the status that the condition has.", "type", "status")
    groups = gauge("groups", "Groups by state.", "state")
    replicas = gauge("role_replicas", "A role's wanted and serving replicas, over all groups.", "role", "state")
    rollout = gauge("rollout_state", "1 for the state that the rollout is in.", "state")
    devices = gauge("idle_devices", "Devices held by pods that do not serve.", "resource")
    rebuilds = CounterMetricFamily("kthena_rebuilds", "Rebuilds by cause.", labels=["namespace", "name", "cause"])
    for key, tracked in servings.items():
        now, causes = tracked.gauges, dict(tracked.rebuilds)
        for name, status in tracked.conditions:
            for each in ("True", "False", "Unknown"):
                conditions.add_metric([*key, name, each], each == status)
        for state, counts in (("wanted", now.wanted), ("serving", now.serving)):
            for role, count in counts.items():
                replicas.add_metric([*key, role, state], count)
        for family, counts in ((groups, now.groups), (devices, now.idle_devices), (rebuilds, causes)):
            for label, count in counts.items():
                family.add_metric([*key, label], count)
        if now.rollout:
            rollout.add_metric([*key, now.rollout], 1)
    return conditions, groups, replicas, rollout, devices, rebuilds
