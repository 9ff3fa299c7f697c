"""The headline cells as an SVG, in colours that read on both a light and a dark page."""

from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.report import Cell, number

_OWN, _OTHER, _TEXT = "#2f81f7", "#8c959f", "#768390"
_WIDTH, _LEFT, _LONGEST, _BAR, _ROW = 820, 250, 380, 14, 48


def svg(cells: Sequence[Cell]) -> str:
    height = _ROW * len(cells) + 28
    rows = (mark for row, cell in enumerate(cells) for mark in _row(cell, 8 + row * _ROW))
    key = "Each row has its own scale. The outline is the hardware's limit, or the engine's floor."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}"'
            f' width="{_WIDTH}" font-family="system-ui, sans-serif" font-size="13" fill="{_TEXT}">',
            "<title>kvkeep beside the best peer</title>",
            *rows,
            _text(_LEFT, height - 8, key, 'font-size="11"'),
            "</svg>\n",
        ]
    )


def _row(cell: Cell, top: int) -> Iterator[str]:
    bars = {"kvkeep": cell.kvkeep}
    bars |= {name: value for name, value in cell.peers.items() if value == cell.best_peer}
    scale = _LONGEST / max(*bars.values(), cell.limit or 0)
    better = f"{cell.unit}, {'less' if cell.less_is_better else 'more'} is better"
    yield _text(_LEFT - 12, top + 12, cell.chart, 'text-anchor="end" font-weight="600"')
    yield _text(_LEFT - 12, top + 28, better, 'text-anchor="end" font-size="11"')
    for place, (name, value) in enumerate(bars.items()):
        y, colour = top + place * (_BAR + 3), _OTHER if place else _OWN
        yield _box(y, value * scale, _BAR, f'fill="{colour}"')
        style = "" if place else f'fill="{_OWN}" font-weight="600"'
        yield _text(_LEFT + _LONGEST + 10, y + 12, f"{number(value)} {name}", style)
    if cell.limit:
        outline = f'fill="none" stroke="{_TEXT}" stroke-dasharray="3 3"'
        yield _box(top - 2, cell.limit * scale, 2 * _BAR + 7, outline)


def _box(y: int, width: float, height: int, style: str) -> str:
    return f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="{height}" rx="2" {style}/>'


def _text(x: int, y: int, text: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
