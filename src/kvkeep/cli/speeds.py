"""How fast a tier saves and loads here, by the way that an engine's KV takes."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kvkeep.cache.cache import Cache
from kvkeep.cache.job import Blocks
from kvkeep.cache.runtime import Runtime
from kvkeep.identity.chain import Chain
from kvkeep.identity.model import Model
from kvkeep.layout.groups import Group, Kind
from kvkeep.settings import Settings
from kvkeep.transfer.mover import Mover, Piece

BLOCK_BYTES = 1 << 20
_ROUNDS = 3  # the first pays for touching memory


class Speed(NamedTuple):
    """Bytes a second."""

    save: float
    load: float


def measure(settings: Settings, blocks: int) -> Speed:
    """The best of a few rounds, in a store that it may clear. Raises OSError if KV is lost."""
    group = Group(Kind.full(), 1, BLOCK_BYTES, signature="doctor")
    own = [Blocks(_ArrayMover(group, blocks), range(blocks))]
    chain, saves, loads = Chain.from_tokens(range(blocks), 1), [], []
    with closing(Runtime(settings)) as runtime:
        cache = Cache(lambda: runtime, Model("doctor", "none"), [group])
        for _ in range(_ROUNDS):
            cache.clear()
            began = time.perf_counter()
            cache.save(chain, own).result()
            runtime.flush()
            saved = time.perf_counter()
            if (loaded := cache.load(chain, own).result()) != blocks:
                raise OSError(f"only {loaded} of {blocks} blocks came back")
            saves.append(saved - began)
            loads.append(time.perf_counter() - saved)
    return Speed(blocks * BLOCK_BYTES / min(saves), blocks * BLOCK_BYTES / min(loads))


class _ArrayMover(Mover):
    """An engine's memory without torch, whose import takes longer than the measurement."""

    def __init__(self, group: Group, blocks: int) -> None:
        pages: Any = SimpleNamespace(
            signature=group.signature, blocks=blocks, check_unmoved=lambda: None
        )
        super().__init__(pages)
        noise = np.frombuffer(os.urandom(BLOCK_BYTES), np.uint8)  # some file systems compress
        self._memory = np.tile(noise, (blocks, 1))

    def gather(self, pieces: Sequence[Piece], after: object) -> None:
        for blocks, rows in pieces:
            self._memory.take(blocks, axis=0, out=rows, mode="clip")

    def scatter(self, pieces: Sequence[Piece], after: object) -> None:
        for blocks, rows in pieces:
            self._memory[blocks] = rows
