"""Cells as Markdown."""

import itertools
from collections.abc import Mapping, Sequence

from benchmarks.report import Cell, number


def tables(cells: Sequence[Cell]) -> str:
    """A table for each run of cells of one form, then the profiles of those that miss."""
    runs = itertools.groupby(cells, lambda cell: bool(cell.column))
    parts = [(_grid if in_grid else _list)(list(run)) for in_grid, run in runs]
    if missed := [cell for cell in cells if cell.met is False]:
        rows = [(cell.name, _shortfall(cell), cell.profile or "None taken") for cell in missed]
        table = _table(("Miss", "Reaches", "Profile"), rows)
        parts.append(f"<details><summary>Profiles of the misses</summary>\n\n{table}\n\n</details>")
    return "\n\n".join(parts)


def _list(cells: list[Cell]) -> str:
    rows = [
        (f"{c.what}, {c.unit}", _own(c), *map(_named, (c.peers, c.limits, c.beside)), c.goal)
        for c in cells
    ]
    return _table(("Measure", "kvkeep", "Peers", "Limit", "Beside", "Goal"), rows)


def _grid(cells: list[Cell]) -> str:
    units = {cell.column: cell.unit for cell in cells}
    rows: dict[str, dict[str, str]] = {}
    for cell in cells:
        others = ("–" if value is None else number(value) for value in (cell.best_peer, cell.limit))
        rows.setdefault(cell.what, {})[cell.column] = " / ".join([_own(cell), *others])
    table = _table(
        ("kvkeep / best peer / limit", *(f"{column}, {unit}" for column, unit in units.items())),
        [(what, *(row.get(column, "") for column in units)) for what, row in rows.items()],
    )
    notes = [f"- {c.name}. {_named({**c.peers, **c.beside})}." for c in cells if c.beside]
    return "\n".join([table, "", *notes]).rstrip()


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    kept = [any(column) for column in zip(*rows, strict=True)]
    lines = (head, ["---"] * len(head), *rows)
    return "\n".join(f"| {' | '.join(itertools.compress(line, kept))} |" for line in lines)


def _own(cell: Cell) -> str:
    return f"**{number(cell.kvkeep)}**" if cell.met is False else number(cell.kvkeep)


def _named(figures: Mapping[str, float]) -> str:
    return "; ".join(f"{name}: {number(value)}" for name, value in figures.items())


def _shortfall(cell: Cell) -> str:
    if cell.kvkeep <= 0:
        return ""
    peer = cell.best_peer and f"{cell.lead_over(cell.best_peer):.2f}× peer"
    limit = cell.limit and f"{cell.lead_over(cell.limit):.0%} of limit"
    return ", ".join(filter(None, (peer, limit)))
