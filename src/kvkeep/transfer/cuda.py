"""The CUDA path: one launch a batch, straight between the engine's blocks and pinned host memory.

Each direction has a side stream, and a call waits only for events.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from kvkeep.arrays import Bytes
from kvkeep.layout.pages import Pages
from kvkeep.transfer import cuda_driver, pinning
from kvkeep.transfer.kernels import BlockMap
from kvkeep.transfer.mover import Mover, Piece, places_of


class CudaMover(Mover):
    # The link moves 16 MiB in the time that the Python around a call takes.
    batch_bytes = (128 << 20, 256 << 20)

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self._device = pages.parts[0].device
        if cuda_driver.reaches_pinned_memory(self._device.index):
            self.pin = functools.partial(pinning.pin, self._device.index)

    def fence(self) -> torch.cuda.Event:
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a save or a load cannot be captured in a CUDA graph")
            return _event_on(torch.cuda.current_stream())

    def gather(self, pieces: Sequence[Piece], after: object) -> None:
        self._copy(pieces, after, gather=True)

    def scatter(self, pieces: Sequence[Piece], after: object) -> None:
        self._copy(pieces, after, gather=False)

    @functools.cached_property
    def _map(self) -> BlockMap:
        """Made at the first copy, off the engine's thread."""
        return BlockMap(self.pages)

    def _copy(self, pieces: Sequence[Piece], after: object, *, gather: bool) -> None:
        assert isinstance(after, torch.cuda.Event)
        with cuda_driver.beside_capture(), torch.cuda.device(self._device):
            # Waiting here, not in the stream, leaves that to copies that are ready.
            after.synchronize()
            with torch.cuda.stream(_side_stream(self._device, gather)):
                direct = []
                for piece in pieces:
                    if self._can_reach(piece.rows):
                        direct.append(piece)
                    else:
                        self._bounce(piece, gather=gather)
                if direct:
                    self._move(direct, gather=gather)

    def _can_reach(self, rows: Bytes) -> bool:
        """An access to any other memory would end the engine's CUDA context."""
        start = rows.ctypes.data
        aligned = start % self._map.width == 0
        return bool(self.pin) and aligned and pinning.covers(start, start + rows.nbytes)

    def _bounce(self, piece: Piece, *, gather: bool) -> None:
        rows = _pinned(piece.rows.shape)
        if not gather:
            np.copyto(rows, piece.rows)
        self._move([Piece(piece.blocks, rows)], gather=gather)
        if gather:
            np.copyto(piece.rows, rows)

    def _move(self, pieces: Sequence[Piece], *, gather: bool) -> None:
        block_map = self._map  # another thread's may replace it, and it must outlast the kernel
        try:
            places = torch.from_numpy(places_of(pieces)).to(self._device, non_blocking=True)
            block_map.move(places, gather=gather)
        finally:
            _event_on(torch.cuda.current_stream()).synchronize()


@functools.cache
def _side_stream(device: torch.device, _gather: bool) -> torch.cuda.Stream:
    # With priority, a copy does not queue behind all of a long prefill.
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def _event_on(stream: torch.cuda.Stream) -> torch.cuda.Event:
    # A thread that waits for an event spins, unless the event is a blocking one.
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


def _pinned(shape: tuple[int, ...]) -> Bytes:
    return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
