"""A store's figures as Prometheus metrics."""

import itertools
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from kvkeep.metrics.series import TRANSFER_BOUNDS, Counter
from kvkeep.metrics.snapshot import Snapshot

_RATIOS = {
    "cache_hit_rate": (Snapshot.hit_rate, "Restored tokens over prompt tokens"),
    "spec_accept_length": (Snapshot.accept_length, "Tokens gained a step, with the bonus token"),
    "spec_accept_rate": (Snapshot.accept_rate, "Accepted over proposed draft tokens"),
}


class StoreCollector(Collector):
    """Takes a new snapshot at every scrape."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot()
        families = (*_ratios(snapshot), *_counters(snapshot), *_occupancy(snapshot))
        return (family for family in (*families, _transfers(snapshot)) if family.samples)


def _ratios(snapshot: Snapshot) -> Iterator[Metric]:
    for name, (ratio, meaning) in _RATIOS.items():
        family = GaugeMetricFamily(f"kvkeep_{name}", meaning, labels=["model"])
        for model in snapshot.models:
            if (value := ratio(snapshot, model)) is not None:
                family.add_metric([model], value)
        yield family


def _counters(snapshot: Snapshot) -> Iterator[Metric]:
    for counter, series in snapshot.counters.items():
        if counter not in (Counter.TRANSFERS, Counter.TRANSFER_SECONDS):
            name = f"kvkeep_{counter.name.lower()}"
            family = CounterMetricFamily(name, counter.meaning, labels=counter.labels)
            for labels, value in series.items():
                family.add_metric(labels, value)
            yield family


def _occupancy(snapshot: Snapshot) -> Iterator[Metric]:
    used = GaugeMetricFamily("kvkeep_used_bytes", "Bytes held", labels=["model", "tier"])
    for labels in itertools.product(snapshot.models, snapshot.budgets):
        used.add_metric(labels, sum(u.bytes for u in snapshot.usage if (u.model, u.tier) == labels))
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
