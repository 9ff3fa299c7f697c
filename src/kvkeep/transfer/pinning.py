"""Host memory that is registered with CUDA, so that a kernel can read and write it."""

import bisect
import threading
from collections.abc import Callable
from contextlib import suppress

from kvkeep.arrays import Bytes
from kvkeep.faults import Faults
from kvkeep.metrics.recorder import Recorder
from kvkeep.transfer import cuda_driver

_pinned: dict[int, Bytes] = {}  # by address; a registration must never outlive its mapping
_starts: list[int] = []  # the same addresses, sorted
_lock = threading.Lock()
_faults = Faults(Recorder())


def pin(device: int, memory: Bytes) -> Callable[[], None]:
    """Returns the call that undoes it. Memory that cannot be registered is only slower."""
    start = memory.ctypes.data
    try:
        cuda_driver.register(device, start, memory.nbytes)
    except cuda_driver.DriverError as error:
        _faults.report("copies to and from the GPU are slower, as memory cannot be pinned", error)
        return lambda: None
    with _lock:
        _pinned[start] = memory
        bisect.insort(_starts, start)

    def unpin() -> None:
        with _lock:
            del _pinned[start], _starts[bisect.bisect_left(_starts, start)]
        with suppress(cuda_driver.DriverError):  # CUDA has shut down
            cuda_driver.unregister(device, memory.ctypes.data)

    return unpin


def covers(start: int, stop: int) -> bool:
    """Whether all these addresses are registered."""
    with _lock:
        if not (after := bisect.bisect(_starts, start)):
            return False
        reach = _starts[after - 1]
        while reach < stop and reach in _pinned:
            reach += _pinned[reach].nbytes
    return reach >= stop
