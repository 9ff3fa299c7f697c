"""The way to a remote: a deadline for every call, and no calls while it is down."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from kvkeep.faults import Faults
from kvkeep.tiers.remote.address import Address
from kvkeep.tiers.remote.backend import RefusedError, backend_for
from kvkeep.workers import Workers

log = logging.getLogger("kvkeep")

T = TypeVar("T")
R = TypeVar("R")

_CALLS_AT_ONCE = 48  # a lookup of 32k tokens in an object store is one wave of requests
_SHORTEST_REST, _LONGEST_REST = 0.25, 8.0  # seconds
_SLOWEST = 100e6  # bytes a second; a GPU computes KV several times as fast
_RETRY_EVERY = 0.5
_STEADY = 30.0  # seconds without a fault, after which earlier ones are forgiven


class Link:
    """A fault opens the circuit. Only a thread of its own then waits for the remote."""

    def __init__(self, url: str, faults: Faults) -> None:
        """Raises ValueError if the remote refuses. One that does not answer may yet come up."""
        try:
            self.address, self._faults = Address(url), faults
            self.timeout = self.address.seconds("timeout", "2s", most="1h")
            self.backend = backend_for(self.address, self.timeout)
        except ValueError as error:
            raise ValueError(f"remote: {error}") from None
        self.up, self.round_trips = True, 0
        self._rest, self._up_since = _SHORTEST_REST, -_STEADY
        self._changing, self._closed = threading.Lock(), threading.Event()
        self._watcher = Workers("reconnect", 1)
        # Apart, so that no lookup queues behind the upkeep of a long chain.
        self._callers, self._chores = Workers("ask", _CALLS_AT_ONCE), Workers("upkeep", 16)
        try:
            self._callers.submit(_plugged_in, self.backend.connect).result(self.timeout)
        except RefusedError as error:
            self.close()
            raise ValueError(f"remote: {self.address}: {error}") from None
        except OSError as error:
            self.fail(error)

    def allowance(self, size: int) -> float:
        """The seconds that moving `size` bytes may take."""
        return self.timeout + size / _SLOWEST

    def call(self, task: Callable[..., R], *args: object) -> R:
        """Runs one of the back end's methods on this thread. Its fault is reported, and raised."""
        if not self.up:
            raise ConnectionError(f"{self.address} is down")
        try:
            return _plugged_in(task, *args)
        except RefusedError as error:  # if it is full or read-only, reads still work
            self._faults.report("the remote refuses a request", f"{self.address}: {error}")
            raise
        except OSError as error:
            self.fail(error)
            raise

    def ask(
        self,
        task: Callable[[Sequence[T]], list[R]],
        items: Sequence[T],
        since: float,
        wanted_for: float,
    ) -> list[R]:
        """One round trip for all `items`, for a request that has waited `since`. Raises OSError.

        An answer is `wanted_for` so many seconds. Only missing the timeout is a fault.
        """
        self.round_trips += 1
        calls = self._spread(self._callers, task, items)
        if wait(calls, since + min(wanted_for, self.timeout) - time.monotonic()).not_done:
            self._give_up(calls, at_fault=self.timeout <= wanted_for)
        return [result for call in calls for result in call.result()]

    def tend(self, task: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """The same for work that nobody waits for, which may take as long as it makes progress."""
        calls = self._spread(self._chores, task, items)
        self.wait(calls, self.timeout, self._chores)
        return [result for call in calls for result in call.result()]

    def do(self, task: Callable[..., R], *args: object, patience: float) -> R:
        """One call, on another thread, since a hung file system would keep this one for ever."""
        call: Future[R] = self._chores.submit(self.call, task, *args)
        self.wait([call], patience, self._chores)
        return call.result()

    def wait(self, calls: Sequence[Future[Any]], patience: float, workers: Workers) -> None:
        """Raises TimeoutError if the `workers` end no call, of anyone's, for `patience` seconds."""
        while True:
            finished = workers.finished
            if not wait(calls, patience).not_done:
                return
            if workers.finished == finished:
                self._give_up(calls)

    def fail(self, cause: OSError) -> None:
        with self._changing:
            if not self.up:
                return
            self.up = False
        # A remote that answers a greeting but not the real work is tried ever less often.
        relapsed = time.monotonic() - self._up_since < _STEADY
        self._rest = min(2 * self._rest, _LONGEST_REST) if relapsed else _SHORTEST_REST
        self._faults.report(
            "serving without the remote; it is used again once it answers",
            f"{self.address}: {str(cause) or 'no answer'}",
        )
        self._watcher.submit(self._reconnect)

    def close(self) -> None:
        self.up = False
        self._closed.set()
        for workers in (self._watcher, self._callers, self._chores):
            workers.stop(timeout=0)
        self.backend.close()

    def _spread(
        self, workers: Workers, task: Callable[[Sequence[T]], list[R]], items: Sequence[T]
    ) -> list[Future[list[R]]]:
        step = self.backend.batch
        batches = (items[start : start + step] for start in range(0, len(items), step))
        return [workers.submit(self.call, task, batch) for batch in batches]

    def _give_up(self, calls: Sequence[Future[Any]], *, at_fault: bool = True) -> None:
        for call in calls:
            call.cancel()
        error = TimeoutError(f"no answer within {self.timeout:g} s")
        if at_fault:
            self.fail(error)
        raise error

    def _reconnect(self) -> None:
        pause, refused = self._rest, False
        while not self._closed.wait(pause):
            pause, started = _RETRY_EVERY, time.monotonic()
            try:
                _plugged_in(self.backend.connect)
            except RefusedError as error:  # the first warning said only that it was down
                if not refused:
                    self._faults.report("the remote denies access", f"{self.address}: {error}")
                refused = True
            except OSError:
                continue
            else:
                if (now := time.monotonic()) - started < self.timeout:
                    self.up, self._up_since = not self._closed.is_set(), now
                    log.info("kvkeep: %s answers again", self.address)
                    return


def _plugged_in(task: Callable[..., R], *args: object) -> R:
    """Another package's back end may let its client's errors out, whose text may hold a secret."""
    try:
        return task(*args)
    except OSError:
        raise
    except Exception as error:
        raise ConnectionError(f"its back end raised {type(error).__name__}") from error
