"""The CUDA path: a kernel between blocks and a buffer on the device, and large copies to the host.

A call queues all its work on a side stream, and then waits for one event. Calls in one direction
take turns on two streams, so that the link is busy with one's copy while the other's kernel runs.
"""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from kvkeep.layout.pages import Pages
from kvkeep.transfer import cuda_driver, pinning
from kvkeep.transfer.kernels import BlockMap
from kvkeep.transfer.mover import Mover, Piece

_STREAMS = 2  # for each device and direction
_BUFFER_BYTES = 16 << 20


class CudaMover(Mover):
    # The link moves 16 MiB in the time that the Python around a call takes.
    batch_bytes = (32 << 20, 64 << 20)

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self._device = pages.parts[0].device
        self._out, self._in = _channels_of(self._device)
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

    @torch.inference_mode()
    def _copy(self, pieces: Sequence[Piece], after: object, *, gather: bool) -> None:
        assert isinstance(after, torch.cuda.Event)
        if not (spans := _host_spans(pieces)):
            return
        table = torch.from_numpy(np.concatenate([piece.blocks for piece in pieces], dtype=np.int64))
        with cuda_driver.beside_capture(), torch.cuda.device(self._device):
            # Waiting here, not in the stream, leaves the channel to copies that are ready.
            after.synchronize()
            with (self._out if gather else self._in).turn() as (stream, buffer):
                blocks, first = table.to(self._device, non_blocking=True), 0
                for window in _windows(spans, len(buffer)):
                    flat = buffer[: sum(map(len, window))]
                    if gather:
                        self._map.move(blocks, first, flat, gather=True)
                    cuda_driver.copy(flat.data_ptr(), window, stream, to_host=gather)
                    if not gather:
                        self._map.move(blocks, first, flat, gather=False)
                    first += len(flat)


class _Channel:
    """One direction of a device's link. A stream's order guards its buffer."""

    def __init__(self, device: torch.device) -> None:
        self._queuing = threading.Lock()
        self._streams = itertools.cycle([_side_stream(device) for _ in range(_STREAMS)])

    @contextmanager
    def turn(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Makes a side stream current, and yields it and its buffer. Ends when the work has."""
        with ExitStack() as after_the_turn, self._queuing:
            stream, buffer = next(self._streams)
            with torch.cuda.stream(stream):
                try:
                    yield stream.cuda_stream, buffer
                finally:
                    after_the_turn.callback(_event_on(stream).synchronize)


def _side_stream(device: torch.device) -> tuple[torch.cuda.Stream, torch.Tensor]:
    # With priority, a kernel of microseconds does not queue behind a long prefill.
    stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
    # Memory from another stream's pool may still be in use by work that is queued there.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        return stream, torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device)


_channels: dict[torch.device, tuple[_Channel, _Channel]] = {}
_creating = threading.Lock()


def _channels_of(device: torch.device) -> tuple[_Channel, _Channel]:
    with _creating:
        if device not in _channels:
            _channels[device] = _Channel(device), _Channel(device)
        return _channels[device]


def _event_on(stream: torch.cuda.Stream) -> torch.cuda.Event:
    # A thread that waits for an event spins, unless the event is a blocking one.
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


def _host_spans(pieces: Sequence[Piece]) -> list[range]:
    """The rows' addresses, in as few ranges as CUDA can copy."""
    merged: list[tuple[int, int]] = []
    for _, rows in pieces:
        start = rows.ctypes.data
        stop = start + rows.nbytes
        if merged and merged[-1][1] == start:
            start = merged.pop()[0]
        merged.append((start, stop))
    return list(itertools.chain.from_iterable(itertools.starmap(pinning.split, merged)))


def _windows(spans: list[range], size: int) -> Iterator[list[range]]:
    """The spans, `size` bytes at a time. A window may end anywhere, even inside a block."""
    window: list[range] = []
    room = size
    for span in spans:
        rest = span
        while rest:
            window.append(rest[:room])
            rest, room = rest[room:], room - len(window[-1])
            if not room:
                yield window
                window, room = [], size
    if window:
        yield window
