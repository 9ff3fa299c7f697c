"""What every transfer path provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kvkeep.arrays import Bytes, Ints, PinMemory

if TYPE_CHECKING:
    from kvkeep.layout.pages import Pages


class Piece(NamedTuple):
    """Row `i` of `rows`, which is contiguous host memory, holds the engine's block `blocks[i]`."""

    blocks: Ints
    rows: Bytes


class Mover(ABC):
    """Copies blocks of `pages`. Several threads call it at once, and each call ends complete."""

    batch_bytes = (1 << 20, 16 << 20)
    """The least and the most that one call should move."""
    pin: PinMemory | None = None
    """Set where copies are faster from registered host memory."""
    needs_idle_engine = False
    """Whether the engine's thread must wait while a copy runs."""

    def __init__(self, pages: "Pages") -> None:
        self.pages = pages

    def fence(self) -> object:
        """Called on the engine's thread: marks the device work that a copy must wait for."""
        return None

    @abstractmethod
    def gather(self, pieces: Sequence[Piece], after: object) -> None:
        """Copies blocks to rows, once the work before the fence `after` is done."""

    @abstractmethod
    def scatter(self, pieces: Sequence[Piece], after: object) -> None:
        """Copies rows to blocks, once the work before the fence `after` is done."""
