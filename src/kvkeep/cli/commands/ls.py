"""`kvkeep ls`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from kvkeep.cli.common import dir_option, inspecting, json_option, print_json
from kvkeep.cli.display import identity_label, nothing_stored, show, table
from kvkeep.metrics.snapshot import Snapshot
from kvkeep.units import format_size


@click.command()
@dir_option
@json_option
def ls(folder: str | None, as_json: bool) -> None:
    """List the stored models and their sizes.

    A model has a row for each identity: other weights, dtypes, shards or settings share no KV.
    """
    with inspecting(folder) as inspection:
        snapshot = inspection.snapshot()
    held = _holdings(snapshot)
    if as_json:
        print_json(held)
    elif held:
        tiers = list(snapshot.budgets)
        headers = ["Model", *(f">{tier.title()}" for tier in tiers), "Identity"]
        show(table(headers, _rows(held, tiers)))
    else:
        show(nothing_stored(inspection.dir))


def _holdings(snapshot: Snapshot) -> list[dict[str, Any]]:
    """One for each identity, whose layer groups are added up."""
    held: dict[tuple[str, str], dict[str, Any]] = {}
    for model, identity, tier, entries, size in snapshot.usage:
        if entries:
            new = {"model": model, "identity": identity, "bytes": {}}
            sizes = held.setdefault((model, json.dumps(identity)), new)["bytes"]
            sizes[tier] = sizes.get(tier, 0) + size
    return [held[key] for key in sorted(held)]


def _rows(held: list[dict[str, Any]], tiers: list[str]) -> Iterator[tuple[str, ...]]:
    for own in held:
        peers = (other["identity"] for other in held if other["model"] == own["model"])
        sizes = (format_size(own["bytes"].get(tier, 0)) for tier in tiers)
        yield own["model"], *sizes, identity_label(own["identity"], peers)
