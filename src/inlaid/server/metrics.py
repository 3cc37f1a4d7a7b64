"""Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from inlaid.results import Reply
from inlaid.tasks.service import Service

Readings = dict[str, tuple[str, Callable[[Service], float]]]

GAUGES: Readings = {
    "running": ("Sequences being computed.", lambda s: len(s.core.scheduler.running)),
    "waiting": ("Sequences queued for a place.", lambda s: len(s.core.scheduler.waiting)),
    "kv_pages": ("Pages in the KV cache.", lambda s: s.core.scheduler.pool.size),
    "kv_pages_free": ("Pages that no sequence holds.", lambda s: s.core.scheduler.pool.available),
    "encoder_cache_bytes": ("Encoder rows kept.", lambda s: s.core.encoded.nbytes),
    "media_cache_bytes": ("Decoded media kept.", lambda s: s.expansions.nbytes),
    "memory_plan_bytes": ("Weights and caches at their fullest.", lambda s: s.config.plan.total),
}
COUNTERS: Readings = {
    "preemptions": ("Sequences that lost their pages.", lambda s: s.core.scheduler.preemptions),
    "retried_steps": ("Batches that failed, and ran one by one.", lambda s: s.core.retried_steps),
    "encodes": ("Tiles and frames encoded.", lambda s: s.core.encoded.encodes),
    "media_cache_hits": ("Media known by its bytes.", lambda s: s.expansions.hits),
    "media_cache_misses": ("Media that had to be decoded.", lambda s: s.expansions.misses),
}


class Metrics(Collector):
    def __init__(self, services: Mapping[str, Service]) -> None:
        self._services = services
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def seconds(name: str, meaning: str, least: float) -> Histogram:
            buckets = [least * 2**power for power in range(13)]
            return Histogram(name, meaning, ["model"], registry=registry, buckets=buckets)

        self.in_flight = Gauge("inlaid_requests_in_flight", "Requests admitted.", registry=registry)
        self.requests = Counter(
            "inlaid_requests", "Requests.", ["route", "status"], registry=registry
        )
        self._tokens = Counter("inlaid_tokens", "Tokens.", ["model", "kind"], registry=registry)
        self._first_token = seconds("inlaid_first_token_seconds", "Time to the first token.", 0.02)
        self._per_token = seconds("inlaid_token_seconds", "An answer's mean time per token.", 0.001)

    def observe(self, model: str, replies: Sequence[Reply], prompt: int, cached: int) -> None:
        self._tokens.labels(model, "prompt").inc(prompt)
        self._tokens.labels(model, "cached").inc(cached)
        for reply in replies:
            first, count = reply.timings["first_token"], len(reply.token_ids)
            self._tokens.labels(model, "generated").inc(count)
            self._tokens.labels(model, "drafted").inc(reply.drafted)
            self._tokens.labels(model, "accepted").inc(reply.accepted)
            self._first_token.labels(model).observe(first)
            if count > 1:
                self._per_token.labels(model).observe(
                    (reply.timings["total"] - first) / (count - 1)
                )

    def collect(self) -> Iterator[Metric]:
        for family, readings in (GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS):
            for name, (meaning, read) in readings.items():
                metric = family(f"inlaid_{name}", meaning, labels=["model"])
                for model, service in list(self._services.items()):
                    metric.add_metric([model], read(service))
                yield metric
