"""Computes float16 and bfloat16 values in float32.

Results stay float32 from node to node, and are rounded only where their type shows: in an explicit
Cast, a graph's outputs, a subgraph's inputs or a sequence.
"""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, HALVES, UNKNOWN
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder, Rounded
from ortpy.compiler.opdef.infer import infer, operator_of
from ortpy.runtime.constant import KEPT_ELEMENTS, Constant


def widen_halves(graph: Graph) -> None:
    Widener({}).widen(graph)


def _is_half(value: Value | None) -> bool:
    return value is not None and value.dtype in HALVES and not value.container


class Widener:
    def __init__(self, constants: dict[Constant, Constant]) -> None:
        self.constants = constants  # shared with subgraphs, so that a weight is packed once
        self.nodes: list[Node] = []
        self.declared: dict[Value, int] = {}  # the half type of each value that is now float32
        self.casts: dict[Value, Value] = {}

    def widen(self, graph: Graph, *, wide_outputs: bool = False) -> None:
        for node in graph.nodes:
            for body in node.graphs:
                Widener(self.constants).widen(body)
            for value in node.inputs:
                if value is not None and (value.dtype in HALVES or value in self.declared):
                    self.visit(node)
                    break
            self.nodes.append(node)
        convert = self.wide if wide_outputs else self.narrow
        graph.sink.set_inputs([convert(value, graph.sink) for value in graph.outputs])
        graph.nodes = self.nodes

    def visit(self, node: Node) -> None:
        if not self.runs_wide(node):
            node.set_inputs([self.narrow(value, node) for value in node.inputs])
            return
        node.set_inputs([self.wide(value, node) for value in node.inputs])
        halves = {value: value.dtype for value in node.outputs if _is_half(value)}
        for value in halves:
            value.dtype = UNKNOWN
        infer(node)
        for value, dtype in halves.items():
            if value.dtype != dtype:  # an attribute may have asked for the half type
                value.dtype, self.declared[value] = FLOAT32, dtype
        if node.fallback is not None:
            self.widen_fallback(node, node.fallback)

    def runs_wide(self, node: Node) -> bool:
        values = [value for value in node.inputs if value is not None]
        if node.graphs or node.op == "BitCast" or any(x.container for x in values + node.outputs):
            return False
        if not operator_of(node).keeps_halves:
            return True
        # What only moves data follows the data: a feed or a large table is moved while narrow.
        return any(value in self.declared for value in values) or all(
            value.constant is not None and value.constant.size <= KEPT_ELEMENTS
            for value in filter(_is_half, values)
        )

    def widen_fallback(self, node: Node, fallback: Graph) -> None:
        inner = Widener(self.constants)
        for stand_in, source in zip(fallback.inputs, node.inputs, strict=True):
            if _is_half(stand_in):
                inner.declared[stand_in] = stand_in.dtype
                stand_in.copy_facts(source)
        inner.widen(fallback, wide_outputs=node.output.dtype not in HALVES)

    def wide(self, value: Value | None, reader: Node) -> Value | None:
        if value is None or not _is_half(value):
            return value
        if (constant := value.constant) is None:
            return self.cast(value, FLOAT32, reader)
        if isinstance(constant, Rounded):
            return Value.of(constant.exact)
        if constant not in self.constants:
            self.constants[constant] = constant.derive(
                lambda array: array.astype(np.float32), dtype=FLOAT32
            )
            self.constants[constant].narrow = constant
        if value not in self.casts:
            self.casts[value] = Value.of(self.constants[constant], value.name)
        return self.casts[value]

    def narrow(self, value: Value | None, reader: Node) -> Value | None:
        if value is None or value not in self.declared:
            return value
        return self.cast(value, self.declared[value], reader)

    def cast(self, value: Value, dtype: int, reader: Node) -> Value:
        if value not in self.casts:
            g = Builder((value.producer or reader).origins[:1])
            self.casts[value] = g.Cast(value, to=dtype)
            self.casts[value].name = value.name
            self.nodes += g.nodes
        return self.casts[value]
