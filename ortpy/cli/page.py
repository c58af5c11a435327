"""What the commands' HTML pages share. A page has no scripts, and nothing to fetch."""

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


def text(words: str) -> str:
    return escape(printable(words))


def page(title: str, parts: Sequence[str]) -> str:
    """The title is plain text, and the parts are HTML."""
    heading = [f"<title>{text(title)}</title>", f"<h1>{text(title)}</h1>"]
    return "\n".join([HEAD, *heading, *parts, "</html>\n"])


def table_rows(table: Table) -> list[str]:
    """The cells of the header and of each row. Columns of numbers are aligned to the right."""
    header, rows = table
    is_numeric = [all(NUMBER.fullmatch(row[i]) for row in rows) for i in range(len(header))]
    return [
        "".join(
            f'<{tag} class="{"number" if right else "name"}">{text(cell)}</{tag}>'
            for cell, right in zip(row, is_numeric, strict=True)
        )
        for tag, row in [("th", header), *(("td", row) for row in rows)]
    ]
