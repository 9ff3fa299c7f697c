"""`kvkeep check`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kvkeep.cli.common import dir_option, inspecting, json_option, print_json
from kvkeep.cli.display import count, line, nothing_stored, show
from kvkeep.units import format_size

if TYPE_CHECKING:
    from kvkeep.inspection import Inspection
    from kvkeep.tiers.disk.check import Findings


@click.command()
@dir_option
@json_option
@click.option("--fix", is_flag=True, help="Remove damaged entries, and repair the ledger.")
def check(folder: str | None, as_json: bool, fix: bool) -> None:
    """Verify every entry on disk, and the ledger.

    It is safe while engines run. The exit status is 1 if problems remain.
    """
    with inspecting(folder) as inspection:
        found = _verify(inspection, "Checking", fix)
        left = _verify(inspection, "Confirming", False) if fix and found.problems else found
    if as_json:
        print_json(asdict(found) | {"problems": found.problems, "remaining": left.problems})
    elif found.entries or found.unverified or found.problems:
        show(*map(line, _problems(found)), line(_verdict(found, left.problems, fix)))
        if found.unverified:
            others = count(found.unverified, "other entry", "other entries")
            remedy = "set KVKEEP_KEY to the engine's key, and use its release of kvkeep"
            show(line(f"{others} could not be verified: {remedy}."))
    else:
        show(nothing_stored(inspection.dir))
    if left.problems:
        raise click.exceptions.Exit(1)


def _verify(inspection: "Inspection", title: str, fix: bool) -> "Findings":
    from tqdm import tqdm  # noqa: PLC0415 - slow to import

    units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
    with tqdm(desc=title, total=inspection.disk_bytes(), leave=False, disable=None, **units) as bar:
        return inspection.check(fix=fix, advance=bar.update)


def _problems(found: "Findings") -> Iterator[str]:
    if found.ledger:
        yield f"damaged ledger: {found.ledger}"
    yield from (f"damaged: {path}" for path in found.damaged)
    yield from (f"missing: {path}" for path in found.missing)
    yield from (f"not in the ledger: {path}" for path in found.unlisted)


def _verdict(found: "Findings", remaining: int, fix: bool) -> str:
    checked = f"Checked {count(found.entries, 'entry', 'entries')} ({format_size(found.bytes)})"
    if not found.problems:
        return f"{checked}: no problems."
    problems = f"{checked}: {count(found.problems, 'problem')}"
    if not fix:
        return f"{problems}. Run `kvkeep check --fix`."
    return (
        f"{problems}, {remaining:,} left after the repair." if remaining else f"{problems}, fixed."
    )
