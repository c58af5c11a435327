"""Ties nodes to the numpy functions that `SessionOptions.add_custom_operator` was given."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from ortpy.compiler.graph.ir import NEWEST, Graph
from ortpy.compiler.opdef.registry import INTERNAL
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Constant
from ortpy.runtime.settings import CustomOperator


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
            node.attrs = {"call": partial(function, attributes), "types": output_types}
