"""Figures for people. Text goes through `line` or `table`, which never take it for markup."""

import io
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click
import humanfriendly
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from kvkeep.cli.common import printable
from kvkeep.metrics.differences import differences

_UNLIMITED_WIDTH = 10_000
_ALWAYS_SHOWN = ("weights", "dtype")
_DIGEST_SHOWN = 12  # characters


def console() -> Console:
    """It wraps lines only on a terminal, so that `grep` finds whole rows."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)


def show(*parts: RenderableType) -> None:
    screen = console()
    with screen.capture() as captured:
        screen.print(Group(*parts))
    for row in captured.get().splitlines():
        click.echo(row.rstrip())  # rich pads every cell


def line(text: object = "", style: str = "") -> Text:
    return Text(printable(text), style)


def indented(*parts: RenderableType) -> Padding:
    return Padding(Group(*parts), (0, 0, 0, 2), expand=False)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A header that starts with > is that of a column of numbers."""
    columns = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headers
    )
    result = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        result.add_row(*map(line, row))
    return result


def nothing_stored(folder: Path) -> Text:
    state = f"The store at {folder} is empty" if folder.exists() else f"No store is at {folder}"
    return line(f"{state}. Fill it with `kvkeep run` or `kvkeep generate`, or name another --dir.")


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def span(seconds: float) -> str:
    return str(humanfriendly.format_timespan(seconds if seconds < 60 else round(seconds), False, 2))


def identity_label(identity: Mapping[str, object], peers: Iterable[Mapping[str, object]]) -> str:
    """Its weights and dtype, and whatever else sets it apart from a model's other identities."""
    differing = {name for peer in peers for name in differences(identity, peer)}
    shown = (name for name in identity if name in differing or name in _ALWAYS_SHOWN)
    fields = (f"{name.removeprefix('config.')} {_shortened(identity[name])}" for name in shown)
    return ", ".join(fields) or "unknown"


def _shortened(value: object) -> str:
    text = str(value)
    return text[:_DIGEST_SHOWN] if len(text) >= 32 and text.isalnum() else text
