"""Printing. Names from a model pass through `printable`, so they cannot steer the terminal."""

from __future__ import annotations

import json
import math
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ortpy._kernels import dtypes
from ortpy._kernels.errors import printable

PROGRESS_SECONDS = 0.5
NUMBER = re.compile(r"-?\d[\d.,]*(e[-+]\d+)?%?|")


def say(*lines: object) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def say_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Columns of numbers are aligned to the right."""
    body = [[printable(cell) for cell in row] for row in rows]
    if not body:
        return
    is_numeric = [all(map(NUMBER.fullmatch, column)) for column in zip(*body, strict=True)]
    table = [list(header), *body] if header else body
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(row, widths, is_numeric, strict=True)
        say("  ".join(c.rjust(w) if right else c.ljust(w) for c, w, right in cells).rstrip())


def to_json(value: Any) -> str:
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so these become the strings that `float()` reads."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{dtypes.name_of(dtypes.code_of(value.dtype))}{list(value.shape)}"
    if value is None:
        return "an empty optional"
    return f"a {'map' if isinstance(value, dict) else 'sequence'} of {len(value)}"


def byte_size(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} bytes"


class Progress:
    """One line on a terminal's stderr, for work that turns out to take a while."""

    def __init__(self) -> None:
        self.due = time.monotonic() + PROGRESS_SECONDS if sys.stderr.isatty() else math.inf
        self.is_shown = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def update(self, text: str, done: float, total: float) -> None:
        if time.monotonic() >= self.due:
            self.due, self.is_shown = time.monotonic() + PROGRESS_SECONDS, True
            line = f"{min(done / total, 1):4.0%} {printable(text)[:70]}"
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self.is_shown:
            self.is_shown = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
