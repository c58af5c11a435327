"""Ties nodes to the numpy functions that `SessionOptions.add_custom_operator` was given."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ortpy.api.feeds import as_tensor
from ortpy.compiler.graph.constant import Constant
from ortpy.compiler.graph.ir import NEWEST, Fact, Graph
from ortpy.compiler.opdef.registry import INTERNAL
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.options import CustomOperator


def attach_custom_operators(graph: Graph, operators: Mapping[str, CustomOperator]) -> None:
    for node in graph.walk():
        if node.op in operators:
            function, output_types = operators[node.op]
            if node.graphs:
                raise InvalidGraph(f"{node}: a custom operator cannot take a subgraph")
            attributes = {
                name: value.array() if isinstance(value, Constant) else value
                for name, value in node.attrs.items()
            }
            node.op, node.version = f"{INTERNAL}.Custom", NEWEST
            node.attrs = {"call": partial(_call, function, attributes), "types": output_types}


def _call(
    function: Any, attributes: dict[str, Any], expected: list[Fact], arguments: tuple[Any, ...]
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
