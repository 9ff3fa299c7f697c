"""The CUDA path: a kernel between blocks and a buffer on the device, and large copies to the host.

Every call has a side stream and a buffer to itself, and waits only for events. The link stays busy
because several threads call at once.
"""

import functools
import itertools
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from kvkeep.layout.pages import Pages
from kvkeep.transfer import cuda_driver, pinning
from kvkeep.transfer.kernels import BlockMap
from kvkeep.transfer.mover import Mover, Piece

_CHANNELS = 4  # a device: in each direction, one copy under way and one ready behind it
_BUFFER_BYTES = 16 << 20


class CudaMover(Mover):
    batch_bytes = 64 << 20  # a millisecond of the link, to outweigh the Python around a call

    def __init__(self, pages: Pages) -> None:
        super().__init__(pages)
        self._device = pages.parts[0].device
        self._channels = _channels_of(self._device)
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
        with cuda_driver.beside_capture(), torch.cuda.device(self._device):
            # Waiting here, not in the stream, leaves the channels to copies that are ready.
            after.synchronize()
            with self._channels.take() as buffer:
                table = np.concatenate([piece.blocks for piece in pieces], dtype=np.int64)
                blocks = torch.from_numpy(table).to(self._device, non_blocking=True)
                for number, window in enumerate(_windows(spans, len(buffer))):
                    self._copy_window(blocks, number * len(buffer), window, buffer, gather=gather)

    def _copy_window(
        self,
        blocks: torch.Tensor,
        first: int,
        spans: list[range],
        buffer: torch.Tensor,
        *,
        gather: bool,
    ) -> None:
        sizes = [len(span) for span in spans]
        flat = buffer[: sum(sizes)]
        pairs = zip(map(_host_tensor, spans), torch.split(flat, sizes), strict=True)
        if gather:
            self._map.move(blocks, first, flat, gather=True)
            for host, staged in pairs:
                host.copy_(staged, non_blocking=True)
        else:
            for host, staged in pairs:
                staged.copy_(host, non_blocking=True)
            self._map.move(blocks, first, flat, gather=False)


class _Channels:
    """A device's side streams, each with its buffer."""

    def __init__(self, device: torch.device) -> None:
        self._idle: queue.SimpleQueue[tuple[torch.cuda.Stream, torch.Tensor]] = queue.SimpleQueue()
        for _ in range(_CHANNELS):
            # With priority, a kernel of microseconds does not queue behind a long prefill.
            stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
            # Memory from another stream's pool may still be in use by work that is queued there.
            with torch.cuda.device(device), torch.cuda.stream(stream):
                buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device)
            self._idle.put((stream, buffer))

    @contextmanager
    def take(self) -> Iterator[torch.Tensor]:
        """Makes a side stream current, and yields its buffer. Ends when the stream's work has."""
        stream, buffer = self._idle.get()
        try:
            with torch.cuda.stream(stream):
                try:
                    yield buffer
                finally:
                    _event_on(stream).synchronize()
        finally:
            self._idle.put((stream, buffer))


_channels: dict[torch.device, _Channels] = {}
_creating = threading.Lock()


def _channels_of(device: torch.device) -> _Channels:
    with _creating:
        if device not in _channels:
            _channels[device] = _Channels(device)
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


def _host_tensor(span: range) -> torch.Tensor:
    interface = {"version": 3, "data": (span.start, False), "shape": (len(span),), "typestr": "|u1"}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface)))
