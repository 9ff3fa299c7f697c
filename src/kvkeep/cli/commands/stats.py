"""`kvkeep stats`."""

import re
import sys
from contextlib import suppress
from functools import partial

import click

from kvkeep.cli.common import (
    dir_option,
    inspecting,
    json_option,
    one_line_errors,
    print_json,
    printable,
)
from kvkeep.cli.display import show
from kvkeep.cli.figures import figures, view
from kvkeep.metrics.snapshot import Snapshot

_LOOPBACK = "127.0.0.1"
_ADDRESS = re.compile(r"(?:\[(?P<ipv6>.+)\]:|(?P<host>[^:]*):)?(?P<port>[0-9]{1,5})")


def _address(_: object, __: object, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    if not (found := _ADDRESS.fullmatch(text)) or int(found["port"]) > 65535:
        raise click.BadParameter(f"{text!r} is not an address: write one like 9400 or HOST:9400")
    return found["ipv6"] or found["host"] or _LOOPBACK, int(found["port"])


@click.command()
@dir_option
@json_option
@click.option("--prometheus", is_flag=True, help="Print Prometheus metrics.")
@click.option(
    "--serve",
    "address",
    metavar="[HOST:]PORT",
    callback=_address,
    help=f"Serve Prometheus metrics until stopped. [default HOST: {_LOOPBACK}]",
)
def stats(
    folder: str | None, as_json: bool, prometheus: bool, address: tuple[str, int] | None
) -> None:
    """Show hit rates, time saved and reasons for misses.

    The figures are totals by model and tier, over every process that has used the store.
    """
    if as_json and (prometheus or address):
        raise click.UsageError("--json does not go with --prometheus or --serve: choose one")
    with inspecting(folder) as inspection:
        snapshot = inspection.snapshot()
    if address:
        _serve(str(inspection.dir), *address)
    elif prometheus:
        _print_metrics(snapshot)
    elif as_json:
        print_json(figures(inspection.dir, snapshot))
    else:
        show(view(figures(inspection.dir, snapshot)))


def _print_metrics(snapshot: Snapshot) -> None:
    from kvkeep.metrics import prometheus  # noqa: PLC0415 - slow to import

    metrics = prometheus.exposition(snapshot)
    if sys.stdout.isatty():  # the format leaves a label's control characters as they are
        metrics = "".join(f"{printable(row)}\n" for row in metrics.decode().splitlines()).encode()
    click.echo(metrics, nl=False)


def _serve(folder: str, host: str, port: int) -> None:
    from kvkeep.inspection import snapshot_of  # noqa: PLC0415 - imports NumPy
    from kvkeep.metrics import prometheus  # noqa: PLC0415 - slow to import

    with one_line_errors(f"listen on port {port} of {host}"):
        port, thread = prometheus.serve(partial(snapshot_of, folder), host, port)
    host = f"[{host}]" if ":" in host else host
    click.echo(f"kvkeep: serving http://{host}:{port}/metrics", err=True)
    with suppress(KeyboardInterrupt):
        thread.join()
