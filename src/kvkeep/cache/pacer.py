"""Load or recompute, from what all processes of a store have measured."""

import time
from collections.abc import Callable
from functools import partial

from kvkeep.faults import Faults
from kvkeep.metrics.series import Counter
from kvkeep.policy.pace import Bypass
from kvkeep.tiers.journal import Journal
from kvkeep.workers import Workers

_FRESH = 0.5  # seconds


class Pacer:
    """Answers from memory, since the journal lies on the very disk that may be slow."""

    def __init__(self, journal: Journal, faults: Faults, *, patient: bool) -> None:
        """A `patient` one always waits for a load."""
        self._journal, self._faults, self._patient = journal, faults, patient
        self._token_seconds: dict[str, float] = {}
        self._bypasses: dict[tuple[str, str], Bypass] = {}
        self._thread, self._asked = Workers("pace", 1), -_FRESH

    def recompute_seconds(self, model: str, tokens: int) -> float | None:
        """None until the model's prefill has been timed."""
        self.refresh_soon()
        each = None if self._patient else self._token_seconds.get(model)
        return each and each * tokens

    def bypassed(self, model: str) -> list[str]:
        """The tiers that are not to be asked now."""
        self.refresh_soon()
        now, known = time.time(), [] if self._patient else list(self._bypasses.items())
        return [tier for (name, tier), bypass in known if name == model and bypass.holds(now)]

    def note(self, model: str, tier: str, *, late: bool) -> None:
        before = self._bypasses.get((model, tier), Bypass())
        if self._patient or (after := before.after(late, time.time())) == before:
            return
        self._bypasses[model, tier] = after
        if after.until:
            cause = f"loads of {model} take longer than recomputing; it is probed again later"
            self._faults.report(f"the {tier} tier is bypassed", cause)
        self._later(partial(self._journal.set_bypass, model, tier, after))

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
