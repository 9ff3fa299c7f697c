import os
import threading

import pytest

import kvkeep
from kvkeep import forks
from kvkeep.tiers.format import encryption
from tests.engine import Engine, prompt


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


def test_no_fork_falls_in_the_middle_of_a_cipher(folder, monkeypatch):
    guarded, cipher = [], encryption.Cipher
    monkeypatch.setattr(
        encryption, "Cipher", lambda *a: guarded.append(forks._inside) or cipher(*a)
    )
    with kvkeep.Store(folder, memory=0, key="k" * 32) as store:
        engine = Engine(store)
        assert engine.save(prompt(1, 1)) == engine.load(prompt(1, 1)) == 1
    assert guarded == [1, 1]
