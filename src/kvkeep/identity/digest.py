"""One digest for structured values, the same in every process and on every machine."""

import hashlib
import json

from kvkeep.arrays import KEY_BYTES


def digest(*values: object) -> bytes:
    """128 bits of SHA-256 over JSON values and bytes, with no two inputs spelled alike."""
    text = json.dumps(values, sort_keys=True, default=_spell_bytes)
    return hashlib.sha256(text.encode()).digest()[:KEY_BYTES]


def _spell_bytes(value: object) -> dict[str, str]:
    # Any other object's text could hide a difference, or differ between processes.
    if not isinstance(value, bytes):
        raise TypeError(f"a {type(value).__name__} cannot be part of a key: convert it to JSON")
    return {"\0bytes": value.hex()}
