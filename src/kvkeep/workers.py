"""A pool of threads that still works while the interpreter exits.

`ThreadPoolExecutor` refuses work before exit handlers run, which is when pending saves must finish.
"""

import itertools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_URGENT, _NORMAL, _STOP = range(3)


class Workers:
    def __init__(self, name: str, count: int) -> None:
        self.count, self.finished = count, 0
        self._stopping = False
        self._order = itertools.count()
        self._queue: queue.PriorityQueue[tuple[int, int, Any]] = queue.PriorityQueue()
        # All start now: from Python 3.12 on, no thread can start during exit.
        self._threads = [
            threading.Thread(target=self._serve, name=f"kvkeep-{name}", daemon=True)
            for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def waiting(self) -> int:
        return self._queue.qsize()

    def submit(self, task: Callable[..., T], *args: object, urgent: bool = False) -> Future[T]:
        """Tasks start in the order of submission, the urgent ones first."""
        future: Future[T] = Future()
        if self._stopping:  # no thread may be left, and somebody would wait for ever
            fulfil(future, task, *args)
        else:
            self._queue.put(
                (_URGENT if urgent else _NORMAL, next(self._order), (future, task, *args))
            )
        return future

    def stop(self, timeout: float | None = None) -> bool:
        """Ends the threads after the queued tasks, and says whether all ended within `timeout`."""
        self._stopping = True
        for _ in self._threads:
            self._queue.put((_STOP, next(self._order), None))
        began = time.monotonic()
        for thread in self._threads:
            thread.join(timeout and max(began + timeout - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)

    def _serve(self) -> None:
        while work := self._queue.get()[2]:
            fulfil(*work)
            self.finished += 1
            del work  # or an idle thread would keep the task's tensors alive


def fulfil(future: Future[T], task: Callable[..., T], *args: object) -> None:
    """Gives `future` the task's outcome, unless it was cancelled first."""
    if future.set_running_or_notify_cancel():
        try:
            result = task(*args)
        except BaseException as error:  # noqa: BLE001 - handed to whoever waits for the future
            future.set_exception(error)
        else:
            future.set_result(result)
