"""What a call reused, or why it could not."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reuse:
    """Token counts are summed over a batch's distinct prompts, without padding."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    reason: str | None = None
    """Why the call ran uncached. Its tokens are then not counted."""


class UncacheableError(Exception):
    """No key can describe this KV. The message says why, and the call runs uncached."""
