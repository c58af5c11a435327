"""Operators that read only their input's shape, or share its buffer."""

from __future__ import annotations

import math

import numpy as np

from ortpy._kernels.dtypes import BOOL, INT64, numpy_type
from ortpy.compiler.graph.ir import Dim, Fact, Node, Shape, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.opdef.sizes import (
    Dims,
    factorise,
    items_of,
    known_axes,
    listed_dims,
    product,
    quotient,
    same_size,
    shape_rule,
)
from ortpy.runtime.constant import Constant
from ortpy.runtime.plan import Recipe


@operator(facts=like_input, keeps_halves=True)
def identity(input: Value) -> Recipe:
    return kernels.Identity()


def _nothing_dropped(g: Builder, data: Value, mask_type: int) -> list[Value]:
    one = Constant.of(np.ones(1, numpy_type(mask_type)))
    return [data, g.ConstantOfShape(g.Shape(data), value=one)]


@composite("Dropout", since=7, until=11)
def dropout_7(g: Builder, data: Value, *, ratio: float = 0.5, node: Node) -> list[Value]:
    if len(node.outputs) == 1:
        return [data]
    return _nothing_dropped(g, data, BOOL if node.version >= 10 else data.dtype)


@composite("Dropout", until=6)
def dropout_1(
    g: Builder, data: Value, *, is_test: int = 0, ratio: float = 0.5, node: Node
) -> list[Value]:
    return dropout_7(g, data, node=node)


@composite(since=12)
def dropout(
    g: Builder,
    data: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> list[Value]:
    if training_mode is None or training_mode.scalar() == 0 or (ratio and ratio.scalar() == 0):
        return _nothing_dropped(g, data, BOOL)
    return g.several("ortpy.RandomDropout", 2, data, ratio or 0.5, training_mode, seed=seed)


def reshaped_dims(source: Shape | None, target: Dims, allowzero: int) -> Dims:
    """What a Reshape's target means, as kernels/tensor/reshape_rule.pxd says of numbers.

    A 0 keeps the source's dimension, unless `allowzero`. A -1 takes whatever is left, and so does
    the one size that is not known.
    """
    dims = [None if dim == -1 else dim for dim in target]
    for axis, dim in enumerate(target):
        if dim == 0 and not allowzero:
            dims[axis] = source[axis] if source is not None and axis < len(source) else None
    if source is not None and dims.count(None) == 1:
        dims[dims.index(None)] = quotient(source, [dim for dim in dims if dim is not None])
    return dims


@shape_rule
def _reshaped(node: Node) -> Dims | None:
    source, target = node.inputs[0].shape, items_of(node.inputs[1])
    if target is None:
        return None
    if not node.attrs["allowzero"]:
        target = [_trusted(source, axis, dim) for axis, dim in enumerate(target)]
    return reshaped_dims(source, target, node.attrs["allowzero"])


def _trusted(source: Shape | None, axis: int, dim: Dim | None) -> Dim | None:
    """A computed size in a target may turn out to be 0, which means "keep this dimension".

    So its symbol is believed only if it cannot matter: the input is empty whenever it is 0.
    """
    if dim is None or isinstance(dim, int):
        return dim
    if source is None:
        return None
    if axis >= len(source):
        return dim
    if same_size(dim, source[axis]):
        return source[axis]
    return dim if set(factorise([dim])[1]) <= set(factorise(source)[1]) else None


@operator(since=5, facts=_reshaped, keeps_halves=True)
def reshape(data: Value, shape: Value, *, allowzero: int = 0) -> Recipe:
    return kernels.Reshape(allowzero)


@composite("Reshape", until=4)
def reshape_1(g: Builder, data: Value, *, shape: Ints | None = None) -> Value:
    return g.Reshape(data, shape or ())


@shape_rule
def _flattened(node: Node) -> Dims:
    shape, axis = node.inputs[0].shape, node.attrs["axis"]
    return [None, None] if shape is None else [product(shape[:axis]), product(shape[axis:])]


@operator(facts=_flattened, keeps_halves=True)
def flatten(input: Value, *, axis: int = 1) -> Recipe:
    return kernels.Flatten(axis)


@shape_rule
def _squeezed(node: Node) -> Dims | None:
    shape, listed = node.inputs[0].shape, node.input(1)
    if listed is None or listed.shape == (0,):
        is_static = all(isinstance(dim, int) for dim in shape)
        return [dim for dim in shape if dim != 1] if is_static else None
    axes = known_axes(listed, len(shape))
    return None if axes is None else [dim for axis, dim in enumerate(shape) if axis not in axes]


@operator(since=13, facts=_squeezed, keeps_halves=True)
def squeeze(data: Value, axes: Value | None = None) -> Recipe:
    return kernels.Squeeze()


@composite("Squeeze", until=12)
def squeeze_1(g: Builder, data: Value, *, axes: Ints | None = None) -> Value:
    return g.Squeeze(data, axes or None)


@shape_rule
def _unsqueezed(node: Node) -> Dims | None:
    data, listed = node.inputs
    shape = list(data.shape)
    if not all(isinstance(size, int) for size in listed.shape):
        return None
    rank = len(shape) + math.prod(listed.shape)
    if (axes := known_axes(listed, rank)) is None:
        return [None] * min(rank, 64)
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return shape


@operator(since=13, facts=_unsqueezed, keeps_halves=True)
def unsqueeze(data: Value, axes: Value) -> Recipe:
    return kernels.Unsqueeze()


@composite("Unsqueeze", until=12)
def unsqueeze_1(g: Builder, data: Value, *, axes: Ints) -> Value:
    return g.Unsqueeze(data, axes)


def _shape_facts(node: Node) -> Fact:
    dims = listed_dims(node)
    return Fact(INT64, [None if dims is None else len(dims)])


@operator(facts=_shape_facts, keeps_halves=True)
def shape(data: Value, *, start: int = 0, end: int | None = None) -> Recipe:
    return kernels.Shape(start, end)


@operator(facts=lambda node: Fact(INT64, ()), keeps_halves=True)
def size(data: Value) -> Recipe:
    return kernels.Size()
