"""The page of `ortpy tune`: a chart of speed against error, and the tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ortpy.cli.page import Table, page, table_rows, text

WIDTH, HEIGHT, MARGIN = 720, 380, 56  # of the chart, in pixels
LOWEST_POWER, HIGHEST_POWER = -6, 1  # errors beyond these powers of ten are drawn at the ends


class Point(NamedTuple):
    label: str
    error: float
    speed: float


def render_page(
    model: str,
    points: Sequence[Point],
    tolerance: float | None,
    tables: Sequence[Table],
    notes: Sequence[str],
) -> str:
    parts = [f"<p>{text(note)}</p>" for note in notes]
    parts += ["<h2>Speed against error</h2>", *_chart(points, tolerance)]
    for title, table in zip(("Speed and memory", "Errors"), tables, strict=True):
        rows = [f"<tr>{cells}</tr>" for cells in table_rows(table)]
        parts += [f"<h2>{title}</h2>", "<table>", *rows, "</table>"]
    return page(f"Precisions of {model}", parts)


def _x(error: float) -> float:
    power = math.log10(min(max(error, 10.0**LOWEST_POWER), 10.0**HIGHEST_POWER))
    return MARGIN + (WIDTH - 2 * MARGIN) * (power - LOWEST_POWER) / (HIGHEST_POWER - LOWEST_POWER)


def _line(x1: float, y1: float, x2: float, y2: float, style: str = 'stroke="#8884"') -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {style}/>'


def _label(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(words)}</text>'


def _chart(points: Sequence[Point], tolerance: float | None) -> list[str]:
    top, bottom = MARGIN / 2, HEIGHT - MARGIN
    step = math.ceil(max(point.speed for point in points) / 6)
    highest = step * (math.floor(max(point.speed for point in points) / step) + 1)

    def y(speed: float) -> float:
        return bottom - (bottom - top) * speed / highest

    parts = [
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" style="max-width: 100%" role="img" '
        'aria-label="Speed against error" fill="currentColor" font-size="13">',
        _label(WIDTH / 2, HEIGHT - 10, "Relative error of the worst output"),
        _label(0, 14, "Speed over float32", "start"),
    ]
    for power in range(LOWEST_POWER, HIGHEST_POWER + 1):
        x = _x(10.0**power)
        sign = {LOWEST_POWER: "≤ ", HIGHEST_POWER: "≥ "}.get(power, "")
        parts += [_line(x, top, x, bottom), _label(x, bottom + 20, f"{sign}{10.0**power:g}")]
    for speed in range(0, highest + 1, step):
        parts.append(_line(MARGIN, y(speed), WIDTH - MARGIN, y(speed)))
        parts.append(_label(MARGIN - 12, y(speed) + 4, f"{speed}x", "end"))
    if tolerance is not None:
        x = _x(tolerance)
        parts.append(_line(x, top, x, bottom, 'stroke="#d8553b" stroke-dasharray="6 4"'))
        parts.append(_label(x + 5, bottom - 8, f"tolerance {tolerance:g}", "start"))
    for point in points:
        x, height = _x(point.error), y(point.speed)
        parts.append(f'<circle cx="{x:.1f}" cy="{height:.1f}" r="6" fill="#3b7dd8"/>')
        parts.append(_label(x + 8, height - 9, point.label, "start"))
    return [*parts, "</svg>"]
