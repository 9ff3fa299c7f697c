import os
import threading

import pytest

from kvkeep import forks


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_waits_for_a_thread_that_holds_a_lock():
    lock, inside = threading.Lock(), threading.Event()

    def hold():
        with forks.no_fork(), lock:
            inside.set()
            while not forks._entrance.locked() and inside.is_set():
                pass

    (thread := threading.Thread(target=hold)).start()
    inside.wait()
    if not (child := os.fork()):
        with forks.no_fork():
            os._exit(lock.locked())
    inside.clear()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
