"""Spends a daily allowance of writes on the entries that are likeliest to come back."""

from dataclasses import dataclass

DAY = 86_400.0
_FREE_SHARE = 0.5  # of the allowance, which is spent on anything
_BINDING_FOR = 3600.0  # seconds after a refusal


@dataclass
class Allowance:
    """Holds a day's bytes at most, and fills up again evenly over a day."""

    limit: int = 0
    """Bytes a day, or 0 for any number."""
    spent: float = 0.0
    time: float = 0.0
    refused_at: float = -DAY

    def advance(self, now: float) -> None:
        if self.limit:
            earned = self.limit * max(now - self.time, 0) / DAY
            self.spent = min(max(self.spent - earned, 0), self.limit)
        self.time = now

    def spend(self, size: int) -> None:
        """A process without a limit leaves the account as it is for those that have one."""
        if self.limit:
            self.spent += size

    def admits(self, size: int, standing: float) -> bool:
        """The less is left, the smaller the share of better traffic that an entry may have."""
        left = self.limit - self.spent - size
        if self.limit and left < standing * (1 - _FREE_SHARE) * self.limit:
            self.refused_at = self.time
            return False
        return True

    @property
    def binding(self) -> bool:
        return bool(self.limit) and self.time - self.refused_at < _BINDING_FOR
