"""Calls the function of a custom operator, and holds its results to the expected types."""

from __future__ import annotations

from typing import Any

from ortpy.api.feeds import as_tensor
from ortpy.errors import InvalidArgument


def call_checked(
    function: Any, attributes: dict[str, Any], expected: list[Any], arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    results = function(*arguments, **attributes)
    results = results if isinstance(results, tuple) else (results,)
    if len(results) < len(expected):
        raise InvalidArgument(f"its function gave {len(results)} of {len(expected)} outputs")
    # Copies, because the function may keep a buffer and write to it on its next call.
    return tuple(
        result if fact.container else as_tensor(result, fact.dtype, f"output {index}").copy()
        for index, (result, fact) in enumerate(zip(results, expected, strict=False))
    )
