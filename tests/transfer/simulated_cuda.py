"""Runs the CUDA path on the CPU: the kernel in Triton's interpreter, and CUDA as a strict mock.

That covers the path's logic and its order of calls, but not CUDA's own behaviour: see tests/gpu.
"""

import threading
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import triton

from kvkeep.faults import Faults
from kvkeep.metrics.recorder import Recorder
from kvkeep.transfer import choice, cuda, cuda_driver, kernels, pinning

_OUT_OF_MEMORY, _NOT_REGISTERED = 2, 713


class Driver:
    """Stands in for libcuda."""

    def __init__(self):
        self.registered = {}
        self.refuses, self.uses_host_pointers = False, True
        self.thread = threading.local()

    def cuMemHostRegister_v2(self, address, size, _flags):  # noqa: N802
        assert self.thread.context
        if self.refuses:
            return _OUT_OF_MEMORY
        self.registered[address.value] = range(address.value, address.value + size.value)
        return 0

    def cuMemHostUnregister(self, address):  # noqa: N802
        return 0 if self.registered.pop(address.value, None) else _NOT_REGISTERED

    def cuDeviceGetAttribute(self, answer, _attribute, _device):  # noqa: N802
        answer._obj.value = self.uses_host_pointers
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
    def __init__(self, monkeypatch, tile):
        self.driver, self.capturing = Driver(), False
        self.calls = []
        """What was done, in order: (what, on which stream)."""
        self.bounces = []
        self._thread = threading.local()
        simulation = self

        class Event:
            def __init__(self, blocking):
                assert blocking

            def record(self, stream):
                self.stream = stream

            def synchronize(self):
                assert simulation.driver.thread.mode == cuda_driver._RELAXED
                simulation.calls.append(("wait", self.stream))

        with monkeypatch.context() as interpreted:
            interpreted.setenv("TRITON_INTERPRET", "1")
            kernel = triton.jit(kernels._move.fn)
        kernel.add_pre_run_hook(self._launched)
        for owner, name, value in [
            (kernels, "_move", kernel),
            (kernels, "_TILE", tile),
            (kernels, "_LONGEST_SEGMENT", tile // 4),
            (cuda, "_pinned", self._pinned),
            (cuda, "_side_stream", lambda _, gather: "out" if gather else "in"),
            (cuda_driver, "_library", lambda: self.driver),
            (cuda_driver, "_primary_context", cuda_driver._primary_context.__wrapped__),
            (cuda_driver, "reaches_pinned_memory", cuda_driver.reaches_pinned_memory.__wrapped__),
            (pinning, "_faults", Faults(Recorder())),
            (choice, "_kernel_path", lambda _: cuda.CudaMover),
            (choice, "_proven", {}),
            (torch.cuda, "Event", Event),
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
        outer, self._thread.stream = self._stream(), stream
        try:
            yield
        finally:
            self._thread.stream = outer

    def _pinned(self, shape):
        self.bounces.append(rows := np.empty(shape, np.uint8))
        return rows

    def _launched(self, places, table, *_, **__):
        reachable = [range(r.ctypes.data, r.ctypes.data + r.nbytes) for r in list(self.bounces)]
        if self.driver.uses_host_pointers:
            reachable += list(self.driver.registered.values())
        for start in places[:, 1].tolist():
            for address in (start, start + int(table[:, 3].sum()) - 1):
                assert any(address in own for own in reachable), "the GPU cannot reach this memory"
        self.calls.append(("launch", self._stream()))
