"""A command in a terminal of its own."""

import os
import pty
import select
import subprocess
import sys
import termios
from contextlib import contextmanager


class Terminal:
    def __init__(self, process, screen):
        self.process, self._screen, self.shown = process, screen, b""

    def expect(self, text):
        while text.encode() not in self.shown:
            assert select.select([self._screen], [], [], 60)[0], self.shown
            self.shown += os.read(self._screen, 65536)

    def type(self, keys):
        os.write(self._screen, keys.encode())


@contextmanager
def in_terminal(*arguments):
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (40, 100))
    command = [sys.executable, "-m", "kvkeep", *map(str, arguments)]
    variables = os.environ | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device, env=variables)
    os.close(device)
    try:
        yield Terminal(process, screen)
    finally:
        process.kill()
        process.wait()
        os.close(screen)
