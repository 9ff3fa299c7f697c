"""The few calls of CUDA's driver that torch does not offer, or only at several times the cost.

torch does bind the runtime's `cudaHostRegister`, but a failure there stays behind as the thread's
last error, and the next kernel launch raises it. The driver's calls only return their errors.
"""

import ctypes
import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

_FOR_ALL_DEVICES = 1  # CU_MEMHOSTREGISTER_PORTABLE
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class DriverError(RuntimeError):
    pass


def register(device: int, address: int, size: int) -> None:
    with beside_capture(), _context_of(device):
        _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), _FOR_ALL_DEVICES)


def unregister(device: int, address: int) -> None:
    with beside_capture(), _context_of(device):
        _call("cuMemHostUnregister", c_void_p(address))


def copy(staged: int, spans: Iterable[range], stream: int, *, to_host: bool) -> None:
    """Queues copies between the host's `spans` and the device's bytes from `staged` on."""
    for span in spans:
        ends = (span.start, staged) if to_host else (staged, span.start)
        _call("cuMemcpyAsync", *map(c_void_p, ends), c_size_t(len(span)), c_void_p(stream))
        staged += len(span)


@contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread allocate and wait without spoiling a graph that another one captures."""
    mode = c_int(_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


@contextmanager
def _context_of(device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def _primary_context(device: int) -> c_void_p:
    """The context that torch uses, which lasts as long as the process."""
    handle, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_library(), name)(*arguments):
        cause = c_char_p()
        _library().cuGetErrorName(code, byref(cause))
        raise DriverError(f"{name} failed: {cause.value.decode() if cause.value else code}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
