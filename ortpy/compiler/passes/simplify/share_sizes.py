"""Reads each dynamic size once, and builds each vector of sizes once.

Exporters ask for the batch size again and again, from whichever tensor is at hand. Each Shape node
is a step, and as a second reader of its tensor it can keep that tensor from being fused away.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any

from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Dim, Graph, Node, Symbol, Value
from ortpy.compiler.opdef.builder import Builder


class Sizes:
    """Where the sizes that are known so far, in a walk over a graph, can be read."""

    def __init__(self) -> None:
        self.homes: dict[Symbol, tuple[Value, int]] = {}  # a tensor and an axis of that length
        self.values: dict[Hashable, Value] = {}  # by rank and items

    def adopt(self, tensor: Value) -> None:
        for axis, dim in enumerate(tensor.shape or ()):
            if isinstance(dim, Symbol):
                self.homes.setdefault(dim, (tensor, axis))

    def read(self, g: Builder, items: Sequence[Dim], rank: int) -> Value:
        """A scalar or a vector of `items`. Each symbol among them must be in `homes`."""
        key = (rank, *items)
        if key not in self.values:
            self.values[key] = (
                self._vector(g, items) if rank else g.Squeeze(self.read(g, items, 1), [0])
            )
        return self.values[key]

    def _vector(self, g: Builder, items: Sequence[Dim]) -> Value:
        if stretch := self._stretch(items):
            tensor, start = stretch
            return g.Shape(tensor, start=start, end=start + len(items))
        pieces: list[Any] = []
        for is_number, run in groupby(items, lambda item: isinstance(item, int)):
            dims = list(run)
            if is_number:
                pieces.append(g.constant(dims))
            elif self._stretch(dims):
                pieces.append(self.read(g, dims, 1))
            else:
                pieces += [self.read(g, [dim], 1) for dim in dims]
        return g.Concat(*pieces, axis=0)

    def _stretch(self, items: Sequence[Dim]) -> tuple[Value, int] | None:
        """A tensor that has these dimensions side by side, and the axis where they start."""
        offset, symbol = next((i, item) for i, item in enumerate(items) if isinstance(item, Symbol))
        tensor, axis = self.homes[symbol]
        start, shape = axis - offset, tensor.shape or ()
        return (
            (tensor, start) if start >= 0 and shape[start:][: len(items)] == tuple(items) else None
        )


def share_sizes(graph: Graph) -> None:
    """Leaves unused nodes behind, for the next rewrite to remove."""
    sizes, nodes = Sizes(), list[Node]()
    for value in graph.inputs:
        if not value.container:
            sizes.adopt(value)
    for node in graph.nodes:
        for body in node.graphs:
            share_sizes(body)
        nodes.append(node)
        value = node.output
        items: Any = value.items
        if items is None or None in items or value.dtype != INT64 or node.graphs:
            continue
        if node.op == "Shape":
            sizes.adopt(node.inputs[0])
        symbols = [item for item in items if isinstance(item, Symbol)]
        if symbols and all(symbol in sizes.homes for symbol in symbols):
            g = Builder(node.origins[:1])
            same = sizes.read(g, items, value.rank or 0)
            nodes += g.nodes
        else:
            same = sizes.values.setdefault((value.rank, *items), value)
        if same is not value:
            value.redirect(same)
    graph.nodes = nodes
