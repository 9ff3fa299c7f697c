"""A store's figures at one moment, summed over all its processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvkeep.metrics.series import Counter


class Usage(NamedTuple):
    """What one identity of a model holds in one tier."""

    model: str
    identity: Mapping[str, object]
    tier: str
    entries: int
    bytes: int


class WriteLimit(NamedTuple):
    bytes_a_day: int
    bytes_left: int
    binding: bool
    """Whether it has kept an entry off the disk within the last hour."""


@dataclass(frozen=True)
class Snapshot:
    counters: Mapping[Counter, Mapping[tuple[str, ...], float]] = field(default_factory=dict)
    """By counter, then by the values of its labels."""
    usage: tuple[Usage, ...] = ()
    budgets: Mapping[str, int] = field(default_factory=dict)
    """Of the tiers that exist: a memory tier does only while some process has the store open."""
    write_limit: WriteLimit | None = None
    bypassed: Mapping[str, list[str]] = field(default_factory=dict)
    """By model, the tiers that are slower than recomputing."""

    @property
    def models(self) -> list[str]:
        return sorted({*self.values("model"), *(usage.model for usage in self.usage)})

    @property
    def tiers(self) -> list[str]:
        """Those that exist or were used, the fastest first."""
        return sorted({*self.values("tier"), *self.budgets}, key=lambda t: (t != "memory", t))

    def values(self, label: str) -> list[str]:
        """Those that the label has in any series."""
        found = {
            labels[counter.labels.index(label)]
            for counter, series in self.counters.items()
            if label in counter.labels
            for labels in series
        }
        return sorted(found)

    def used(self, model: str | None = None, tier: str | None = None) -> int:
        """Bytes held."""
        own = (u for u in self.usage if model in (None, u.model) and tier in (None, u.tier))
        return sum(usage.bytes for usage in own)

    def since(self, earlier: "Snapshot") -> "Snapshot":
        """With what each counter has gained. One that went down has started again from zero."""

        def gain(counter: Counter, labels: tuple[str, ...], value: float) -> float:
            before = earlier.counters.get(counter, {}).get(labels, 0)
            return value - before if value >= before else value

        gains = {
            counter: {labels: gain(counter, labels, value) for labels, value in series.items()}
            for counter, series in self.counters.items()
        }
        return replace(self, counters=gains)

    def total(self, counter: Counter, **wanted: str) -> float:
        """The sum of the series whose labels have the `wanted` values."""
        return sum(
            value
            for labels, value in self.counters.get(counter, {}).items()
            if wanted.items() <= dict(zip(counter.labels, labels, strict=True)).items()
        )

    # A ratio is None, not zero, until its phase has happened.

    def hit_rate(self, model: str) -> float | None:
        return self._ratio(Counter.RESTORED_TOKENS, Counter.PROMPT_TOKENS, model)

    def accept_rate(self, model: str) -> float | None:
        return self._ratio(Counter.SPEC_ACCEPTED_TOKENS, Counter.SPEC_PROPOSED_TOKENS, model)

    def accept_length(self, model: str) -> float | None:
        drafts = self._ratio(Counter.SPEC_ACCEPTED_TOKENS, Counter.SPEC_STEPS, model)
        return None if drafts is None else drafts + 1  # every step also gains a bonus token

    def _ratio(self, part: Counter, whole: Counter, model: str) -> float | None:
        total = self.total(whole, model=model)
        return self.total(part, model=model) / total if total else None
