"""The profile as one HTML page, without scripts or anything to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from ortpy._kernels.errors import printable
from ortpy.cli.terminal import NUMBER

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
  :root { color-scheme: light dark; font: 15px system-ui, sans-serif }
  body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
  table { border-collapse: collapse; width: 100% }
  th, td { padding: .3rem .6rem; text-align: left; border-bottom: 1px solid #8884 }
  .number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
  .chart { width: 35% }
  .chart div { height: .9rem; background: #3b7dd8; border-radius: 0 3px 3px 0 }
</style>"""

Table = tuple[Sequence[str], Sequence[Sequence[str]]]


def render_page(model: str, summary: str, tables: Sequence[Table]) -> str:
    title = f"Profile of {_text(model)}"
    parts = [HEAD, f"<title>{title}</title>", f"<h1>{title}</h1>", f"<p>{_text(summary)}</p>"]
    for header, rows in tables:
        share = header.index("%")
        is_numeric = [all(NUMBER.fullmatch(row[i]) for row in rows) for i in range(len(header))]
        parts += [f"<h2>Time by {header[0].lower()}</h2>", "<table>"]
        parts.append(f"<tr>{_cells('th', header, is_numeric)}<th>Share of the time</th></tr>")
        for row in rows:
            bar = f'<div style="width: {float(row[share]):.1f}%"></div>'
            parts.append(f'<tr>{_cells("td", row, is_numeric)}<td class="chart">{bar}</td></tr>')
        parts.append("</table>")
    return "\n".join([*parts, "</html>\n"])


def _cells(tag: str, row: Sequence[str], is_numeric: list[bool]) -> str:
    return "".join(
        f'<{tag} class="{"number" if right else "name"}">{_text(cell)}</{tag}>'
        for cell, right in zip(row, is_numeric, strict=True)
    )


def _text(text: str) -> str:
    return escape(printable(text))
