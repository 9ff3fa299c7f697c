"""`kvkeep clear`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from kvkeep.cli.common import (
    dir_option,
    inspecting,
    json_option,
    print_json,
    printable,
    require_model,
)
from kvkeep.cli.display import line, nothing_stored, show
from kvkeep.settings import default_dir
from kvkeep.units import format_size, parse_age

if TYPE_CHECKING:
    from kvkeep.inspection import Inspection


def _age(_: object, __: object, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError):
        if text.strip()[-1:].isalpha():
            return parse_age(text)
    raise click.BadParameter(f"{text!r} is not an age: write one like 30m, 12h or 7d")


@click.command()
@dir_option
@json_option
@click.option("--model", metavar="M", help="Only this model's entries, named as in `kvkeep ls`.")
@click.option("--salt", metavar="S", help="Only the entries of the tenant with this salt.")
@click.option(
    "--older-than",
    "age",
    metavar="AGE",
    callback=_age,
    help="Only entries unused for this long, such as 12h or 7d.",
)
@click.option("--local", is_flag=True, help="Only on this machine, and not on the remote.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before removing everything.")
def clear(
    folder: str | None,
    as_json: bool,
    model: str | None,
    salt: str | None,
    age: float | None,
    local: bool,
    yes: bool,
) -> None:
    """Remove stored KV: all of it, or what meets every condition.

    It is safe while engines run, and leaves the statistics. It reaches the remote too, unless
    given --local or an age. Before it removes everything, it asks on a terminal; a script needs
    --yes to empty a remote.
    """
    if (model, salt, age) == (None, None, None) and not yes:
        _confirm(folder, local)
    with _clearing(folder, local) as inspection:
        freed = inspection.clear(model, salt, age)
        if model is not None and not any(freed.values()):  # only a remote may have known it
            require_model(inspection, model)
        for name in inspection.without_tenants() if salt is not None else ():
            if model in (None, name):
                note = f"SGLang's entries have no tenant, so those of {name!r} stay: use --model"
                click.echo(f"kvkeep: {note} without --salt", err=True)
    if as_json:
        print_json({"freed_bytes": freed})
    elif any(freed.values()):
        amounts = (f"{format_size(size)} from {tier}" for tier, size in freed.items() if size)
        show(line(f"Removed {' and '.join(amounts)}."))
    else:
        show(line("Nothing to remove.") if freed else nothing_stored(inspection.dir))


@contextmanager
def _clearing(folder: str | None, local: bool) -> Iterator["Inspection"]:
    """A wrong folder must not pass for a cleared machine just because the remote had entries."""
    with inspecting(folder, local=local) as inspection:
        if inspection.has_remote and not inspection.has_store and inspection.dir != default_dir():
            problem = f"no store is at {inspection.dir}, so the remote is left alone too"
            remedy = "correct the folder, or name none on a machine that runs no engine"
            raise click.ClickException(printable(f"{problem}: {remedy}"))
        yield inspection


def _confirm(folder: str | None, local: bool) -> None:
    can_ask = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
    with _clearing(folder, local) as inspection:
        if inspection.has_remote:
            everything = "all KV here, and all that every machine has put on the remote"
        elif can_ask and (held := _held(inspection)):
            everything = f"all {format_size(held)} of KV in {printable(inspection.dir)}"
        else:
            return
    if not can_ask:
        raise click.ClickException(
            f"this would remove {everything}: add --yes, or --local for only this machine"
        )
    click.confirm(f"Remove {everything}?", abort=True, err=True)


def _held(inspection: "Inspection") -> int:
    snapshot = inspection.snapshot()
    return max((snapshot.used(tier=tier) for tier in snapshot.budgets), default=0)
