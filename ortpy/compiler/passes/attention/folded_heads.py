"""Attention whose heads are folded into the batch, and whose scores are unfolded to be masked.

Exporters write [batch * heads, queries, keys] -> Reshape to [batch, heads, queries, keys] -> add
a mask -> Reshape back. Here the mask is reshaped instead, so that the scores need not exist.

Shapes are read from the Reshapes' targets. The facts know less, because they must allow for a
computed size that turns out to be 0, which a Reshape takes as "keep this dimension".
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortpy.compiler.graph.ir import Dim, Node, Shape, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.sizes import Product, same_shape, same_size
from ortpy.compiler.ops.attention.scoring import length_of
from ortpy.compiler.ops.tensor.movement import permutation
from ortpy.compiler.ops.tensor.views import reshaped_dims

MAX_TENSORS_SEARCHED = 24


def _reshaped(reshape: Node, before: Shape | None) -> Shape | None:
    items, known = reshape.inputs[1].items, reshape.output.shape
    if items is None or known is None or before is None:
        return None
    if reshape.attrs["allowzero"] and 0 in items:
        return None
    dims = reshaped_dims(before, list(items), reshape.attrs["allowzero"])
    return tuple(fact if dim is None else dim for dim, fact in zip(dims, known, strict=True))


def _spelt_shape(value: Value) -> Shape | None:
    transpose = value.made_by("Transpose")
    reshape = (transpose.inputs[0] if transpose else value).made_by("Reshape")
    shape = reshape and _reshaped(reshape, reshape.inputs[0].shape)
    if not shape:
        return value.shape
    return tuple(shape[axis] for axis in permutation(transpose) or ()) if transpose else shape


def _scores_shape(operands: Sequence[Value]) -> Shape | None:
    """If query, key and value share a first axis that is longer than 1, as folded heads do."""
    query, key, value = (_spelt_shape(x) or () for x in operands)
    if not len(query) == len(key) == len(value) == 3:
        return None
    if not (same_size(query[0], key[0]) and same_size(query[0], value[0])):
        return None
    return (*query[:2], key[2]) if _exceeds_one(query[0]) else None


def _may_widen(mask: Value, scores: Shape, following: Node | None) -> bool:
    """Whether broadcasting could enlarge the scores, unnoticed by the Reshape that follows."""
    if following is not None and not {0, -1} & set(following.inputs[1].items or ()):
        return False
    if following is not None and same_shape(following.inputs[0].shape, scores):
        return False
    if mask.shape is None or len(mask.shape) > len(scores):
        return True
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    return not all(own == 1 or same_size(own, dim) or _exceeds_one(dim) for own, dim in pairs)


def _exceeds_one(size: Dim) -> bool:
    factor = size.number if isinstance(size, Product) else size
    return isinstance(factor, int) and factor > 1


def _size(g: Builder, wanted: Dim, tensors: list[Value], targets: list[Value]) -> Any:
    if isinstance(wanted, int):
        return [wanted]
    if isinstance(wanted, Product) and len(wanted.symbols) == 1:
        # Reading it from the queries would keep all their rows in use.
        factor = _size(g, wanted.symbols[0], tensors, targets)
        if factor is not None:
            return g.Mul(factor, wanted.number)
    for x in reversed(tensors):
        for axis, dim in enumerate(x.shape or ()):
            if same_size(dim, wanted):
                return length_of(g, x, axis)
    for target in targets:
        for index, item in enumerate(target.items or ()):
            if same_size(item, wanted):
                return g.Slice(target, [index], [index + 1])
    return None


def fold_masks(
    g: Builder,
    operands: Sequence[Value],
    reshapes: Sequence[Node],
    masks: Sequence[tuple[Value, int]],
    before_softmax: int,
) -> list[Value] | None:
    """The masks for scores that are never reshaped, or None if the reshapes cannot be left out.

    Each mask comes with the number of reshapes that precede it.
    """
    shapes: list[Any] = [_scores_shape(operands)]
    for reshape in reshapes:
        shapes.append(_reshaped(reshape, shapes[-1]))
    if not (all(shapes) and same_shape(shapes[0], shapes[-1])):
        return None
    if not same_size(shapes[0][-1], shapes[before_softmax][-1]):
        return None
    if any(_may_widen(mask, shapes[at], [*reshapes, None][at]) for mask, at in masks):
        return None

    tensors, targets = list(operands[:2]), [reshape.inputs[1] for reshape in reshapes]
    for tensor in tensors:
        source = tensor.producer and tensor.producer.input(0)
        if source and len(tensors) < MAX_TENSORS_SEARCHED:
            tensors.append(source)
    sizes = [[_size(g, dim, tensors, targets) for dim in shape] for shape in shapes]
    if any(None in parts for parts in sizes):
        return None
    spelt = [g.Concat(*parts, axis=0) for parts in sizes]
    return [
        mask
        if at == 0 and same_shape(mask.shape, shapes[0])
        else g.Reshape(g.Expand(mask, spelt[at]), spelt[0], allowzero=1)
        for mask, at in masks
    ]
