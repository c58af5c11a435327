"""The page of `ortpy profile`."""

from __future__ import annotations

from collections.abc import Sequence

from ortpy.cli.page import Table, page, table_rows, text


def render_page(model: str, summary: str, tables: Sequence[Table]) -> str:
    parts = [f"<p>{text(summary)}</p>"]
    for header, rows in tables:
        shares = [float(row[header.index("%")]) for row in rows]
        titles, *body = table_rows((header, rows))
        parts += [f"<h2>Time by {header[0].lower()}</h2>", "<table>"]
        parts.append(f"<tr>{titles}<th>Share of the time</th></tr>")
        for cells, share in zip(body, shares, strict=True):
            bar = f'<div style="width: {share:.1f}%"></div>'
            parts.append(f'<tr>{cells}<td class="chart">{bar}</td></tr>')
        parts.append("</table>")
    return page(f"Profile of {model}", parts)
