"""Load or recompute, from what all processes of a store have measured."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvkeep.faults import Faults
from kvkeep.metrics.series import Counter
from kvkeep.policy import pace
from kvkeep.tiers.records.journal import Errand, Journal
from kvkeep.tiers.remote.search import Search
from kvkeep.tiers.remote.tier import RemoteTier
from kvkeep.workers import Workers

_FRESH = 0.5  # seconds


class Pacer:
    """Answers from memory, since the journal lies on the very disk that may be slow."""

    def __init__(self, journal: Journal, faults: Faults, *, patient: bool) -> None:
        """A `patient` one always waits for a load."""
        self._journal, self._faults, self._patient = journal, faults, patient
        self._token_seconds: dict[str, float] = {}
        self._bypasses: dict[Errand, pace.Bypass] = {}
        self._thread, self._asked = Workers("pace", 1), -_FRESH

    def recompute_seconds(self, model: str, tokens: int) -> float:
        """Infinite until the model's prefill has been timed."""
        self.refresh_soon()
        each = None if self._patient else self._token_seconds.get(model)
        return each * tokens if each else math.inf

    def bypassed(self, model: str) -> list[str]:
        """The tiers that are not to be asked now."""
        self.refresh_soon()
        now, known = time.time(), [] if self._patient else list(self._bypasses.items())
        return sorted({e.tier for e, bypass in known if e.model == model and bypass.holds(now)})

    def search(
        self, remote: RemoteTier, searches: Sequence[Search], tokens: int, *, recall: bool = False
    ) -> None:
        """Looks for as long as the `tokens` that it might find are worth."""
        model, began, trips = searches[0].shelf.model, time.monotonic(), remote.link.round_trips
        recompute = self.recompute_seconds(model, tokens)
        remote.find(searches, recall=recall, patience=pace.deadline(recompute))
        if remote.link.round_trips != trips:
            late = pace.is_late(time.monotonic() - began, recompute)
            self.note(Errand(model, remote.name, "lookup"), late=late)

    def note(self, errand: Errand, *, late: bool) -> None:
        before = self._bypasses.get(errand, pace.Bypass())
        if self._patient or (after := before.after(late, time.time())) == before:
            return
        self._bypasses[errand] = after
        if after.until:
            cause = f"{errand.operation}s for {errand.model} take longer than recomputing"
            self._faults.report(f"the {errand.tier} tier is bypassed; it is probed later", cause)
        self._later(partial(self._journal.set_bypass, errand, after))

    def refresh(self) -> None:
        """Raises OSError."""
        timed = Counter.COMPUTE_SECONDS, Counter.COMPUTED_TOKENS
        counters = self._journal.counters(timed)
        seconds, tokens = (counters.get(counter, {}) for counter in timed)
        self._token_seconds = {m[0]: seconds[m] / tokens[m] for m in seconds if tokens.get(m)}
        shared = self._journal.bypasses()
        if not self._thread.waiting:  # or else this process knows better
            self._bypasses = self._bypasses | shared

    def refresh_soon(self) -> None:
        if (now := time.monotonic()) - self._asked >= _FRESH and not self._thread.waiting:
            self._asked = now
            self._later(self.refresh)

    def close(self) -> None:
        self._thread.stop(timeout=1)

    def _later(self, task: Callable[[], None]) -> None:
        self._thread.submit(self._faults.tolerated("cannot read metrics")(task))
