"""Hit rate against size, and what that says to buy."""

from collections.abc import Callable
from dataclasses import dataclass

import humanfriendly

from kvkeep.policy.wear import DAY
from kvkeep.simulator.replay import Trace, hit_rates
from kvkeep.units import format_size

POLICIES = {"default": "kvkeep", "lru": "LRU", "optimum": "Optimum"}
"""With their names for people."""

_DOUBLINGS = 8
_SHARES = {"memory": 0.5, "disk": 0.95}  # of the hits that a cache of any size could have


@dataclass(frozen=True)
class Sweep:
    trace: Trace
    token_bytes: int | None
    capacities: list[int]
    """In tokens. The last holds every block of the trace."""
    rates: dict[str, list[float]]

    @classmethod
    def of(cls, trace: Trace, token_bytes: int | None, advance: Callable[[], object]) -> "Sweep":
        """`advance` is called after each request, under each policy."""
        top = max(trace.distinct_tokens // trace.block_tokens - 1, 0).bit_length()
        powers = range(max(top - _DOUBLINGS, 0), top + 1)
        capacities = [trace.block_tokens << power for power in powers]
        rates = {policy: hit_rates(trace, policy, capacities, advance) for policy in POLICIES}
        return cls(trace, token_bytes, capacities, rates)

    @property
    def ceiling(self) -> float:
        return self.rates["optimum"][-1]

    @property
    def advice(self) -> dict[str, int]:
        """By tier, the smallest capacity that has its share of the hits."""
        points = list(zip(self.capacities, self.rates["default"], strict=True))
        return {
            tier: next(capacity for capacity, rate in points if rate >= share * self.ceiling)
            for tier, share in _SHARES.items()
        }

    def size(self, tokens: int) -> str:
        return format_size(tokens * self.token_bytes) if self.token_bytes else f"{tokens:,} tokens"

    def rows(self) -> list[list[str]]:
        """A table for people, headers first."""
        columns = {"Tokens": [f"{capacity:,}" for capacity in self.capacities]}
        if self.token_bytes:
            columns["Size"] = list(map(self.size, self.capacities))
        for policy, name in POLICIES.items():
            columns[name] = [f"{rate:.1%}" for rate in self.rates[policy]]
        return [list(columns), *map(list, zip(*columns.values(), strict=True))]

    def verdict(self) -> list[str]:
        requests, tokens = len(self.trace.requests), self.trace.prompt_tokens
        whole = f"{requests:,} requests, {tokens:,} prompt tokens"
        if not self.ceiling:
            return [f"{whole}: no whole block is ever repeated, so no cache would help."]
        lines = [f"{whole}: a cache of any size restores {self.ceiling:.1%} of them at most."]
        for tier, capacity in self.advice.items():
            rate = self.rates["default"][self.capacities.index(capacity)]
            untried = capacity == self.capacities[0] > self.trace.block_tokens
            lines.append(
                f"{tier.capitalize()}: {self.size(capacity)} restores {rate:.1%}, "
                f"which is {rate / self.ceiling:.0%} of that."
                + (" Less may do: no smaller size was tried." if untried else "")
            )
        return lines + self._caveats()

    def _caveats(self) -> list[str]:
        later = "Prefixes that come back later than that are not in it, and would need more disk."
        if (seconds := self.trace.seconds) < 1:
            return [f"These sizes hold for as long a time as the log covers. {later}"]
        span = humanfriendly.format_timespan(round(seconds), max_units=2)
        daily = round(self.trace.distinct_tokens * DAY / seconds)
        wear = f"At this pace, new KV comes to {self.size(daily)} a day."
        if (turns := daily / self.advice["disk"]) > 1:
            wear += (
                f" That is {turns:,.1f} times the disk above, and by default a drive takes its own "
                "size a day: for these hit rates, use more drives or raise KVKEEP_WRITE_LIMIT."
            )
        return [f"The log covers {span}. {later}", wear]
