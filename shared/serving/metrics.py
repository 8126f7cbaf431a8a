"""What Prometheus scrapes from /metrics."""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from shared.serving.protocols import SupportsStats, SupportsTranscription
from shared.stats import SECONDS_BUCKETS, EngineStats, fallbacks


class _ModelCollector(Collector):
    """Reads the `stats` of a handler, or of its speech engine, if it has them."""

    def __init__(self, handler: object) -> None:
        self._handler = handler

    def collect(self) -> Iterator[Metric]:
        given_up = GaugeMetricFamily("endpoint_fallback", "Fast paths given up", labels=["part"])
        for part in sorted(fallbacks):
            given_up.add_metric([part], 1)
        yield given_up
        source = self._handler
        if isinstance(self._handler, SupportsTranscription):
            source, seconds = self._handler.pipeline.engine, self._handler.pipeline.audio_seconds
            yield CounterMetricFamily("endpoint_audio_seconds", "Audio transcribed", seconds)
        stats = source.stats if isinstance(source, SupportsStats) else None
        if not isinstance(stats, EngineStats):  # a user's handler may mean something else by it
            return
        yield GaugeMetricFamily("endpoint_sequences_running", "In the batch", stats.running)
        yield GaugeMetricFamily("endpoint_sequences_waiting", "Waiting for a slot", stats.waiting)
        if budget := stats.cache_budget_bytes:
            yield GaugeMetricFamily("endpoint_cache_bytes", "KV cache in use", stats.cache_bytes)
            yield GaugeMetricFamily("endpoint_cache_budget_bytes", "Its limit", budget)
            yield CounterMetricFamily("endpoint_preemptions", "For lack of it", stats.preemptions)
        yield CounterMetricFamily("endpoint_prompt_tokens", "Prefilled", stats.prompt_tokens)
        yield CounterMetricFamily("endpoint_generated_tokens", "Generated", stats.generated_tokens)
        bounds = [*(str(float(bound)) for bound in SECONDS_BUCKETS), "+Inf"]
        yield HistogramMetricFamily(
            "endpoint_time_to_first_token_seconds",
            "From handing a prompt or a chunk to the engine until its first token",
            list(zip(bounds, itertools.accumulate(stats.first_token_counts), strict=True)),
            stats.first_token_seconds,
        )


class Metrics:
    def __init__(self, handler: object) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_ModelCollector(handler))
        self.requests = Counter(
            "endpoint_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "endpoint_request_seconds",
            "From a request's headers to the end of its reply",
            ["route"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self.open_requests = Gauge(
            "endpoint_open_requests", "Requests uploading, waiting or running", registry=registry
        )
        self.open_bytes = Gauge(
            "endpoint_open_bytes", "The size of their bodies", registry=registry
        )


class LiveMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.sessions = Gauge("endpoint_live_sessions", "Open sessions", registry=registry)
        self.final_seconds = Histogram(
            "endpoint_live_final_seconds",
            "From handing a live turn to the model until its final text",
            buckets=(0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 30),
            registry=registry,
        )
        self.partials = Counter(
            "endpoint_live_partials", "Partial decodings begun", ["outcome"], registry=registry
        )
