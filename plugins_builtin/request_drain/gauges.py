"""Which gauges count an engine's requests, and their sum in a page of Prometheus text."""

import math
import re

from prometheus_client.parser import text_string_to_metric_families

# An engine is known by its first gauge. The others depend on its version and mode.
_ENGINES = (
    ("vllm:num_requests_running", "vllm:num_requests_waiting"),
    (
        "sglang:num_running_reqs",
        "sglang:num_queue_reqs",
        "sglang:num_grammar_queue_reqs",
        "sglang:num_prefill_prealloc_queue_reqs",
        "sglang:num_prefill_bootstrap_queue_reqs",
        "sglang:num_prefill_inflight_queue_reqs",
        "sglang:num_decode_prealloc_queue_reqs",
        "sglang:num_decode_transfer_queue_reqs",
        "sglang:num_decode_host_receive_queue_reqs",
    ),
    ("llamacpp:requests_processing", "llamacpp:requests_deferred"),
)
HOW_TO_ENABLE = (
    "start SGLang with --enable-metrics, llama.cpp with --metrics and vLLM without --disable-log-stats, "
    "or set config.port or config.metric"
)


class MetricsError(Exception):
    """The message is shown on the ModelServing, so it never quotes the pod's answer."""


class Gauges:
    """Those of the known engines, or only `metric`."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._engines = ((metric,),) if metric else _ENGINES
        names = "|".join(re.escape(name) for engine in self._engines for name in engine)
        self._line = re.compile(rf"\n(?:{names})[{{ \t][^\n]*".encode())

    def select(self, lines: bytes) -> bytes:
        """The lines that matter. Most of a page is histograms, which would be slow to parse."""
        return b"".join(self._line.findall(b"\n" + lines))

    def requests(self, selected: bytes) -> float:
        """The sum over all gauges and labels, so over every engine and rank behind this port."""
        try:
            samples = [each for family in text_string_to_metric_families(selected.decode()) for each in family.samples]
        except (ValueError, IndexError):
            raise MetricsError("is not Prometheus text; check config.port") from None
        if {each.name for each in samples}.isdisjoint(engine[0] for engine in self._engines):
            if self._metric:
                raise MetricsError(f"has no {self._metric}; check config.metric and config.port")
            raise MetricsError(f"has no request gauge of vLLM, SGLang or llama.cpp; {HOW_TO_ENABLE}")
        if not all(0 <= each.value < math.inf for each in samples):
            raise MetricsError("has a value that is not a count of requests; check config.metric")
        return sum(each.value for each in samples)
