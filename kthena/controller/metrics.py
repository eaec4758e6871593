"""Prometheus metrics. They are read from the controller's own counts when scraped, so the hot paths pay little."""

from collections import Counter
from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from kthena.client.client import Client
from kthena.controller.manager import Manager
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

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterable[Metric]:
        reconciler = self._manager.reconciler
        yield GaugeMetricFamily("kthena_leader", "1 while this replica may write.", self._leading())
        yield GaugeMetricFamily("kthena_queue_depth", "ModelServings that wait for a pass.", len(self._manager.queue))

        requests = CounterMetricFamily("kthena_api_requests", "Code 0 had no answer.", labels=["method", "code"])
        for (method, status), count in self._requests.items():
            requests.add_metric([method, str(status)], count)
        yield requests

        seconds = SummaryMetricFamily("kthena_hook_seconds", "Time spent in hooks.", labels=["plugin", "hook"])
        errors = CounterMetricFamily("kthena_hook_errors", "Hook calls that failed.", labels=["plugin", "hook"])
        for installed in self._plugins.all():
            for hook, usage in installed.usage.items():
                seconds.add_metric([installed.name, hook], usage.calls, usage.seconds)
                errors.add_metric([installed.name, hook], usage.errors)
        yield from (seconds, errors)

        groups = GaugeMetricFamily("kthena_groups", "Groups by state.", labels=["namespace", "name", "state"])
        rebuilds = CounterMetricFamily("kthena_rebuilds", "Rebuilds by cause.", labels=["namespace", "name", "cause"])
        for key, tracked in reconciler.tracked.items():
            for state, count in tracked.groups.items():
                groups.add_metric([*key, state], count)
            for cause, count in tracked.rebuilds.items():
                rebuilds.add_metric([*key, cause], count)
        yield from (groups, rebuilds)
