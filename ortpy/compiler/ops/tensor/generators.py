"""Operators that write a regular pattern."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT64
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import INTERNAL, Lowered, composite, operator
from ortpy.compiler.opdef.sizes import Dims, items_of, shape_rule
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Constant
from ortpy.runtime.plan import Recipe


def _filled_facts(node: Node) -> Fact:
    value = node.attrs["value"]
    return Fact(value.dtype if value else FLOAT32, items_of(node.inputs[0]))


@operator(facts=_filled_facts, keeps_halves=True)
def constant_of_shape(input: Value, *, value: Constant | None = None) -> Lowered:
    if value is not None and value.size != 1:
        raise InvalidGraph(f"value must have one element, but has {value.size}")
    scalar = np.zeros((), np.float32) if value is None else value.array().reshape(())
    return Lowered(kernels.Expand(), [Value.of(Constant.of(scalar)), input])


@shape_rule
def _range_shape(node: Node) -> Dims:
    start, limit, delta = ((value.items or [None])[0] for value in node.inputs)
    if isinstance(start, int) and isinstance(limit, int) and isinstance(delta, int):
        return [len(range(start, limit, delta))]
    return [limit if start == 0 and delta == 1 else None]


@operator("Range", facts=_range_shape)
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Recipe:
    return kernels.Range()


@composite()
def one_hot(g: Builder, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    indices, depth = (x if x.dtype == INT64 else g.Cast(x, to=INT64) for x in (indices, depth))
    return g.op("ortpy.OneHot", indices, depth, values, axis=axis)


def _one_hot_facts(node: Node) -> Fact:
    indices, depth, values = node.inputs
    if indices.shape is None:
        return Fact(values.dtype)
    shape = list(indices.shape)
    shape.insert(node.attrs["axis"] % (len(shape) + 1), (depth.items or [None])[0])
    return Fact(values.dtype, shape)


@operator("OneHot", domain=INTERNAL, facts=_one_hot_facts, keeps_halves=True)
def one_hot_of_int64(indices: Value, depth: Value, values: Value, *, axis: int) -> Recipe:
    return kernels.OneHot(axis)


@operator(facts=like_input, keeps_halves=True)
def trilu(input: Value, k: Value | None = None, *, upper: int = 1) -> Recipe:
    return kernels.Trilu(upper)
