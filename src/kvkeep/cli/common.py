"""What the commands that look at a store share: options, errors and JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from kvkeep.inspection import Inspection

dir_option = click.option(
    "--dir",
    "folder",
    metavar="DIR",
    help="The store. [default: KVKEEP_DIR, the settings file, or the user's cache folder]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def one_line_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise click.ClickException(printable(f"cannot {doing}: {cause}")) from None


@contextmanager
def inspecting(folder: str | None, *, local: bool = False) -> Iterator["Inspection"]:
    """Leave it before waiting for anything, as it keeps the memory tier alive."""
    from kvkeep.inspection import Inspection  # noqa: PLC0415 - imports NumPy

    with one_line_errors("use the store"), Inspection(folder, local=local) as inspection:
        yield inspection


def require_model(inspection: "Inspection", model: str) -> None:
    if model not in (known := inspection.models()):
        others = f"it has {', '.join(map(repr, known))}" if known else "it has none"
        raise click.ClickException(printable(f"{inspection.dir} has no model {model!r}: {others}"))


def print_json(data: object) -> None:
    click.echo(json.dumps(data, default=str))


def printable(text: object) -> str:
    """Spells out control characters, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
