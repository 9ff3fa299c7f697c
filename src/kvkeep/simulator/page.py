"""A sweep as one web page that needs no script, font or network."""

import math
from collections.abc import Iterator
from html import escape

from kvkeep.simulator.sweep import POLICIES, Sweep

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 750, 24, 360
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere }
p { margin: .5rem 0 }
figure { margin: 1.5rem 0; overflow-x: auto }
svg { font-size: 13px; fill: currentColor }
line { stroke: #8884 }
polyline { fill: none; stroke: currentColor; stroke-width: 2.5 }
.default { color: #1a7fdb }
.lru { color: #d9690b }
.optimum { color: #888; stroke-dasharray: 6 5 }
figcaption b { margin-right: 1.5rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: right; padding: .2rem .5rem; border-bottom: 1px solid #8884 }
td { white-space: nowrap }
@media (max-width: 36rem) {
  svg { font-size: 24px }
  .minor { display: none }
  table { font-size: .8rem }
  th, td { padding: .2rem }
}
"""


def page(sweep: Sweep, name: str) -> str:
    title = escape(f"Hit rate against cache size: {name}")
    headers, *rows = sweep.rows()
    table = "".join(
        f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in row)}</tr>"
        for tag, row in (("th", headers), *(("td", row) for row in rows))
    )
    legend = "".join(f'<b class="{policy}">● {label}</b>' for policy, label in POLICIES.items())
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{_STYLE}</style>
<h1>{title}</h1>
{"".join(f"<p>{line}</p>" for line in sweep.verdict())}
<figure>
<figcaption>{legend}</figcaption>
<svg viewBox="0 0 830 425" role="img" aria-label="{title}">{"".join(_plot(sweep))}</svg>
</figure>
<figure><table>{table}</table></figure>
<p>The hit rate is leading stored tokens over all prompt tokens. The optimum knows the future.</p>
</html>
"""


def _plot(sweep: Sweep) -> Iterator[str]:
    step = next(step for step in (1, 2, 5, 10, 20) if 100 * sweep.ceiling <= 5 * step)
    top = step * max(math.ceil(100 * sweep.ceiling / step), 1)
    gap = (_RIGHT - _LEFT) / max(len(sweep.capacities) - 1, 1)
    xs = [round(_LEFT + gap * index) for index in range(len(sweep.capacities))]

    def y(percent: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * percent / top)

    for percent in range(0, top + 1, step):
        yield f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(percent)}" y2="{y(percent)}"/>'
        yield f'<text x="{_LEFT - 10}" y="{y(percent) + 4}" text-anchor="end">{percent}%</text>'
    for index, (x, capacity) in enumerate(zip(xs, sweep.capacities, strict=True)):
        label = sweep.size(capacity).removesuffix(" tokens")
        minor = ' class="minor"' if index % 2 else ""
        yield f'<text x="{x}" y="{_BOTTOM + 28}" text-anchor="middle"{minor}>{label}</text>'
    axis = "Cache size" if sweep.token_bytes else "Cache size, in tokens"
    yield f'<text x="50%" y="{_BOTTOM + 58}" text-anchor="middle">{axis}</text>'
    for policy, label in reversed(POLICIES.items()):
        points = [(x, y(100 * rate), rate) for x, rate in zip(xs, sweep.rates[policy], strict=True)]
        path = " ".join(f"{x},{height}" for x, height, _ in points)
        yield f'<g class="{policy}" fill="currentColor"><polyline points="{path}"/>'
        for x, height, rate in points:
            tip = f"<title>{label}: {rate:.1%}</title>"
            yield f'<circle cx="{x}" cy="{height}" r="4">{tip}</circle>'
        yield "</g>"
