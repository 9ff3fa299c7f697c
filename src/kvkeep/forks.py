"""Keeps a fork out of the moments in which its child would inherit something half done."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_entrance, _changed = threading.Lock(), threading.Condition()
_inside = 0


@contextmanager
def no_fork() -> Iterator[None]:
    """A fork waits for the block, which must be short and must not enter another such block."""
    global _inside  # noqa: PLW0603
    with _entrance, _changed:
        _inside += 1
    try:
        yield
    finally:
        with _changed:
            _inside -= 1
            _changed.notify_all()


def _pause() -> None:
    _entrance.acquire()
    with _changed:
        _changed.wait_for(lambda: not _inside)


os.register_at_fork(
    before=_pause, after_in_parent=_entrance.release, after_in_child=_entrance.release
)
