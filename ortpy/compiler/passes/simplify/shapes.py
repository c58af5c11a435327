"""Removes and merges steps that only move or reshape data."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.tensor.movement import slice_range
from ortpy.compiler.graph.ir import MAX_ITEMS, Node, Shape, Value
from ortpy.compiler.graph.pattern import Variable, constants, op
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.sizes import (
    items_of,
    numbers_of,
    product,
    quotient,
    same_shape,
    same_size,
    slice_bounds,
)
from ortpy.compiler.ops.nn.window import channels_first
from ortpy.compiler.ops.tensor.movement import permutation
from ortpy.compiler.passes.rewrite import Results, Rules

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")

MAX_FLATTENED_PARTS = 32  # without a limit, flattening deeply nested Concats takes quadratic time

rules = Rules()


# Steps that change nothing


@rules.on("Identity")
def drop_identity(g: Builder, node: Node) -> Results:
    return node.inputs[:1]


@rules.on(*RESHAPES, "Tile")
def drop_if_shape_is_kept(g: Builder, node: Node) -> Results:
    x = node.inputs[0]
    return x if same_shape(x.shape, node.output.shape) and _is_settled(node) else None


@rules.on("Expand")
def drop_idle_expand(g: Builder, node: Node) -> Results:
    x, wanted = node.inputs[0], items_of(node.inputs[1])
    if x.shape is None or wanted is None or len(wanted) > len(x.shape):
        return None
    pairs = zip(reversed(wanted), reversed(x.shape), strict=False)
    return x if all(goal == 1 or same_size(goal, size) for goal, size in pairs) else None


@rules.on("Slice")
def drop_whole_slice(g: Builder, node: Node) -> Results:
    bounds = same_shape(node.inputs[0].shape, node.output.shape) and slice_bounds(node)
    return node.inputs[0] if bounds and all(step == 1 for _, _, step in bounds.values()) else None


@rules.on("Pad")
def drop_empty_pad(g: Builder, node: Node) -> Results:
    pads = numbers_of(node.inputs[1])
    return node.inputs[0] if pads is not None and not any(pads) else None


@rules.on("Split")
def drop_split_into_one(g: Builder, node: Node) -> Results:
    is_whole = node.input(1) is None or same_shape(node.inputs[0].shape, node.output.shape)
    return node.inputs[0] if len(node.outputs) == 1 and is_whole else None


# Steps that merge


@rules.on("Transpose")
def merge_transposes(g: Builder, node: Node) -> Results:
    x, perm = node.inputs[0], permutation(node)
    if perm is None or not _is_permutation(perm, x):
        return None
    if perm == tuple(range(len(perm))):
        return x
    inner = x.made_by("Transpose")
    if inner and (first := permutation(inner)) and _is_permutation(first, inner.inputs[0]):
        return g.Transpose(inner.inputs[0], perm=[first[axis] for axis in perm])
    return None if node.attrs["perm"] else g.Transpose(x, perm=perm)


def _is_permutation(perm: tuple[int, ...], x: Value) -> bool:
    return sorted(perm) == list(range(len(perm) if x.rank is None else x.rank))


@rules.on("Transpose")
def merge_transposes_across_a_reshape(g: Builder, node: Node) -> Results:
    """Reshapes first, so that the Transposes on either side become one, or cancel.

    [N, H, W, C] -> Transpose to [N, C, H, W] -> Reshape to [N, C, H * W] -> Transpose to
    [N, H * W, C] is just a Reshape.
    """
    reshape, second = node.inputs[0].producer, permutation(node)
    if reshape is None or reshape.op not in RESHAPES or not reshape.output.sole_use:
        return None
    inner, shape = reshape.inputs[0].made_by("Transpose"), reshape.output.shape
    if inner is None or shape is None or not _is_settled(reshape):
        return None
    x, first = inner.inputs[0], permutation(inner)
    if not (
        first and second and _is_permutation(first, x) and _is_permutation(second, reshape.output)
    ):
        return None
    last = len(first) - 1
    if first != (0, last, *range(1, last)) or last < 2 or inner.output.shape is None:
        return None
    order = _order_before_transpose(inner.output.shape, first, shape)
    if order is None or (target := constant_target(x, tuple(shape[i] for i in order))) is None:
        return None
    return g.Transpose(g.Reshape(x, target), perm=[order.index(axis) for axis in second])


def _order_before_transpose(before: Shape, perm: tuple[int, ...], after: Shape) -> list[int] | None:
    """The axes of `after`, in the order that their data had before the transpose by `perm`.

    None if the reshape from `before` to `after` joins axes that were not neighbours then.
    """
    groups: dict[int, range] = {}  # the new axes that each run of neighbours becomes
    begin = taken = 0
    for end in range(1, len(perm) + 1):
        if end < len(perm) and perm[end] == perm[end - 1] + 1:
            continue
        size = product(before[begin:end])
        stops = range(taken, len(after) + 1) if end < len(perm) else [len(after)]
        stop = next((i for i in stops if same_size(product(after[taken:i]), size)), None)
        if stop is None:
            return None
        groups[perm[begin]] = range(taken, stop)
        begin, taken = end, stop
    return [axis for first in sorted(groups) for axis in groups[first]]


@rules.on("Concat")
def flatten_concat(g: Builder, node: Node) -> Results:
    if len(node.inputs) == 1:
        return node.inputs[0]
    parts, axis = [], node.attrs["axis"]
    for value in node.inputs:
        inner = value.made_by("Concat")
        if (
            inner
            and inner.attrs["axis"] == axis
            and value.sole_use
            and len(node.inputs) + len(inner.inputs) <= MAX_FLATTENED_PARTS
            and node.inputs.count(value) == 1
        ):
            parts += inner.inputs
        elif value.shape != (0,) or node.output.rank != 1:
            parts.append(value)
    return g.Concat(*parts, axis=axis) if parts and parts != node.inputs else None


@rules.on("Slice")
def merge_slices_of_different_axes(g: Builder, node: Node) -> Results:
    inner = node.inputs[0].made_by("Slice")
    if inner is None or not inner.output.sole_use:
        return None
    first, second = slice_bounds(inner), slice_bounds(node)
    if not first or not second or first.keys() & second.keys():
        return None
    bounds = first | second
    if not all(isinstance(item, int) for bound in bounds.values() for item in bound):
        return None
    starts, ends, steps = zip(*bounds.values(), strict=True)
    return g.Slice(inner.inputs[0], starts, ends, list(bounds), steps)


@rules.on(*RESHAPES)
def merge_reshapes(g: Builder, node: Node) -> Results:
    inner = node.inputs[0].producer
    if inner is None or inner.op not in RESHAPES or not _is_settled(node):
        return None
    source = inner.inputs[0]
    if same_shape(source.shape, node.output.shape):
        return source
    if inner.output.sole_use and (target := constant_target(source, node.output.shape)) is not None:
        return g.Reshape(source, target)
    return None


@rules.on("Reshape")
def multiply_without_flattening(g: Builder, node: Node) -> Results:
    """Gemm takes only matrices, so GPT-2 flattens [batch, length, width] around each of them.

    Without the two Reshapes, what follows can become the product's epilogue.
    """
    add, y, shape = node.inputs[0].made_by("Add"), node.inputs[0], node.output.shape
    if add and y.sole_use and add.inputs[1].rank == 1:
        y = add.inputs[0]
    product = y.made_by("MatMul") if y.sole_use else None
    flatten = product and product.inputs[0].made_by("Reshape")
    if product is None or flatten is None or product.inputs[1].rank != 2 or y.rank != 2:
        return None
    x, flat = flatten.inputs[0], flatten.output.shape or (None,)
    if not x.shape or not shape or len(shape) < 3 or not same_size(x.shape[-1], flat[-1]):
        return None
    if not same_shape(x.shape[:-1], shape[:-1]):
        return None
    y = g.MatMul(x, product.inputs[1])
    return g.Add(y, add.inputs[1]) if add else y


@rules.on("Reshape")
def settle_reshape_target(g: Builder, node: Node) -> Results:
    """Replaces a computed target by a constant one, so that its computation can be dropped."""
    x, computed = node.inputs
    if computed.constant is not None or not _is_settled(node):
        return None
    target = constant_target(x, node.output.shape)
    return None if target is None else g.Reshape(x, target)


def _is_settled(node: Node) -> bool:
    """Whether the output's inferred shape is sure to be what the target asks for.

    Only then may a Reshape be dropped, or written with another target.
    """
    if node.op != "Reshape":
        return True
    target, shape = node.inputs[1].items, node.output.shape
    if target is None or shape is None:
        return False
    if all(isinstance(item, int) for item in target):
        return True
    source = node.inputs[0].shape or ()
    if not all(
        item in (0, -1) or same_size(item, dim) for item, dim in zip(target, shape, strict=True)
    ):
        return False
    moved = [
        axis
        for axis, item in enumerate(target)
        if not isinstance(item, int) and not (axis < len(source) and same_size(item, source[axis]))
    ]
    return not moved or quotient(source, shape) == 1


def constant_target(x: Value, shape: Shape | None) -> list[int] | None:
    """A constant target that reshapes `x` to `shape`, if there is one.

    A symbolic size is written as 0 if `x` has it on the same axis, and otherwise as the one -1.
    """
    if shape is None or 0 in shape:
        return None
    source = x.shape or ()
    target = [
        dim
        if isinstance(dim, int)
        else 0
        if axis < len(source) and same_size(dim, source[axis])
        else -1
        for axis, dim in enumerate(shape)
    ]
    return target if target.count(-1) <= 1 else None


_pairs, _flat, *_bounds = constants("pairs flat starts ends axes steps")
_REORDERED_PAIRS = op.Slice(op.Reshape(Variable("vector"), _pairs), *_bounds).named("reverse")


@rules.pattern(op.Reshape(op.Transpose(_REORDERED_PAIRS).named("transpose"), _flat))
def reordered_pads(
    g: Builder, vector: Value, pairs: Value, flat: Value, reverse: Node, transpose: Node, **_: Value
) -> Results:
    """PyTorch puts Pad's amounts into ONNX's order by Reshape, Slice, Transpose and Reshape.

    Shape inference tracks the elements of vectors only, so this becomes one Gather.
    """
    count = vector.shape[0] if vector.shape and vector.rank == 1 else None
    if not isinstance(count, int) or count > MAX_ITEMS or count % 2 or flat.integers() != [-1]:
        return None
    bounds: Any = slice_bounds(reverse)
    if pairs.integers() != [-1, 2] or permutation(transpose) != (1, 0) or list(bounds or ()) != [0]:
        return None
    if None in bounds[0] or bounds[0][2] == 0:
        return None
    rows = slice_range(count // 2, *bounds[0])
    return g.Gather(vector, [2 * row + side for side in (0, 1) for row in rows])


# Tensors filled with one value


@rules.on("Transpose")
def fill_in_final_order(g: Builder, node: Node) -> Results:
    x, perm = node.inputs[0], permutation(node)
    fill = x.made_by("ConstantOfShape")
    if fill is None or x.rank is None or perm is None or not _is_permutation(perm, x):
        return None
    return g.copy(fill, g.Gather(fill.inputs[0], perm))


@rules.on("Add", "Sub", "Mul", "Div", "Max", "Min", "Where")
def broadcast_instead_of_fill(g: Builder, node: Node) -> Results:
    for index, value in enumerate(node.inputs):
        fill = value.made_by("ConstantOfShape")
        if fill and any(same_shape(value.shape, x.shape) for x in node.inputs if x is not value):
            element = fill.attrs["value"].array() if fill.attrs["value"] else np.float32(0)
            if element.size == 1:
                inputs = [*node.inputs[:index], element.reshape(()), *node.inputs[index + 1 :]]
                return g.copy(node, *inputs)
    return None


# Layout


@rules.on("Transpose")
def merge_channels_last(g: Builder, node: Node) -> Results:
    """Makes ShuffleNet's shuffle work on channels-last data.

    [N, a, b, H, W] -> Reshape to [N, a * b, H, W] -> Transpose to channels-last is done in the
    other order. The Transpose then merges with the shuffle's own, which comes before it.
    """
    reshape, shape = node.inputs[0].made_by("Reshape"), node.inputs[0].shape
    if not reshape or not shape or permutation(node) != (0, *range(2, len(shape)), 1):
        return None
    x, spatial = reshape.inputs[0], len(shape) - 2
    if not (x.made_by("Transpose") and x.sole_use and reshape.output.sole_use and spatial):
        return None
    if not x.shape or len(x.shape) <= len(shape) or not _is_settled(reshape):
        return None
    channels, rank = shape[1], len(x.shape)
    if not all(map(same_size, (x.shape[0], *x.shape[-spatial:]), (shape[0], *shape[2:]))):
        return None
    if not isinstance(channels, int) or not channels or channels != product(x.shape[1:-spatial]):
        return None
    y = g.Transpose(x, perm=(0, *range(rank - spatial, rank), *range(1, rank - spatial)))
    return g.Reshape(y, [0] * (1 + spatial) + [channels])


@rules.on("DepthToSpace", "SpaceToDepth")
def stay_channels_last(g: Builder, node: Node) -> Results:
    inner = node.inputs[0].made_by("Transpose")
    if inner is None or permutation(inner) != (0, 3, 1, 2):
        return None
    return channels_first(g, g.op(f"ortpy.{node.op}", inner.inputs[0], **node.attrs), 2)
