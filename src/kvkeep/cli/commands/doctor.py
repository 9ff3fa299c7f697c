"""`kvkeep doctor`."""

import click
from rich.table import Column, Table

from kvkeep.cli.common import dir_option, json_option, one_line_errors, print_json
from kvkeep.cli.display import line, show
from kvkeep.settings import Settings

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


@click.command()
@dir_option
@json_option
def doctor(folder: str | None, as_json: bool) -> None:
    """Check this machine, and say how to mend what is amiss.

    Run it where the engine runs. It measures speeds in a temporary store on the real one's file
    system. The exit status is 1 if a tier does not work.
    """
    from kvkeep.cli.checkup import checkup  # noqa: PLC0415 - imports NumPy

    with one_line_errors("use the store"):
        findings = list(checkup(Settings.resolve(dir=folder)))
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        grid = Table.grid(Column(), Column(), Column(overflow="fold"), padding=(0, 2))
        for check, status, detail, remedy in findings:
            grid.add_row(line(status, _STYLES[status]), line(check), line(detail))
            if remedy:
                grid.add_row("", "", line(f"Remedy: {remedy}", "bold"))
        show(grid)
    if any(finding.status == "error" for finding in findings):
        raise click.exceptions.Exit(1)
