"""Where a call's time goes. kvkeep names its threads by stage, so their clocks are a profile."""

import resource
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from benchmarks.report import number
from kvkeep import machine

_NEGLIGIBLE = 0.03  # of the CPU time
_TICKS = 0.02  # seconds; the kernel only samples its own time and a device's


@dataclass(frozen=True)
class Profile:
    """In seconds."""

    wall: float
    stages: Counter[str]
    """CPU time, by the name of the thread."""
    kernel: float
    device: float

    def with_others(self, others: Sequence["Profile"]) -> "Profile":
        """Adds the CPU time of processes that ran meanwhile."""
        stages = sum((other.stages for other in others), self.stages)
        return replace(self, stages=stages, kernel=self.kernel + sum(o.kernel for o in others))

    def __str__(self) -> str:
        cpu = self.stages.total()
        stages = ", ".join(
            f"{name} {_ms(spent)}"
            for name, spent in self.stages.most_common()
            if spent > _NEGLIGIBLE * cpu
        )
        text = f"{_ms(self.wall)} ms; CPU {_ms(cpu)} ({stages})"
        text += f", {_ms(self.kernel)} in the kernel" * (self.kernel > _TICKS)
        text += f"; cores {min(cpu / self.wall / machine.cores(), 1):.0%} busy"
        return text + f"; device busy {_ms(self.device)}" * (self.device > _TICKS)


class Figure(float):
    """A number that remembers the profile of the call that it measures."""

    profile: Profile | str | None

    def __new__(cls, value: float, profile: Profile | str | None = None) -> "Figure":
        figure = super().__new__(cls, value)
        figure.profile = profile
        return figure


def profiled(call: Callable[[], object], servers: Sequence[int] = ()) -> Profile:
    """`servers` are the ids of other processes whose CPU time counts."""
    device, served = _device_seconds(), _server_seconds(servers)
    kernel, stages = _kernel_seconds(), _stage_seconds()
    wall = seconds(call)
    stages, kernel = _stage_seconds() - stages, _kernel_seconds() - kernel
    stages["server"] = _server_seconds(servers) - served
    return Profile(wall, stages, min(kernel, stages.total()), min(_device_seconds() - device, wall))


def milliseconds(call: Callable[[], object]) -> Figure:
    profile = profiled(call)
    return Figure(profile.wall * 1e3, profile)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median(figures: Iterable[float]) -> Figure:
    """With the profile of the round in the middle."""
    ordered = sorted(figures)
    return Figure(statistics.median(ordered), getattr(ordered[len(ordered) // 2], "profile", None))


def _stage_seconds() -> Counter[str]:
    stages: Counter[str] = Counter()
    for thread in threading.enumerate():
        if thread.name.startswith("kvkeep-"):
            stages[thread.name.removeprefix("kvkeep-")] += _thread_seconds(thread)
    stages["caller"] = time.thread_time()
    stages["other"] = time.process_time() - stages.total()
    return stages


def _thread_seconds(thread: threading.Thread) -> float:
    with suppress(OSError, TypeError):  # it has just ended, or not yet begun
        return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return 0


def _kernel_seconds() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_stime


def _server_seconds(servers: Sequence[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in servers)


def _device_seconds() -> float:
    with suppress(NotImplementedError):  # some containers hide their disks
        if disks := psutil.disk_io_counters():
            return disks.busy_time / 1e3
    return 0


def _ms(duration: float) -> str:
    return number(duration * 1e3)
