"""What goes wrong. A fault that lasts is a generator, which the run steps until it ends."""

import io
import os
import random
import shutil
import time
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout, suppress

import click
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from benchmarks.servers import HOST
from kvkeep import cli
from tests.stress.board import COMMAND, MAIN, PROCESSES
from tests.stress.worker import VETERANS

_CLEARS = ([], ["--model", "hybrid"], ["--salt", "tenant"], ["--older-than", "1s"])


class Faults:
    def __init__(self, site, crew, board, seed):
        self._site, self._crew, self._board, self._random = site, crew, board, random.Random(seed)
        self._remote_is_down = False
        self.done, self.ledger_was_damaged = Counter(), False

    def deal(self, *, every_kind):
        """A round's faults. Most rounds lack some kinds, since one can hide another's traces."""
        self.ledger_was_damaged = False
        kinds = [
            [self._stop] * 3,
            [self._damage_entries] * 4,
            [self._damage_database] * 2,
            [self._delete_everything],
            [self._fill_disk] if self._site.filler else [],
            [self._clear],
            [self._check],
            [self._flap] * 2,
            [self._damage_remote] * 2,
        ]
        chosen = (kind for kind in kinds if every_kind or self._random.random() < 0.4)
        deck = [self._kill] * 16 + [fault for kind in chosen for fault in kind]
        return self._random.sample(deck, len(deck))

    def _kill(self):
        if seats := sorted(self._crew.pids.keys() - {*VETERANS} - self._crew.stopped):
            self._crew.kill(self._random.choice(seats))
            self.done["kills"] += 1

    def _stop(self):
        """It lasts until every other process has got on, so that a stall becomes a hang."""
        while len(self._crew.stopped) > 1:
            yield
        seat = self._random.choice(sorted(self._crew.pids.keys() - self._crew.stopped))
        self._crew.stop(seat)
        calls = self._board.counts["calls"][:PROCESSES]
        goal = calls.sum(1) + 6
        yield from self._pause(2)
        while (
            not self._board.run["calm"]
            and {*(calls.sum(1) < goal).nonzero()[0]} - self._crew.stopped
        ):
            yield
        self._crew.resume(seat)
        self.done["stops"] += 1

    def _damage_entries(self):
        paths = yield from self._some_files(entries=True)
        for path in self._random.sample(paths, min(len(paths), 12)):
            self._damage(path, self._random.choice(paths))
            self.done["entries damaged or deleted"] += 1

    def _damage_database(self):
        if not (paths := (yield from self._some_files(entries=False))):
            return
        if self._random.random() < 0.7:  # or else a pin, a lock or a process's presence may be hit
            paths = [path for path in paths if ".db" in path] or paths
        path = self._random.choice(paths)
        # The kernel ends any process whose mapped file is cut short.
        self._damage(path, path, cut=not path.endswith("-shm"))
        self.ledger_was_damaged |= "ledger.db" in path
        self.done["databases damaged or deleted"] += 1

    def _delete_everything(self):
        for path in self._site.store.glob("*"):
            shutil.rmtree(path, ignore_errors=True)
        self.done["folders emptied"] += 1

    def _fill_disk(self):
        # Again and again, to take what the store frees. Left open, a new process would inherit it.
        for _ in self._pause(3):
            with suppress(OSError), self._site.filler.open("ab", buffering=0) as filler:
                while True:
                    filler.write(bytes(1 << 20))
            yield
        self._site.filler.unlink(missing_ok=True)
        self.done["full disks"] += 1

    def _clear(self):
        yield from self._command("clear", "--yes", *self._random.choice(_CLEARS))

    def _check(self):
        yield from self._command("check", "--fix")

    def _flap(self):
        while self._remote_is_down:
            yield
        server, self._remote_is_down = self._site.server, True
        down, up = self._random.choice([(server.kill, server.start), (server.pause, server.resume)])
        down()
        yield from self._pause(2)
        up()
        self._remote_is_down = False
        self.done["remote outages"] += 1

    def _damage_remote(self):
        while self._remote_is_down:
            yield
        options = {"protocol": 2, "driver_info": None, "retry": Retry(NoBackoff(), 0)}
        with redis.Redis(HOST, self._site.port, socket_timeout=60, **options) as client:
            for _ in range(8):
                if (key := client.randomkey()) and (value := bytearray(client.get(key) or b"")):
                    value[self._random.randrange(len(value))] ^= 1
                    client.set(key, bytes(value), px=60_000)
                    self.done["remote values damaged"] += 1

    def _command(self, *arguments):
        def run(watch):
            os.environ["KVKEEP_REMOTE"] = self._site.remote
            with (
                redirect_stdout(io.StringIO()),
                redirect_stderr(io.StringIO()),
                watch.timing(MAIN, "command"),
                suppress(click.ClickException),  # it may say that it could not, but not crash
            ):
                cli.main([*arguments, "--dir", str(self._site.store)], standalone_mode=False)

        while COMMAND in self._crew.pids:
            yield
        self._crew.start(COMMAND, run)
        self.done[f"runs of {arguments[0]}"] += 1
        while COMMAND in self._crew.pids:
            yield

    def _damage(self, path, other, *, cut=True):
        with suppress(OSError), open(path, "r+b", buffering=0) as file:  # it may be gone, or full
            size = os.fstat(file.fileno()).st_size
            place = self._random.randrange(size or 1)
            match self._random.choice(["bit", "page", "cut" if cut else "bit", "copy", "delete"]):
                case "bit":
                    byte = os.pread(file.fileno(), 1, place) or b"\0"
                    os.pwrite(file.fileno(), bytes([byte[0] ^ 1 << place % 8]), place)
                case "page":
                    os.pwrite(file.fileno(), self._random.randbytes(4096), place // 4096 * 4096)
                case "cut":
                    file.truncate(place)
                case "copy" if other != path:
                    shutil.copyfile(other, path)
                case _:
                    os.unlink(path)

    def _some_files(self, *, entries):
        """It waits a little if there are none, as after a `clear`."""
        for _ in range(250):
            paths = (f"{top}/{n}" for top, _, names in os.walk(self._site.store) for n in names)
            if chosen := sorted(p for p in paths if p.endswith((".kv", ".tmp")) == entries):
                break
            yield
        return chosen

    def _pause(self, longest):
        end = time.monotonic() + self._random.uniform(0.1, longest)
        yield
        while time.monotonic() < end:
            yield
