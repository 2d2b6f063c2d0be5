"""What `/metrics` shows. No label holds anything that a client wrote."""

import functools

import prometheus_client as prometheus

_SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.in_progress = prometheus.Gauge(
            "blockwright_requests_in_progress", "Requests that run or wait", registry=registry
        )
        seconds = prometheus.Histogram(
            "blockwright_request_seconds",
            "The time of each request. Status 499 means that its client left.",
            ["route", "status"],
            registry=registry,
            buckets=_SECONDS,
        )
        items = prometheus.Histogram(
            "blockwright_batch_items",
            "How many items shared each batch",
            ["model"],
            registry=registry,
            buckets=[1, 2, 4, 8, 16, 32, 64],
        )
        tokens = prometheus.Counter(
            "blockwright_tokens", "Tokens read and written", ["model", "kind"], registry=registry
        )
        self.request_seconds = functools.cache(seconds.labels)
        self.batch_items, self.tokens = (
            functools.cache(items.labels),
            functools.cache(tokens.labels),
        )
