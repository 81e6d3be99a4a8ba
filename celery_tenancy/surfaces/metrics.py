"""Prometheus metrics. This needs the ``metrics`` extra."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..app.extension import extension_of
from ..model.history import BUCKETS
from ..model.text import printable
from ..store import reports
from .tenancy import Tenancy

_COUNTS = {
    "waiting": "Tasks that are due and have not started",
    "runnable": "Waiting tasks that only need a free worker",
    "held": "Waiting tasks that a limit or a pause holds back",
    "scheduled": "Tasks that wait for a countdown or an eta",
    "running": "Tasks that are running",
}
_TIMINGS = {
    "worker_wait": "How long tasks that could start waited for a worker",
    "limit_wait": "How long tasks were held back by a limit or a pause",
    "run": "How long attempts ran",
}


class TenancyCollector(Collector):
    """Reads Redis at each scrape. Only the ``tenants`` busiest tenants get a label."""

    def __init__(self, app: Any, tenants: int = 20) -> None:
        self._app, self._tenancy, self._tenants = app, Tenancy(app), tenants

    def describe(self) -> list[Metric]:
        """Without this, registering the collector would call Redis."""
        return []

    def collect(self) -> Iterator[Metric]:
        queues = self._tenancy.queues()
        tenants = self._tenancy.tenants(self._tenants) if self._tenants else []
        by_queue = [((queue.name,), queue) for queue in queues]
        by_tier = [((queue.name, tier), counts) for queue in queues for tier, counts in queue.tiers.items()]
        by_tenant = [((tenant.id, tenant.tier or ""), tenant) for tenant in tenants]
        for field, meaning in _COUNTS.items():
            yield _gauge(field, meaning, ["queue"], by_queue, field)
            yield _gauge(f"tier_{field}", meaning, ["queue", "tier"], by_tier, field)
            yield _gauge(f"tenant_{field}", meaning, ["tenant", "tier"], by_tenant, field)
        oldest = "How long the oldest waiting task has waited"
        yield _gauge("oldest_wait_seconds", oldest, ["queue"], by_queue, "oldest_wait")
        yield _gauge("tenant_oldest_wait_seconds", oldest, ["tenant", "tier"], by_tenant, "oldest_wait")
        yield _gauge("paused", "Whether the queue is paused", ["queue"], by_queue, "paused")
        yield _gauge("workers", "Live workers that serve the queue", ["queue"], by_queue, "workers")

        counters = {
            "outcome": CounterMetricFamily(
                "celery_tenancy_outcomes", "Attempts that ended", labels=["queue", "tier", "outcome"]
            ),
            "limit": CounterMetricFamily(
                "celery_tenancy_limit_hits", "Times that a limit held work back", labels=["queue", "tier", "limit"]
            ),
        }
        for event, count in sorted(reports.events(extension_of(self._app).store).items()):
            counters[event.kind].add_metric([printable(event.queue), event.tier, event.label], count)
        yield from counters.values()
        yield from self._histograms()

    def _histograms(self) -> Iterator[Metric]:
        rows = self._tenancy.timings()
        for measure, meaning in _TIMINGS.items():
            family = HistogramMetricFamily(f"celery_tenancy_{measure}_seconds", meaning, labels=["queue", "tier"])
            for row in rows:
                histogram = getattr(row, measure)
                buckets = list(zip(map(floatToGoString, BUCKETS), itertools.accumulate(histogram.counts), strict=True))
                family.add_metric([printable(row.queue), row.tier], buckets, histogram.total)
            yield family


def _gauge(name: str, meaning: str, labels: list[str], rows: Any, field: str) -> Metric:
    gauge = GaugeMetricFamily(f"celery_tenancy_{name}", meaning, labels=labels)
    for values, row in rows:
        gauge.add_metric([printable(value) for value in values], float(getattr(row, field)))
    return gauge
