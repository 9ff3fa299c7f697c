"""Prefixes that a user wants kept: a file each, from which every tier's index learns of them.

A pin names blocks, so it also holds those that are saved later.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvkeep.tiers.records.folder import Folder
from kvkeep.tiers.records.locks import FileLock

MOST_PINNED = 0.5
"""Of a tier, so that there is always room for what is not pinned."""


class Pin(NamedTuple):
    id: str
    model: str
    tokens: int
    label: str


Sizes = dict[int, int]
"""Bytes by block."""


class Pins:
    """Every method may raise OSError."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._path = folder, folder.path / "pins"

    def all(self) -> list[Pin]:
        return [pin for pin, _ in self._read()]

    def blocks(self, budget: int) -> Sizes:
        """Those of as many pins as a tier of `budget` bytes can take, the oldest first."""
        blocks: Sizes = {}
        total = 0
        for _, own in self._read():
            more = sum(size for block, size in own.items() if block not in blocks)
            if total + more <= budget * MOST_PINNED:
                blocks |= own
                total += more
        return blocks

    def add(self, pin: Pin, blocks: Sizes) -> None:
        self._folder.create()
        self._path.mkdir(mode=0o700, exist_ok=True)
        draft = self._path / "draft"  # one name, so that killed processes do not pile them up
        with FileLock(self._path / "lock", create=True):
            draft.touch(mode=0o600)
            draft.write_text(json.dumps([*pin[1:], list(blocks.items())]))
            draft.rename(self._file(pin.id))

    def remove(self, id_: str) -> bool:
        """Says whether there was such a pin."""
        try:
            self._file(id_).unlink()
        except FileNotFoundError:
            return False
        return True

    def _file(self, id_: str) -> Path:
        return self._path / f"{bytes.fromhex(id_).hex()}.json"

    def _read(self) -> Iterator[tuple[Pin, Sizes]]:
        """Leaves out files that are damaged, or that were removed just now."""
        found = []
        for path in self._path.glob("*.json"):
            with suppress(FileNotFoundError, ValueError, TypeError, OverflowError, RecursionError):
                model, tokens, label, blocks = json.loads(path.read_bytes())
                pin = Pin(path.stem, str(model), int(tokens), str(label))
                found.append((path.stat().st_mtime_ns, pin, {int(b): int(n) for b, n in blocks}))
        return ((pin, blocks) for _, pin, blocks in sorted(found))
