"""Computes the queries, keys and values of one attention with one product.

Three products of [108, 384] by [384, 384] become one by [384, 1152], which reads its input once.
The three Slices of the result cost nothing, because attention reads them as views.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.attention.standard import ATTENTION, ROTARY
from ortpy.compiler.passes.attention.absorb_views import REORDERINGS, scaled
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite
from ortpy.runtime.constant import Array, Constant

MAX_STEPS_BACK = 24


class Projection(NamedTuple):
    product: Node
    last: Node  # the Add of the bias, or else the product again
    weights: Constant
    bias: Constant | None

    @property
    def width(self) -> int:
        return self.weights.shape[1]


def _projection(value: Value) -> Projection | None:
    last, bias = value.producer, None
    if last is not None and last.op == "Add":
        value, terms = last.inputs[::-1] if last.inputs[0].constant else last.inputs
        if (bias := terms.constant) is None or value.sole_use is None:
            return None
    product = value.made_by("MatMul")
    if last is None or product is None or (weights := product.inputs[1].constant) is None:
        return None
    if weights.dtype != FLOAT32 or len(weights.shape) != 2 or not weights.size:
        return None
    if product.inputs[1].sole_use is None:  # shared weights would be held twice
        return None
    if bias is not None and bias.shape != weights.shape[1:]:
        return None
    return Projection(product, last, weights, bias)


def _projection_behind(value: Value) -> Projection | None:
    for _ in range(MAX_STEPS_BACK):
        node = value.producer
        if node is None:
            return None
        if node.op in REORDERINGS or node.op in ("Expand", ROTARY):
            value = node.inputs[0]
        elif node.op == "Concat":  # of a cache and the new keys or values
            value = node.inputs[-1]
        elif (scaling := scaled(value)) is not None:
            value = scaling[0]
        else:
            break
    return _projection(value)


def _siblings(attention: Node) -> list[Projection]:
    """Those of its projections that read the same value, if there are at least two."""
    by_input: dict[Any, dict[Node, Projection]] = {}
    for operand in attention.inputs[:3]:
        if (found := _projection_behind(operand)) is not None:
            key = found.product.inputs[0], found.weights.shape[0]
            by_input.setdefault(key, {})[found.product] = found
    return next((list(group.values()) for group in by_input.values() if len(group) > 1), [])


def _side_by_side(parts: Sequence[Constant]) -> Constant:
    def read() -> Array:
        return np.concatenate([part.array() for part in parts], axis=-1)

    return Constant(FLOAT32, (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), read)


def _merged(g: Builder, x: Value, group: list[Projection]) -> Value:
    merged = g.MatMul(x, _side_by_side([part.weights for part in group]))
    if not any(part.bias for part in group):
        return merged
    biases = [part.bias or Constant.of(np.zeros(part.width, np.float32)) for part in group]
    return g.Add(merged, _side_by_side(biases))


def _credit(merged: Value, group: list[Projection]) -> None:
    """Has profiles and errors name the merged steps after all the nodes that they replace."""
    if (last := merged.producer) is None:
        return
    last.origins = tuple(o for part in group if part.bias for o in part.last.origins)
    product = last.inputs[0].producer if last.op == "Add" else last
    product.origins = tuple(o for part in group for o in part.product.origins)
    for columns in merged.uses:
        columns.origins = ()


def merge_projections(graph: Graph) -> None:
    groups: dict[Node, list[Projection]] = {}
    for node in graph.walk():
        group = _siblings(node) if node.op == ATTENTION else []
        if not any(part.last in groups for part in group):
            groups.update({part.last: group for part in group})
    merged: dict[Node, Value] = {}
    rules = Rules()

    @rules.on("MatMul", "Add")
    def take_columns(g: Builder, node: Node) -> Results:
        if (group := groups.get(node)) is None:
            return None
        index = [part.last for part in group].index(node)
        if group[0].last not in merged:
            merged[group[0].last] = _merged(g, group[index].product.inputs[0], group)
        start = sum(part.width for part in group[:index])
        columns = g.Slice(merged[group[0].last], [start], [start + group[index].width], [-1])
        columns.shape = node.output.shape
        return columns

    if groups:
        rewrite(graph, rules)
    for last, result in merged.items():
        _credit(result, groups[last])
