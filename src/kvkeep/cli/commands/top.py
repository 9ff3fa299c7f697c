"""`kvkeep top`."""

import itertools
import math
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import click
from rich.console import Group

from kvkeep.cli.common import dir_option, inspecting, json_option, print_json
from kvkeep.cli.display import console, line, show
from kvkeep.cli.figures import Figures, figures, throughput, view

_Wait = Callable[[], object]


@click.command()
@dir_option
@json_option
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 86400),
    default=2,
    show_default=True,
    metavar="SECONDS",
    help="The time between samples. Engines report once a second.",
)
@click.option("--count", type=click.IntRange(1), metavar="N", help="Print N samples, then stop.")
def top(folder: str | None, as_json: bool, interval: float, count: int | None) -> None:
    """Watch the figures of `stats` live, with throughput.

    Press q to quit. With --json, or when the output is not a terminal, it prints one sample.
    """
    if math.isnan(interval):  # which no range excludes
        raise click.BadParameter("nan is not a number of seconds.", param_hint="'--interval'")
    with suppress(KeyboardInterrupt):
        if not (as_json or count) and sys.stdout.isatty() and console().is_interactive:
            _watch(folder, interval)
            return
        samples = _samples(folder, lambda: time.sleep(interval))
        for sample in itertools.islice(samples, 1, 1 + (count or 1)):
            if as_json:
                print_json(sample)
            else:
                show(view(sample), line())


def _watch(folder: str | None, interval: float) -> None:
    with _listening(interval) as wait, console().screen() as screen:
        for sample in _samples(folder, wait):
            status = f"kvkeep top, {time.strftime('%X')}, every {interval:g} s; q quits"
            screen.update(Group(line(status, "dim"), view(sample)))


def _samples(folder: str | None, wait: _Wait) -> Iterator[Figures]:
    """All but the first have throughput."""
    earlier, then = None, 0.0
    while True:
        with inspecting(folder) as inspection:
            snapshot, now = inspection.snapshot(), time.monotonic()
        sample = figures(inspection.dir, snapshot)
        if earlier:
            change = snapshot.since(earlier)
            for name, model in sample["models"].items():
                model["per_second"] = throughput(change, now - then, name)
        yield sample
        earlier, then = snapshot, now
        wait()


@contextmanager
def _listening(interval: float) -> Iterator[_Wait]:
    """Yields a wait that the key q interrupts as Ctrl-C does."""
    if not sys.stdin.isatty():
        yield lambda: time.sleep(interval)
        return
    keyboard = sys.stdin.fileno()

    def wait() -> None:
        end = time.monotonic() + interval
        while select.select([keyboard], [], [], max(end - time.monotonic(), 0))[0]:
            if os.read(keyboard, 1) in (b"q", b"Q", b""):
                raise KeyboardInterrupt

    mode = termios.tcgetattr(keyboard)
    try:
        tty.setcbreak(keyboard)
        yield wait
    finally:
        termios.tcsetattr(keyboard, termios.TCSAFLUSH, mode)
