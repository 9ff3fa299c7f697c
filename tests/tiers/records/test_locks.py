import os

from kvkeep.tiers.records import locks


def test_a_lock_ends_though_a_fork_copied_it_unawares(tmp_path):
    with (lock := locks.FileLock(tmp_path)):
        copy = os.dup(lock._fd)
    locks.FileLock(tmp_path, timeout=0).release()
    os.close(copy)
