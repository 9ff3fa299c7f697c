"""Collects one process's counts in memory, until the store's journal takes them."""

import bisect
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from kvkeep.metrics.events import Compute, Decode, Event, Prefill, Reason
from kvkeep.metrics.series import TRANSFER_BOUNDS, UNNAMED, Counter

RECENT_REQUESTS = 1000
RECENT_LOSSES = 200_000
_FEWEST_TIMED_TOKENS = 64  # below that, a forward pass takes as long whatever its length

Subject = str | bytes
"""A label's value. A namespace stands for the name of its model, which only the journal knows."""


@dataclass
class Batch:
    counts: defaultdict[tuple[Counter, tuple[Subject, ...]], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    requests: deque[tuple[float, str, Prefill]] = field(
        default_factory=lambda: deque(maxlen=RECENT_REQUESTS)
    )
    losses: deque[tuple[bytes, Reason]] = field(default_factory=lambda: deque(maxlen=RECENT_LOSSES))
    models: dict[bytes, tuple[str, object]] = field(default_factory=dict)
    """By namespace, the model's name and a description of its identity."""

    def __bool__(self) -> bool:
        return bool(self.counts or self.losses or self.models)


class Recorder:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._batch = Batch()

    def record(self, model: str | None, event: Event) -> None:
        name = model or UNNAMED
        match event:
            case Prefill(prompt_tokens, restored_tokens, miss):
                counts: dict[Counter, float] = {
                    Counter.PREFILLS: 1,
                    Counter.PROMPT_TOKENS: prompt_tokens,
                    Counter.RESTORED_TOKENS: restored_tokens,
                }
                if miss:
                    self.count(Counter.MISSES, 1, name, miss.reason)
                    self.count(Counter.MISSED_TOKENS, prompt_tokens - miss.start, name, miss.reason)
            case Compute(tokens, seconds) if tokens >= _FEWEST_TIMED_TOKENS:
                counts = {Counter.COMPUTED_TOKENS: tokens, Counter.COMPUTE_SECONDS: seconds}
            case Decode(steps, proposed, accepted) if steps:
                counts = {
                    Counter.SPEC_STEPS: steps,
                    Counter.SPEC_PROPOSED_TOKENS: proposed,
                    Counter.SPEC_ACCEPTED_TOKENS: accepted,
                }
            case _:
                return
        with self._lock:  # all at once, so that no ratio is ever seen half updated
            for counter, amount in counts.items():
                self._batch.counts[counter, (name,)] += amount
            if isinstance(event, Prefill):
                self._batch.requests.append((time.time(), name, event))

    def count(self, counter: Counter, amount: float, *labels: Subject) -> None:
        with self._lock:
            self._batch.counts[counter, labels] += amount

    def time(self, seconds: float, model: Subject, operation: str, tier: str) -> None:
        bound = TRANSFER_BOUNDS[bisect.bisect_left(TRANSFER_BOUNDS, seconds)]
        self.count(Counter.TRANSFERS, 1, model, operation, tier, str(bound))
        self.count(Counter.TRANSFER_SECONDS, seconds, model, operation, tier)

    def lose(self, keys: Iterable[bytes], reason: Reason) -> None:
        """Notes why hits will end at these blocks."""
        with self._lock:
            self._batch.losses.extend((key, reason) for key in keys)

    def introduce(self, namespace: bytes, model: str | None, description: object) -> None:
        with self._lock:
            self._batch.models[namespace] = (model or UNNAMED, description)

    def take(self) -> Batch:
        with self._lock:
            batch, self._batch = self._batch, Batch()
        return batch

    def put_back(self, batch: Batch) -> None:
        """Keeps a batch that could not be written, ahead of what came since."""
        with self._lock:
            newer, self._batch = self._batch, batch
            for series, amount in newer.counts.items():
                batch.counts[series] += amount
            batch.requests += newer.requests
            batch.losses += newer.losses
            batch.models |= newer.models
