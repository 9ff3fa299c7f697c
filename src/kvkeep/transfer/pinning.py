"""Host memory that is registered with CUDA, so that the GPU copies it at the link's full speed."""

import bisect
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress

from kvkeep.faults import Faults
from kvkeep.metrics.recorder import Recorder
from kvkeep.transfer import cuda_driver

_edges: list[int] = []  # where registrations start and end, sorted, for all stores of the process
_lock = threading.Lock()
_faults = Faults(Recorder())


def pin(device: int, address: int, size: int) -> Callable[[], None]:
    """Returns the call that undoes it. Memory that cannot be registered is only slower."""
    ends = (address, address + size)
    with _lock:
        for edge in ends:
            bisect.insort(_edges, edge)
    try:
        cuda_driver.register(device, address, size)
    except cuda_driver.DriverError as error:
        _faults.report("copies to and from the GPU are slower, as memory cannot be pinned", error)

    def unpin() -> None:
        with suppress(cuda_driver.DriverError):  # never registered, or CUDA has shut down
            cuda_driver.unregister(device, address)
        with _lock:
            for edge in ends:
                del _edges[bisect.bisect_left(_edges, edge)]

    return unpin


def split(start: int, stop: int) -> list[range]:
    """The addresses, cut where registrations end: CUDA refuses a copy that runs past one."""
    with _lock:
        inner = _edges[bisect.bisect_right(_edges, start) : bisect.bisect_left(_edges, stop)]
    return [range(*ends) for ends in itertools.pairwise(sorted({start, *inner, stop}))]
