"""A contender's processes for one case, which take their turns in step.

A contender is a script that imports its library once and calls `serve`. That forks new processes
for each case, so that none pays for an import or inherits another's memory.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier

from benchmarks.contest import Round
from benchmarks.profiles import Figure, profiled

Contender = Callable[..., AbstractContextManager[Mapping[str, Round]]]
"""Takes a case and the benchmark's further arguments, and gives its rounds by name."""

_FORK = multiprocessing.get_context("fork")
_LONGEST_WAIT = 300  # seconds
_QUIET = 0.02  # seconds, in which torch's idle threads stop spinning

_barrier: Barrier | None = None


def serve(contender: Contender) -> None:
    """Answers `peers.Host`, whose socket is the script's first argument."""
    with Connection(int(sys.argv[1])) as host, suppress(EOFError):
        host.send(None)
        while True:
            _relay(host, contender, host.recv())


def rate(size: int, move: Callable[[], object], servers: Sequence[int] = ()) -> Figure:
    """This process's share in GB/s, from when all begin until the last has ended."""
    time.sleep(_QUIET)
    _meet()
    profile = profiled(lambda: (move(), _meet()), servers)
    return Figure(size / 1e9 / profile.wall, profile)


def once(action: Callable[[], object]) -> None:
    """One process acts for all, while the others wait."""
    if _meet() == 0:
        action()
    _meet()


def _meet() -> int:
    return _barrier.wait() if _barrier else 0


def _relay(host: Connection, contender: Contender, arguments: tuple) -> None:
    count = arguments[0].processes
    barrier = _FORK.Barrier(count, timeout=_LONGEST_WAIT) if count > 1 else None
    members = {}
    try:
        for _ in range(count):
            own, theirs = _FORK.Pipe()
            members[own] = _FORK.Process(target=_work, args=(theirs, barrier, contender, arguments))
            members[own].start()
            theirs.close()
        host.send([member.recv() for member in members].pop())
        while name := host.recv():
            for member in members:
                member.send(name)
            shares = [member.recv() for member in members]
            host.send({measure: _total([s[measure] for s in shares]) for measure in shares[0]})
    finally:
        for member in members:
            with suppress(OSError):
                member.send(None)
        for process in members.values():
            process.join()
    host.send(None)


def _work(relay: Connection, barrier: Barrier, contender: Contender, arguments: tuple) -> None:
    global _barrier  # noqa: PLW0603 - this process has just been forked for one case
    _barrier = barrier
    try:
        with contender(*arguments) as rounds:
            relay.send(list(rounds))
            while name := relay.recv():
                relay.send(rounds[name]())
    except BaseException:
        if barrier:
            barrier.abort()
        raise


def _total(shares: list[Figure]) -> Figure:
    first, *others = shares
    if not others:
        return first
    return Figure(sum(shares), first.profile.with_others([other.profile for other in others]))
