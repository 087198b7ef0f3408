"""The report's drawings, as SVG. Every text is escaped here."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_WIDTH, _LEFT, _RIGHT, _ROW = 860, 70, 130, 24
_PLOT = _WIDTH - _LEFT - _RIGHT
_MOST_POINTS = 400


class Bar(NamedTuple):
    """One rectangle in a row of a bar chart."""

    start: float
    length: float
    kind: str
    """Its class in the style sheet."""
    title: str


def _svg(title: str, height: float, parts: Sequence[str]) -> str:
    attributes = f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}"'
    return f"<svg {attributes}>{''.join(parts)}</svg>"


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _ticks(low: float, high: float, least: float = 0) -> np.ndarray:
    """Round numbers that enclose the range."""
    rough = max((high - low) / 5, least) or abs(high) / 5 or 1
    step = next(s for s in np.array([1, 2, 5, 10]) * 10.0 ** math.floor(math.log10(rough)) if s >= rough)
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * step


def summed(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sums over few enough runs of rows to draw, and the length of each run."""
    starts = np.arange(0, len(rows), math.ceil(len(rows) / _MOST_POINTS))
    return np.add.reduceat(rows, starts), np.diff([*starts, len(rows)])


def lines(title: str, series: dict[str, tuple[np.ndarray, np.ndarray]], floor: float = math.inf) -> str:
    """Each series is named by its class, and has steps and values."""
    steps, values = (np.concatenate(axis) for axis in zip(*series.values(), strict=True))
    across, up = _ticks(steps.min(), steps.max(), least=1), _ticks(min(values.min(), floor), values.max())
    top, bottom, parts = 10, 200, []

    def x(step: np.ndarray) -> np.ndarray:
        return np.interp(step, across[[0, -1]], [_LEFT, _LEFT + _PLOT])

    def y(value: np.ndarray) -> np.ndarray:
        return np.interp(value, up[[0, -1]], [bottom, top])

    for value, place in zip(up, y(up), strict=True):
        parts.append(f'<path class="grid" d="M{_LEFT} {place:.1f}h{_PLOT}"/>')
        parts.append(_text(_LEFT - 8, place + 4, f"{value:,.6g}", "end"))
    for step, place in zip(across, x(across), strict=True):
        parts.append(_text(place, bottom + 18, f"{step:,.0f}", "middle"))
    parts.append(_text(_WIDTH - _RIGHT + 40, bottom + 18, "step"))
    for name, (steps, values) in series.items():
        points = [f"{a:.1f},{b:.1f}" for a, b in zip(x(steps), y(values), strict=True)]
        if points:  # The last one is doubled, so that a lone point shows.
            parts.append(f'<polyline class="{name}" points="{" ".join([*points, points[-1]])}"/>')
    return _svg(title, bottom + 24, parts)


def bars(title: str, rows: Sequence[tuple[str, Sequence[Bar], str]], full: float) -> str:
    """Each row has a label, bars on a scale up to `full`, and a remark."""
    parts, scale = [], _PLOT / (full or 1)
    for index, (label, own, remark) in enumerate(rows):
        y = index * _ROW
        parts += [_text(_LEFT - 8, y + 15, label, "end"), _text(_LEFT + _PLOT + 8, y + 15, remark)]
        for bar in own:
            x, width = _LEFT + bar.start * scale, bar.length * scale
            box = f'x="{x:.2f}" y="{y + 2}" width="{width:.2f}" height="18"'
            parts.append(f'<rect class="{bar.kind}" {box}><title>{escape(bar.title)}</title></rect>')
    return _svg(title, len(rows) * _ROW, parts)


def legend(*kinds: str) -> str:
    return f'<p class="legend">{"".join(f"<span><i class={kind}></i>{kind}</span>" for kind in kinds)}</p>'
