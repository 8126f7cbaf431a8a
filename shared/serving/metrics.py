"""What Prometheus scrapes from /metrics."""

import itertools
import secrets
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from shared.serving.fingerprint import publish_record
from shared.serving.protocols import SupportsStats, SupportsTranscription
from shared.stats import SECONDS_BUCKETS, EngineStats, batch_sizes, fallbacks

_BATCH_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
_INCIDENT_STATUSES = (429, 500, 503)
_REPO = Path(__file__).absolute().parents[2]
_LIBRARIES = ("torch", "transformers", "onnxruntime", "vllm")


def _build(model: str) -> dict[str, str]:
    """A checkout has no publish record, and a library that is not in use has no version."""
    commit = publish_record(_REPO).get("source_commit")
    versions = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in _LIBRARIES}
    return {"model": model, "commit": str(commit or "unknown"), **versions}


def _batch_histogram() -> Metric:
    counts = dict(batch_sizes)  # in one step, since the model's thread writes to it
    buckets = [
        (str(float(bound)), sum(count for size, count in counts.items() if size <= bound))
        for bound in _BATCH_BUCKETS
    ]
    return HistogramMetricFamily(
        "endpoint_batch_size",
        "Items in each batch or decoding step",
        [*buckets, ("+Inf", sum(counts.values()))],
        sum(size * count for size, count in counts.items()),
    )


class _ModelCollector(Collector):
    """Reads the `stats` of a handler, or of its speech engine, if it has them."""

    def __init__(self, handler: object) -> None:
        self._handler = handler

    def collect(self) -> Iterator[Metric]:
        given_up = GaugeMetricFamily("endpoint_fallback", "Fast paths given up", labels=["part"])
        for part in sorted(fallbacks):
            given_up.add_metric([part], 1)
        yield given_up
        yield _batch_histogram()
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


class Metrics(Collector):
    def __init__(self, handler: object, model: str) -> None:
        registry = self.registry = CollectorRegistry()
        self.routes: set[str] = set()
        self._replica = {"replica": secrets.token_hex(4)}
        Info("endpoint_build", "The code that serves", registry=registry).info(_build(model))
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

    def collect(self) -> Iterator[Metric]:
        """A gateway gives each scrape to any replica, and their counters must not mix."""
        for family in self.registry.collect():
            own = [one._replace(labels=one.labels | self._replica) for one in family.samples]
            family.samples = own
            yield family

    def add_routes(self, routes: Iterable[Any]) -> None:
        for route in routes:
            self.routes.add(route.path)
            if "POST" in getattr(route, "methods", ()):
                # Prometheus sees no increase in a series that first appears above 0.
                for status in (200, *_INCIDENT_STATUSES):
                    self.requests.labels(route.path, status)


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
