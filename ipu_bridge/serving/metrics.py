"""What the server counts, in Prometheus' terms. Labels never hold a client's text."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "ipu_bridge_requests", "Inference requests", ["model", "status"], registry=registry
        )
        self.seconds = Histogram(
            "ipu_bridge_request_seconds",
            "Time to a successful answer",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.batches = Histogram(
            "ipu_bridge_batch_requests",
            "Requests in one run",
            ["model"],
            buckets=(1, 2, 4, 8, 16, 64),
            registry=registry,
        )
        self.queued = Gauge(
            "ipu_bridge_queued_requests", "Requests waiting", ["model"], registry=registry
        )
