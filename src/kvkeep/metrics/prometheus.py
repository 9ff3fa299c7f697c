"""A store's figures as Prometheus metrics."""

import itertools
import threading
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import generate_latest, start_http_server
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector, CollectorRegistry
from prometheus_client.utils import floatToGoString

from kvkeep.metrics.events import Reason
from kvkeep.metrics.series import REMOTE, TRANSFER_BOUNDS, Counter
from kvkeep.metrics.snapshot import Snapshot

_RATIOS = {
    "cache_hit_rate": (Snapshot.hit_rate, "Restored tokens over prompt tokens"),
    "spec_accept_length": (Snapshot.accept_length, "Tokens gained a step, with the bonus token"),
    "spec_accept_rate": (Snapshot.accept_rate, "Accepted over proposed draft tokens"),
}
# These start at zero, since `rate()` cannot see the event that creates a series.
_RARE = (Counter.MISSES, Counter.MISSED_TOKENS, Counter.EVICTIONS, Counter.DROPPED_SAVES)


class StoreCollector(Collector):
    """Takes a new snapshot at every scrape."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot()
        families = (*_ratios(snapshot), *_counters(snapshot), *_occupancy(snapshot))
        return (family for family in (*families, _transfers(snapshot)) if family.samples)


def exposition(snapshot: Snapshot) -> bytes:
    return generate_latest(_registry(lambda: snapshot))


def serve(snapshot: Callable[[], Snapshot], host: str, port: int) -> tuple[int, threading.Thread]:
    """Returns the port, which the system chooses if given 0, and the thread that serves it."""
    server, thread = start_http_server(port, host, _registry(snapshot))
    return server.server_port, thread


def _registry(snapshot: Callable[[], Snapshot]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(StoreCollector(snapshot))
    return registry


def _ratios(snapshot: Snapshot) -> Iterator[Metric]:
    for name, (ratio, meaning) in _RATIOS.items():
        family = GaugeMetricFamily(f"kvkeep_{name}", meaning, labels=["model"])
        for model in snapshot.models:
            if (value := ratio(snapshot, model)) is not None:
                family.add_metric([model], value)
        yield family


def _counters(snapshot: Snapshot) -> Iterator[Metric]:
    local = [tier for tier in snapshot.tiers if tier != REMOTE]
    values = {"model": snapshot.models, "tier": local, "reason": list(map(str, Reason))}
    for counter in Counter:
        if counter not in (Counter.TRANSFERS, Counter.TRANSFER_SECONDS):
            name = f"kvkeep_{counter.name.lower()}"
            family = CounterMetricFamily(name, counter.meaning, labels=counter.labels)
            series = dict(snapshot.counters.get(counter, {}))
            if counter in _RARE:
                for labels in itertools.product(*(values[label] for label in counter.labels)):
                    series.setdefault(labels, 0)
            for labels, value in series.items():
                family.add_metric(labels, value)
            yield family


def _occupancy(snapshot: Snapshot) -> Iterator[Metric]:
    used = GaugeMetricFamily("kvkeep_used_bytes", "Bytes held", labels=["model", "tier"])
    for labels in itertools.product(snapshot.models, snapshot.budgets):
        used.add_metric(labels, snapshot.used(*labels))
    budget = GaugeMetricFamily("kvkeep_budget_bytes", "Bytes that may be held", labels=["tier"])
    for tier, size in snapshot.budgets.items():
        budget.add_metric([tier], size)
    yield from (used, budget)


def _transfers(snapshot: Snapshot) -> Metric:
    timed, counts = Counter.TRANSFER_SECONDS, snapshot.counters.get(Counter.TRANSFERS, {})
    family = HistogramMetricFamily("kvkeep_transfer_seconds", timed.meaning, labels=timed.labels)
    for labels, seconds in snapshot.counters.get(timed, {}).items():
        within = itertools.accumulate(counts.get((*labels, str(b)), 0) for b in TRANSFER_BOUNDS)
        bounds = map(floatToGoString, TRANSFER_BOUNDS)
        family.add_metric(labels, list(zip(bounds, within, strict=True)), seconds)
    return family
