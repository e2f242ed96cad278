"""Charts as SVG: time against rows of x with a panel per weight, and labelled points."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import escape

from fewbits._bench.report import DENSE, FLOOR, OURS, PEER, Document

_COLOURS = {OURS: "#0b6bcb", PEER: "#d1590a", DENSE: "#2f8f5b", FLOOR: "#777777"}
_PANEL_WIDTH, _PANEL_HEIGHT, _PANELS_ACROSS = 440, 300, 2
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 20, 32, 44  # a panel's margins
_HEADER = 64


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(text)}</text>'


def _line(points: list[tuple[float, float]], name: str | None = None) -> str:
    style = 'stroke="#e2e2e2"'
    if name:
        style = f'stroke="{_COLOURS[name]}" stroke-width="{3 if name == OURS else 2}"'
        style += ' stroke-dasharray="5 4"' * (name == FLOOR)
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" {style}/>'


def _ticks(low: float, high: float) -> list[float]:
    """Steps of 1, 2 and 5 that enclose the range."""
    decades = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    steps = [step * 10.0**decade for decade in decades for step in (1, 2, 5)]
    first, last = max(s for s in steps if s < low), min(s for s in steps if s > high)
    return [step for step in steps if first <= step <= last]


def _panel(title: str, results: list[dict[str, Any]]) -> Iterator[str]:
    series = {
        name: sorted((r["case"]["rows"], t) for r in results if (t := r["microseconds"].get(name)))
        for name in _COLOURS
    }
    rows = sorted({result["case"]["rows"] for result in results})
    times = [time for points in series.values() for _, time in points]
    ticks = _ticks(min(times), max(times))
    right, bottom = _PANEL_WIDTH - _RIGHT, _PANEL_HEIGHT - _BOTTOM

    def across(count: float) -> float:
        return _LEFT + (right - _LEFT) * math.log(count / rows[0]) / math.log(rows[-1] / rows[0])

    def up(time: float) -> float:
        return bottom - (bottom - _TOP) * math.log(time / ticks[0]) / math.log(ticks[-1] / ticks[0])

    middle = (_LEFT + right) / 2
    yield _text(middle, _TOP - 12, title, style='font-weight="bold"')
    for tick in ticks:
        yield _line([(_LEFT, up(tick)), (right, up(tick))])
        yield _text(_LEFT - 6, up(tick) + 4, f"{tick:g}", "end")
    for count in rows:
        yield _text(across(count), bottom + 16, str(count))
    yield _text(middle, bottom + 34, "rows of x")
    yield _text(-(_TOP + bottom) / 2, 16, "microseconds", style='transform="rotate(-90)"')
    for name, points in reversed(series.items()):
        if points:
            yield _line([(across(count), up(time)) for count, time in points], name)


def _opening(width: int, height: int, heading: str) -> list[str]:
    return [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12" fill="#222222">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_LEFT, 24, heading, "start", 'font-size="15"'),
    ]


def _even_ticks(low: float, high: float) -> list[float]:
    """A few round values, evenly spaced, that enclose the range."""
    step = _ticks(*[(high - low or high or 1) / 6] * 2)[-1]
    return [n * step for n in range(max(math.ceil(low / step) - 1, 0), int(high / step) + 2)]


def scatter(heading: str, across: str, up: str, points: list[tuple[str, float, float]]) -> str:
    """Each point has a label, and an x and a y that are not negative. The y axis starts at 0."""
    width, height, top = 2 * _PANEL_WIDTH, 3 * _PANEL_HEIGHT // 2, _TOP + 16
    right, bottom = width - _RIGHT, height - _BOTTOM
    _, xs, ys = zip(*points, strict=True)
    columns, rows = _even_ticks(min(xs), max(xs)), _even_ticks(0, max(ys))

    def place(x: float, y: float) -> tuple[float, float]:
        share = (x - columns[0]) / (columns[-1] - columns[0])
        return _LEFT + (right - _LEFT) * share, bottom - (bottom - top) * y / rows[-1]

    parts = _opening(width, height, heading)
    for tick in rows:
        y = place(0, tick)[1]
        parts += [_line([(_LEFT, y), (right, y)]), _text(_LEFT - 6, y + 4, f"{tick:g}", "end")]
    parts += [_text(place(tick, 0)[0], bottom + 16, f"{tick:g}") for tick in columns]
    parts += [_text((_LEFT + right) / 2, bottom + 34, across)]
    parts += [_text(-(top + bottom) / 2, 16, up, style='transform="rotate(-90)"')]
    labelled: list[tuple[float, float]] = []
    for label, *point in sorted(points, key=lambda each: -each[2]):
        x, y = place(*point)
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{_COLOURS[OURS]}"/>']
        # From the top down, a label makes way for its neighbours'.
        y = max([y + 4, *(other + 14 for at, other in labelled if abs(at - x) < width / 4)])
        labelled.append((x, y))
        is_left = x < 3 * width / 4
        parts += [_text(x + 8 if is_left else x - 8, y, label, "start" if is_left else "end")]
    return "\n".join([*parts, "</svg>", ""])


def draw(document: Document) -> str:
    panels: dict[str, list[dict[str, Any]]] = {}
    for result in document["results"]:
        title = ", ".join(str(value) for name, value in result["case"].items() if name != "rows")
        panels.setdefault(title, []).append(result)
    counts = [{result["case"].get("rows") for result in results} for results in panels.values()]
    if not counts or any(len(rows) < 2 for rows in counts):
        raise ValueError("--chart needs results for at least two row counts")

    width = _PANEL_WIDTH * _PANELS_ACROSS
    height = _HEADER + _PANEL_HEIGHT * -(-len(panels) // _PANELS_ACROSS)
    heading = f"fewbits bench {document['suite']} on {document['hardware']}: lower is better"
    parts = _opening(width, height, heading)
    first = document["results"][0]
    labels = {DENSE: f"dense {first['case'].get('dtype', '')}", FLOOR: "reading the weight"}
    for index, name in enumerate(name for name in _COLOURS if first["microseconds"].get(name)):
        x = _LEFT + 170 * index
        parts += [_line([(x, 46), (x + 28, 46)], name)]
        parts += [_text(x + 34, 50, labels.get(name, name), "start")]
    for index, (title, results) in enumerate(panels.items()):
        row, column = divmod(index, _PANELS_ACROSS)
        x, y = column * _PANEL_WIDTH, _HEADER + row * _PANEL_HEIGHT
        parts += [f'<g transform="translate({x} {y})">', *_panel(title, results), "</g>"]
    return "\n".join([*parts, "</svg>", ""])
