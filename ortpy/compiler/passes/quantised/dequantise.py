"""Moves each DequantizeLinear towards the outputs, and into the products that it reaches."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT4, INT8, UINT4, UINT8
from ortpy._kernels.gemm.integer_gemm import INPUT_TYPE
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.quantised.integer import (
    PRODUCT,
    can_pack,
    scaled_fed_product,
    sums_fit_int32,
    window_settings,
)
from ortpy.compiler.ops.quantised.n_bits import MAX_BLOCK, pack_nibbles
from ortpy.compiler.ops.quantised.quantise import BYTES, is_single
from ortpy.compiler.ops.tensor.movement import permutation
from ortpy.compiler.passes.quantised.parameters import (
    dequantise,
    dequantised,
    factors,
    params_of,
    quantise,
    with_other_sign,
)
from ortpy.compiler.passes.rewrite import Results, Rules
from ortpy.compiler.passes.simplify.fold import fold
from ortpy.runtime.constant import KEPT_ELEMENTS, Array

# Each element of the result is an element of the first input, chosen by position or by order.
SELECTIONS = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather"),
    *("DepthToSpace", "SpaceToDepth", "ortpy.DepthToSpace", "ortpy.SpaceToDepth"),
    *("ortpy.MaxPool", "Resize", "Pad"),
)
# For each type: its bits, and the offset that makes its values unsigned.
BLOCK_TYPES = {UINT4: (4, 0), INT4: (4, 8), UINT8: (8, 0), INT8: (8, 128)}

rules = Rules()
rules.on("QuantizeLinear")(fold)


@rules.on("QuantizeLinear")
def use_native_sign(g: Builder, node: Node) -> Results:
    """Switches between int8 and uint8, to the one that this CPU's products take as it is.

    Nobody can tell, if the result is only ever dequantised.
    """
    if not (params := params_of(node)) or params.dtype == INPUT_TYPE:
        return None
    readers = {use: use.op == "DequantizeLinear" and params_of(use) for use in node.output.uses}
    if not all(theirs and use.inputs[0] is node.output for use, theirs in readers.items()):
        return None
    for use, theirs in readers.items():
        assert theirs
        use.set_inputs([node.output, *map(g.constant, factors(with_other_sign(theirs)))])
    return quantise(g, node.inputs[0], with_other_sign(params))


@rules.on(*SELECTIONS)
def select_quantised(g: Builder, node: Node) -> Results:
    if not (source := dequantised(node.inputs[0])):
        return None
    (quantised, params), rest = source, node.inputs[1:]
    if node.op == "Resize":
        extrapolates = node.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
        if node.attrs["mode"] != "nearest" or extrapolates:
            return None
    elif node.op == "Pad":
        if (filler := node.input(2)) and filler.scalar() != 0:
            return None
        rest = [rest[0], factors(params)[1], node.input(3)]
    elif node.op != "Split" and len(node.outputs) > 1:
        return None
    parts = g.several(node.op, len(node.outputs), quantised, *rest, **node.attrs)
    if quantised.constant and all(value is None or value.constant for value in node.inputs[1:]):
        parts = _folded(g, parts)
    return [dequantise(g, part, params) for part in parts]


def _folded(g: Builder, parts: list[Value]) -> list[Value]:
    assert parts[0].producer is not None
    results = fold(g, parts[0].producer) or parts
    return [results] if isinstance(results, Value) else list(results)


@rules.on("Shape")
def measure_quantised(g: Builder, node: Node) -> Results:
    source = node.inputs[0].made_by("DequantizeLinear")
    return g.copy(node, source.inputs[0]) if source else None


def _constant_source(value: Value) -> Node | None:
    node = value.made_by("DequantizeLinear")
    return node if node and all(x is None or x.constant for x in node.inputs) else None


@rules.on("Transpose")
def transpose_weights(g: Builder, node: Node) -> Results:
    source, perm = _constant_source(node.inputs[0]), permutation(node)
    if not source or not perm or sorted(perm) != list(range(source.inputs[0].rank)):
        return None
    if not -len(perm) <= source.attrs["axis"] < len(perm):
        return None

    def turned(x: Any) -> Any:
        if x is None or x.rank != len(perm):
            return x
        return x.constant.derive(lambda a: a.transpose(perm), [x.shape[axis] for axis in perm])

    axis = perm.index(source.attrs["axis"] % len(perm))
    return g.copy(source, *map(turned, source.inputs), axis=axis)


@rules.on("Gather")
def gather_rows_first(g: Builder, node: Node) -> Results:
    """A table stays quantised in memory, and only the chosen rows are converted."""
    source, indices = _constant_source(node.inputs[0]), node.inputs[1]
    if not source or node.attrs["axis"] != 0 or source.inputs[0].constant.size <= KEPT_ELEMENTS:
        return None
    table, scale = source.inputs[:2]
    axis, block = source.attrs["axis"] % table.rank, source.attrs["block_size"]
    if is_single(scale) or (axis > 0 and not block):
        return g.copy(source, g.Gather(table, indices), *source.inputs[1:], axis=axis - table.rank)
    if axis > 0:
        gathered = [x and g.Gather(x, indices) for x in source.inputs]
        return g.copy(source, *gathered, axis=axis - table.rank)
    if block:
        return None
    rows = g.Reshape(indices, [-1])
    y = g.copy(source, *[x and g.Gather(x, rows) for x in source.inputs], axis=0)
    return g.Reshape(y, g.Concat(g.Shape(indices), table.shape[1:], axis=0), allowzero=1)


@rules.on("DynamicQuantizeLinear")
def quantise_before_transposing(g: Builder, node: Node) -> Results:
    transpose = node.inputs[0].made_by("Transpose")
    if not transpose or any(use.op != "Transpose" for use in node.output.uses):
        return None
    quantised, *rest = g.several(node.op, len(node.outputs), transpose.inputs[0])
    return [g.copy(transpose, quantised), *rest]


def _widened(g: Builder, x: Value | None) -> Value | None:
    if x is None or x.constant is None or x.dtype not in (INT4, UINT4):
        return x
    return g.constant(x.constant.derive(lambda quantised: quantised.astype(np.int8), dtype=INT8))


@rules.on("MatMul", "ortpy.Conv")
def multiply_quantised(g: Builder, node: Node) -> Results:
    x, w = node.inputs[0].made_by("DequantizeLinear"), _constant_source(node.inputs[1])
    if not x or not w or w.attrs["block_size"] or x.inputs[0].dtype not in BYTES:
        return None
    if not all(map(is_single, x.inputs[1:])) or x.inputs[0].constant:
        return None
    if any(v.dtype != FLOAT32 for v in (x.inputs[1], w.inputs[1], x.output, w.output)):
        return None
    is_conv, rank, scales = node.op != "MatMul", w.inputs[0].rank, w.inputs[1]
    column_axis, bias = 0 if is_conv else 1, node.input(2)
    if rank != node.attrs.get("rank", 0) + 2 or node.attrs.get("input_slope", 1) != 1:
        return None
    weights, zeros = _widened(g, w.inputs[0]), _widened(g, w.input(2))
    columns = w.inputs[0].shape[column_axis]
    if not weights or not can_pack(weights, zeros, column_axis):
        return None
    along_columns = w.attrs["axis"] in (column_axis, column_axis - rank)
    if not all(is_single(v) or (along_columns and v.shape == (columns,)) for v in w.inputs[1:]):
        return None
    if bias and bias.shape != (columns,):
        return None
    if not sums_fit_int32(weights, zeros, column_axis):
        return None
    attrs = {}
    if is_conv:
        attrs = {"window": window_settings(weights, node.attrs), "group": node.attrs["group"]}
    y = g.op(PRODUCT, x.inputs[0], weights, x.input(2), zeros, x.inputs[1], scales, **attrs)
    return g.Add(y, bias) if bias else y


@rules.on("MatMul")
def multiply_computed(g: Builder, node: Node) -> Results:
    """Both operands are quantised, and the second is not a matrix that could be packed ahead."""
    left, right = map(dequantised, node.inputs)
    if not left or not right or (right[0].constant and right[0].rank == 2):
        return None
    (a, a_params), (b, b_params) = left, right
    zeros = [factors(params)[1] for params in (a_params, b_params)]
    return scaled_fed_product(g, [a, b, *zeros], np.float32(a_params.scale * b_params.scale))


@rules.on("MatMul")
def as_matmul_n_bits(g: Builder, node: Node) -> Results:
    source = _constant_source(node.inputs[1])
    if not source or source.inputs[0].rank != 2 or source.attrs["axis"] not in (0, -2):
        return None
    quantised, scales, zeros = [*source.inputs, None][:3]
    assert quantised and scales
    (depth, columns), block = quantised.shape, source.attrs["block_size"]
    if quantised.dtype not in BLOCK_TYPES or not 16 <= block <= MAX_BLOCK or block & block - 1:
        return None
    (bits, offset), blocks = BLOCK_TYPES[quantised.dtype], -(-depth // block)
    if any(x and x.shape != (blocks, columns) for x in (scales, zeros)):
        return None
    if zeros and zeros.dtype != quantised.dtype:
        return None

    def packed(array: Array) -> Array:
        unsigned = np.zeros((columns, blocks * block), np.uint8)
        unsigned[:, :depth] = (array.astype(np.uint8).T + np.uint8(offset)) & (1 << bits) - 1
        return (pack_nibbles(unsigned) if bits == 4 else unsigned).reshape(columns, blocks, -1)

    def zero_points(array: Array) -> Array:
        return (array.T.astype(np.float32) if zeros else np.zeros(array.T.shape, "f4")) + offset

    return g.op(
        "com.microsoft.MatMulNBits",
        node.inputs[0],
        quantised.constant.derive(packed, (columns, blocks, block * bits // 8), UINT8),
        scales.constant.derive(np.transpose, (columns, blocks)),
        (zeros or scales).constant.derive(zero_points, (columns, blocks), FLOAT32),
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
    )
