"""The path for any device and any strides: plain torch indexing, a tensor at a time."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from kvkeep.layout.pages import Pages, block_bytes_of
from kvkeep.transfer.mover import Mover, Piece

# Integers of the same width carry every bit pattern, and every back end can index them.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ONE_THREAD_AT_A_TIME = "mps"  # two threads at once in torch's Metal back end abort the process
_turn = threading.Lock()


class PortableMover(Mover):
    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self.needs_idle_engine = any(p.device.type == _ONE_THREAD_AT_A_TIME for p in pages.parts)

    def fence(self) -> dict[torch.device, torch.Stream]:
        """The engine's own streams: copies queue behind its work there."""
        accelerator = torch.accelerator.current_accelerator()
        devices = {p.device for p in self.pages.parts if p.device.type != _ONE_THREAD_AT_A_TIME}
        return {
            device: torch.accelerator.current_stream(device)
            for device in devices
            if accelerator is not None and device.type == accelerator.type
        }

    @torch.inference_mode()
    def gather(self, pieces: Sequence[Piece], after: object) -> None:
        for part, blocks, columns in self._pairs(pieces):
            with _using(after, part.device):
                chosen = part.index_select(0, blocks.to(part.device)).cpu()
            columns.copy_(chosen.contiguous().view(-1).view(torch.uint8).view(columns.shape))

    @torch.inference_mode()
    def scatter(self, pieces: Sequence[Piece], after: object) -> None:
        for part, blocks, columns in self._pairs(pieces):
            values = torch.empty((len(blocks), *part.shape[1:]), dtype=part.dtype, device="cpu")
            values.view(-1).view(torch.uint8).view(columns.shape).copy_(columns)
            with _using(after, part.device):
                part[blocks.to(part.device)] = values.to(part.device)
        for stream in after.values() if isinstance(after, dict) else ():
            stream.record_event().synchronize()

    def _pairs(
        self, pieces: Sequence[Piece]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each part as integers, the blocks to move, and the part's columns of the rows."""
        widths = [block_bytes_of(part) for part in self.pages.parts]
        for blocks, rows in pieces:
            index = torch.tensor(blocks, device="cpu")
            columns = torch.split(torch.from_numpy(rows), widths, dim=1)
            for part, own in zip(self.pages.parts, columns, strict=True):
                real = torch.view_as_real(part) if part.is_complex() else part
                yield real.view(_INTEGERS[real.element_size()]), index, own


def _using(streams: object, device: torch.device) -> AbstractContextManager[object]:
    if device.type == _ONE_THREAD_AT_A_TIME:
        return _turn  # it has a single stream
    return streams[device] if isinstance(streams, dict) and device in streams else nullcontext()
