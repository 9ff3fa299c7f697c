"""Runs the CUDA path on the CPU: the kernel in Triton's interpreter, and CUDA as a strict mock.

That covers the path's logic and its order of calls, but not CUDA's own behaviour: see tests/gpu.
"""

import ctypes
import itertools
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import triton

from kvkeep.faults import Faults
from kvkeep.metrics.recorder import Recorder
from kvkeep.transfer import choice, cuda, cuda_driver, kernels, pinning

_OUT_OF_MEMORY, _NOT_REGISTERED = 2, 713


class Driver:
    """Stands in for libcuda."""

    def __init__(self, calls):
        self.calls, self.registered, self.buffers = calls, {}, []
        self.refuses = False
        self.thread = threading.local()

    def cuMemHostRegister_v2(self, address, size, _flags):  # noqa: N802
        assert self.thread.context
        if self.refuses:
            return _OUT_OF_MEMORY
        self.registered[address.value] = range(address.value, address.value + size.value)
        return 0

    def cuMemHostUnregister(self, address):  # noqa: N802
        return 0 if self.registered.pop(address.value, None) else _NOT_REGISTERED

    def cuMemcpyAsync(self, target, source, size, stream):  # noqa: N802
        ends = [range(end.value, end.value + size.value) for end in (target, source)]
        (span,) = (end for end in ends if not any(end.start in own for own in self.buffers))
        for registered in list(self.registered.values()):
            if span.start < registered.stop and registered.start < span.stop:
                assert span[0] in registered and span[-1] in registered, "CUDA refuses this copy"
        self.calls.append(("copy", stream.value, span))
        ctypes.memmove(target, source, size.value)
        return 0

    def cuThreadExchangeStreamCaptureMode(self, mode):  # noqa: N802
        mode._obj.value, self.thread.mode = getattr(self.thread, "mode", 0), mode._obj.value
        return 0

    def cuCtxPushCurrent_v2(self, _context):  # noqa: N802
        self.thread.context = True
        return 0

    def cuCtxPopCurrent_v2(self, _context):  # noqa: N802
        self.thread.context = False
        return 0

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuGetErrorName = staticmethod(lambda *_: 0)  # noqa: N815


class SimulatedCuda:
    def __init__(self, monkeypatch, buffer_bytes):
        self.calls = []
        """What was done, in order: (what, on which stream, with which host addresses)."""
        self.driver, self.capturing, handles = Driver(self.calls), False, itertools.count(1)
        self._thread = threading.local()
        simulation = self

        class Event:
            def __init__(self, blocking):
                assert blocking

            def record(self, stream):
                self.stream = getattr(stream, "cuda_stream", stream)

            def synchronize(self):
                assert simulation.driver.thread.mode == cuda_driver._RELAXED
                simulation.calls.append(("wait", self.stream, None))

        def side_stream(device, make=cuda._side_stream):
            stream, buffer = make(device)
            self.driver.buffers.append(range(buffer.data_ptr(), buffer.data_ptr() + len(buffer)))
            return stream, buffer

        with monkeypatch.context() as interpreted:
            interpreted.setenv("TRITON_INTERPRET", "1")
            kernel = triton.jit(kernels._move.fn)
        kernel.add_pre_run_hook(lambda *_: self.calls.append(("launch", self._stream(), None)))
        for owner, name, value in [
            (kernels, "_move", kernel),
            (cuda, "_BUFFER_BYTES", buffer_bytes),
            (cuda, "_channels", {}),
            (cuda, "_side_stream", side_stream),
            (cuda_driver, "_library", lambda: self.driver),
            (cuda_driver, "_primary_context", cuda_driver._primary_context.__wrapped__),
            (pinning, "_faults", Faults(Recorder())),
            (choice, "_kernel_path", lambda _: cuda.CudaMover),
            (choice, "_proven", {}),
            (torch.cuda, "Event", Event),
            (torch.cuda, "Stream", lambda *_, **__: SimpleNamespace(cuda_stream=next(handles))),
            (torch.cuda, "device", nullcontext),
            (torch.cuda, "stream", self._on),
            (torch.cuda, "current_stream", self._stream),
            (torch.cuda, "is_current_stream_capturing", lambda: self.capturing),
        ]:
            monkeypatch.setattr(owner, name, value)

    def _stream(self):
        return getattr(self._thread, "stream", "engine")

    @contextmanager
    def _on(self, stream):
        outer, self._thread.stream = self._stream(), stream.cuda_stream
        try:
            yield
        finally:
            self._thread.stream = outer
