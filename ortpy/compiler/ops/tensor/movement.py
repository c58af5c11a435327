"""Operators that copy elements to new places."""

from __future__ import annotations

from ortpy._kernels.tensor.movement import slice_range
from ortpy.compiler.graph.ir import Dim, Fact, Node, Symbol, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import Clipped, broadcast_shapes
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.opdef.sizes import (
    Dims,
    items_of,
    known_axes,
    product,
    same_size,
    shape_rule,
    slice_bounds,
    total,
)
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe

ANY_LENGTH = 1 << 62  # a slice that takes all of so long an axis takes all of any


def permutation(node: Node) -> Ints | None:
    """A Transpose's `perm`, if it is stated or follows from the rank."""
    perm: Ints | None = node.attrs["perm"]
    rank = node.inputs[0].rank
    return perm or (None if rank is None else tuple(reversed(range(rank))))


@shape_rule
def _transposed(node: Node) -> Dims | None:
    shape, perm = node.inputs[0].shape, permutation(node)
    return None if perm is None else [shape[axis] if shape else None for axis in perm]


@operator(facts=_transposed, keeps_halves=True)
def transpose(data: Value, *, perm: Ints | None = None) -> Recipe:
    return kernels.Transpose(perm or None)


def _slice_length(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim | None:
    if step == 1 and start == 0 and end is size:
        return size
    if step == 1 and start == 0 and isinstance(end, Symbol) and isinstance(size, int) and size > 1:
        return Clipped(end)
    if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
        return None
    if isinstance(size, int):
        return len(slice_range(size, start, end, step))
    return size if len(slice_range(ANY_LENGTH, start, end, step)) == ANY_LENGTH else None


@shape_rule
def _sliced(node: Node) -> Dims:
    shape = list(node.inputs[0].shape)
    if (bounds := slice_bounds(node)) is None:
        return [None] * len(shape)
    for axis, bound in bounds.items():
        shape[axis] = _slice_length(shape[axis], *bound)
    return shape


@operator("Slice", since=10, facts=_sliced, keeps_halves=True)
def slice_(
    data: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Recipe:
    return kernels.Slice()


@composite("Slice", until=9)
def slice_1(
    g: Builder, data: Value, *, starts: Ints, ends: Ints, axes: Ints | None = None
) -> Value:
    return g.Slice(data, starts, ends, axes or None)


@shape_rule
def _expanded(node: Node) -> Dims | None:
    return broadcast_shapes(node.inputs[0].shape, items_of(node.inputs[1]))


@operator(facts=_expanded, keeps_halves=True)
def expand(input: Value, shape: Value) -> Recipe:
    return kernels.Expand()


@shape_rule
def _tiled(node: Node) -> Dims:
    shape, repeats = node.inputs[0].shape, items_of(node.inputs[1])
    repeats = [None] * len(shape) if repeats is None else repeats
    return [product(pair) for pair in zip(shape or [None] * len(repeats), repeats, strict=True)]


@operator(since=6, facts=_tiled, keeps_halves=True)
def tile(input: Value, repeats: Value) -> Recipe:
    return kernels.Tile()


@shape_rule
def _joined(node: Node) -> Dims | None:
    """A part that is empty along the axis may have any other sizes, so it tells nothing of them."""
    shapes, axis = [value.shape for value in node.inputs], node.attrs["axis"]
    if not (known := [shape for shape in shapes if shape is not None]):
        return None
    if filled := [shape for shape in known if isinstance(shape[axis], int) and shape[axis]]:
        columns = zip(*filled, strict=True)
        sizes: Dims = [next((d for d in dims if isinstance(d, int)), dims[0]) for dims in columns]
    elif len(known) == len(shapes):
        columns = zip(*known, strict=True)
        sizes = [dims[0] if all(same_size(dims[0], d) for d in dims) else None for dims in columns]
    else:
        sizes = [None] * len(known[0])
    sizes[axis] = total([shape[axis] for shape in known]) if len(known) == len(shapes) else None
    return sizes


@operator(since=4, facts=_joined, keeps_halves=True)
def concat(*inputs: Value, axis: int) -> Recipe:
    if not inputs:
        raise InvalidGraph("there is nothing to concatenate")
    return kernels.Concat(axis)


@composite("Concat", until=3)
def concat_1(g: Builder, *inputs: Value, axis: int | None = None) -> Value:
    return g.Concat(*inputs, axis=1 if axis is None else axis)


def _split_facts(node: Node) -> Fact | list[Fact]:
    data, listed, count = node.inputs[0], node.input(1), len(node.outputs)
    if data.shape is None or not -data.rank <= node.attrs["axis"] < data.rank:
        return Fact(data.dtype)
    axis = node.attrs["axis"] % data.rank
    sizes = (listed and items_of(listed)) or [None] * count
    if listed is None and isinstance(length := data.shape[axis], int):
        each = -(-length // count)
        sizes = [max(0, min(each, length - i * each)) for i in range(count)]
    return [Fact(data.dtype, (*data.shape[:axis], n, *data.shape[axis + 1 :])) for n in sizes]


@operator(since=13, facts=_split_facts, keeps_halves=True)
def split(
    input: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Node,
) -> Recipe:
    if num_outputs not in (None, len(node.outputs)):
        raise InvalidGraph(f"num_outputs is {num_outputs}, but {len(node.outputs)} are listed")
    return kernels.Split(axis, last_may_be_shorter=num_outputs is not None)


@composite("Split", since=2, until=12)
def split_2(
    g: Builder, input: Value, *, axis: int = 0, split: Ints | None = None, node: Node
) -> list[Value]:
    return g.several("Split", len(node.outputs), input, split or None, axis=axis)


@shape_rule
def _padded(node: Node) -> Dims:
    shape, pads, listed = list(node.inputs[0].shape), items_of(node.inputs[1]), node.input(3)
    axes = known_axes(listed, len(shape)) if listed else range(len(shape))
    if axes is None:
        return [None] * len(shape)
    pads = pads or [None] * (2 * len(axes))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = total((shape[axis], before, after))
    return shape


@operator(since=11, facts=_padded, keeps_halves=True)
def pad(
    data: Value,
    pads: Value,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Recipe:
    return kernels.Pad(mode)


@composite("Pad", since=2, until=10)
def pad_2(
    g: Builder, data: Value, *, pads: Ints, mode: str = "constant", value: float = 0.0
) -> Value:
    return g.Pad(data, pads, value or None, mode=mode)


@shape_rule
def _reblocked(node: Node) -> Dims:
    side, is_last = node.attrs["blocksize"], node.op.startswith(INTERNAL)
    shape = list(node.inputs[0].shape or [None] * 4)
    for axis in (1, 2, 3):
        is_channels, size = axis == (3 if is_last else 1), shape[axis]
        factor = side * side if is_channels else side
        shrinks = is_channels == node.op.endswith("DepthToSpace")
        shape[axis] = (size // factor if shrinks else size * factor) if type(size) is int else None
    return shape


@operator(facts=_reblocked, keeps_halves=True)
@operator(domain=INTERNAL, facts=_reblocked, keeps_halves=True)
def depth_to_space(input: Value, *, blocksize: int, mode: str = "DCR", node: Node) -> Recipe:
    """The internal form of this and of SpaceToDepth is channels-last."""
    return kernels.Blocks(blocksize, mode, True, node.op.startswith(INTERNAL))


@operator(facts=_reblocked, keeps_halves=True)
@operator(domain=INTERNAL, facts=_reblocked, keeps_halves=True)
def space_to_depth(input: Value, *, blocksize: int, mode: str = "DCR", node: Node) -> Recipe:
    return kernels.Blocks(blocksize, mode, False, node.op.startswith(INTERNAL))
