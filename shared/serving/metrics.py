"""What Prometheus scrapes from /metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "endpoint_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "endpoint_request_seconds",
            "From a request's headers to the end of its reply",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.open_requests = Gauge(
            "endpoint_open_requests", "Requests uploading, waiting or running", registry=registry
        )
        self.open_bytes = Gauge(
            "endpoint_open_bytes", "The size of their bodies", registry=registry
        )
