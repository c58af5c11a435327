"""Computes float16 and bfloat16 values in float32.

Results stay float32 from node to node, unless the model can observe them: by returning, casting
or comparing them, or by handing them to a subgraph or a sequence. Such a value is rounded where it
is made, so that all its readers agree. If x * x overflows float16, IsInf then says so.
"""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, HALVES, UNKNOWN
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder, Rounded
from ortpy.compiler.opdef.infer import infer, operator_of
from ortpy.runtime.constant import KEPT_ELEMENTS, Constant

OBSERVERS = frozenset(
    {
        *("Cast", "CastLike", "BitCast", "IsInf", "Sign", "NonZero", "Unique"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
        *("ArgMax", "ArgMin", "TopK", "Hardmax"),
    }
)


def widen_halves(graph: Graph) -> None:
    Widener({}).widen(graph)


def _is_half(value: Value | None) -> bool:
    return value is not None and value.dtype in HALVES and not value.container


def _observes(node: Node) -> bool:
    """A Cast or a comparison within a composite is not the model's, and does not count."""
    if node.graphs or any(value.container for value in node.outputs):
        return True
    return bool(node.origins) and node.origins[0].op in OBSERVERS


def _observed_values(graph: Graph, *, with_outputs: bool) -> set[Value]:
    """What is observed after being moved or reshaped counts as observed itself."""
    observed = set(filter(_is_half, graph.outputs if with_outputs else ()))
    for node in reversed(graph.nodes):
        if (halves := list(filter(_is_half, node.inputs))) and (
            _observes(node)
            or (operator_of(node).keeps_halves and not observed.isdisjoint(node.outputs))
        ):
            observed.update(halves)
    return observed


class Widener:
    def __init__(self, constants: dict[Constant, Constant]) -> None:
        self.constants = constants  # shared with subgraphs, so that a weight is packed once
        self.nodes: list[Node] = []
        self.declared: dict[Value, int] = {}  # the half type of each value that is now float32
        self.casts: dict[Value, Value] = {}

    def widen(self, graph: Graph, *, wide_outputs: bool = False) -> None:
        observed = _observed_values(graph, with_outputs=not wide_outputs)
        for node in graph.nodes:
            for body in node.graphs:
                Widener(self.constants).widen(body)
            for value in node.inputs:
                if value is not None and (value.dtype in HALVES or value in self.declared):
                    self.visit(node)
                    break
            self.nodes.append(node)
            for value in node.outputs:
                if value in observed and value in self.declared:
                    self.round_for_all_readers(value, node)
        convert = self.wide if wide_outputs else self.narrow
        graph.sink.set_inputs([convert(value, graph.sink) for value in graph.outputs])
        graph.nodes = self.nodes

    def round_for_all_readers(self, value: Value, producer: Node) -> None:
        readers = list(value.uses)
        rounded = self.cast(value, self.declared[value], producer)
        for reader in readers:
            reader.set_inputs([rounded if x is value else x for x in reader.inputs])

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
        # An operator that only moves data takes it as it comes: a feed or a large table stays in
        # 16 bits, a computed value in 32.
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
