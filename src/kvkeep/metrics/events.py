"""What engines report. Each phase has an event of its own, so none can write another's figures."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """Why a hit ended before the prompt did."""

    NEVER_SEEN = "never_seen"
    DIVERGED = "diverged"
    EVICTED = "evicted"
    EXPIRED = "expired"
    OTHER_IDENTITY = "other_identity"
    DAMAGED = "damaged"
    UNCACHEABLE = "uncacheable"
    TOO_SLOW = "too_slow"
    DROPPED = "dropped"
    WRITE_LIMIT = "write_limit"
    NO_SNAPSHOT = "no_snapshot"
    NOT_LOADED = "not_loaded"


@dataclass(frozen=True)
class Miss:
    reason: Reason
    detail: str
    """A phrase for people. It must hold no prompt text, tokens or salt."""
    start: int = 0
    """The first token that had to be computed."""


@dataclass(frozen=True)
class Prefill:
    """One request's prompt, reported once for all ranks, after its load has succeeded or failed."""

    prompt_tokens: int
    restored_tokens: int
    miss: Miss | None = None


@dataclass(frozen=True)
class Compute:
    """How long the engine took over prompt tokens that it had to compute."""

    tokens: int
    seconds: float


@dataclass(frozen=True)
class Decode:
    """Verification steps of speculative decoding. Neither count includes the bonus tokens."""

    steps: int
    proposed_tokens: int
    accepted_tokens: int


Event = Prefill | Compute | Decode
