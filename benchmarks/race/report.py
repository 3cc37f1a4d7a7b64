"""A race's results as a Markdown table, and as a chart."""

import statistics
from html import escape
from typing import NamedTuple

from benchmarks.race import loads

OURS, RELEASE = "Inlaid", "Other release"


class Lead(NamedTuple):
    peer: str  # The best.
    ratios: list[float]  # By round; above 1 is in our favour.


def lead(figure, values):
    """`values` has each contestant's figure in each round. Another release counts only alone."""
    sign = 1 if figure.endswith("/s") else -1
    peers = [name for name in values if name not in (OURS, RELEASE)] or [RELEASE]
    best = max(peers, key=lambda name: sign * statistics.median(values[name]))
    return Lead(best, [(a / b) ** sign for a, b in zip(values[OURS], values[best], strict=True)])


def table(results):
    """`results` maps a figure to its `values`."""
    names = list(dict.fromkeys(name for values in results.values() for name in values))
    lines = [["", *names, "Over the best peer", "By round"], ["---"] * (len(names) + 3)]
    for figure in filter(results.get, loads.FIGURES):
        values = results[figure]
        cells = [_number(statistics.median(values[n])) if n in values else "" for n in names]
        ratios = lead(figure, values).ratios if len(values) > 1 else None
        summary = ["", ""]
        if ratios:
            summary = [f"{statistics.median(ratios):.1f}×", f"{min(ratios):.1f}–{max(ratios):.1f}"]  # noqa: RUF001
        lines.append([figure, *cells, *summary])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(results):
    """An SVG with a bar for each load: our speed, where that of the best peer is 1."""
    figures = [f for f in loads.FIGURES if f != loads.MEMORY and len(results.get(f, ())) > 1]
    leads = [lead(figure, results[figure]) for figure in figures]
    ratios = [statistics.median(found.ratios) for found in leads]
    left, unit, pitch = 170, 330 / max(1, *ratios), 44
    shapes = []
    for row, (figure, found, ratio) in enumerate(zip(figures, leads, ratios, strict=True)):
        top, title = 12 + row * pitch, figure.rpartition(",")[0]
        shapes.append(f'<text x="{left - 10}" y="{top + 21}" text-anchor="end">{title}</text>')
        for y, length, colour, label in (
            (top, ratio, "#1f6f8b", f"{OURS}, {ratio:.1f} times as fast"),
            (top + 17, 1, "#b5b5b5", found.peer),
        ):
            width = round(length * unit)
            shapes.append(f'<rect x="{left}" y="{y}" width="{width}" height="15" fill="{colour}"/>')
            shapes.append(f'<text x="{left + width + 6}" y="{y + 12}">{escape(label)}</text>')
    size = f'width="680" height="{len(figures) * pitch + 12}"'
    font = 'font-family="sans-serif" font-size="13" fill="#222"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
