"""Products and convolutions of 8-bit tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortpy._kernels.conv.window import Window
from ortpy._kernels.dtypes import FLOAT32, INT32
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, Lowered, composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.nn.window import (
    channels_first,
    channels_last,
    output_shape,
    spatial_rank_of,
)
from ortpy.compiler.ops.quantised.quantise import BYTES, QuantParams, is_single
from ortpy.compiler.ops.tensor.matmul import product_facts
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

PRODUCT = "ortpy.IntegerProduct"
FED_PRODUCT = "ortpy.FedIntegerProduct"
MAX_INT32_DEPTH = 2**31 // 255**2  # so many products of bytes always have a sum that fits int32
# The arguments of Window, after its rank.
WindowSettings = tuple[Ints, Ints, Ints, Ints, str]


def _facts(node: Node) -> Fact:
    x, weights = node.inputs[:2]
    params = node.attrs["addition"][1] if node.attrs["addition"] else node.attrs["output"]
    dtype = params.dtype if params else FLOAT32 if node.input(5) else INT32
    if not (settings := node.attrs["window"]):
        return Fact(dtype, product_facts(node).shape)
    return Fact(dtype, output_shape(Window(weights.rank - 2, *settings), x, weights.shape[0]))


@operator(domain=INTERNAL, facts=_facts, takes_epilogue=True)
def integer_product(
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    weight_zero_points: Value | None = None,
    x_scale: Value | None = None,
    weight_scales: Value | None = None,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    window: WindowSettings | None = None,
    group: int = 1,
    output: QuantParams | None = None,
    addition: tuple[QuantParams, QuantParams] | None = None,
) -> Lowered:
    """A matrix product, or with `window` a channels-last convolution.

    The weights, their zero points and scales, and the bias are constants. Without scales the result
    is int32, and with them float32, unless `output` quantises it. `addition` then has the params
    of the residual and of the sum with it.
    """
    constant = weights.constant
    assert constant is not None
    zeros = _per_column(weight_zero_points)
    zeros = np.zeros(1, np.int8) if zeros is None else zeros
    _, strides, dilations, *_ = window or ((), (), ())
    is_compact, is_unstrided = set(dilations) <= {1}, set(strides) <= {1}

    def by_column() -> Constant:
        axes = (0, *range(2, len(constant.shape)), 1) if window else (1, 0)
        shape = [constant.shape[axis] for axis in axes]
        return constant.derive(lambda array: array.transpose(axes), shape)

    columns = constant.shared(("by column", window is None), by_column)
    layout = kernels.IntegerFormat()
    kernel = kernels.IntegerGemm(
        kernels.IntegerWeights(layout, columns, zeros, group, is_compact, is_unstrided),
        kernels.Window(len(constant.shape) - 2, *window) if window else None,
        _per_column(weight_scales),
        _per_column(bias),
        output,
        addition,
    )
    inputs = [x, x_zero_point, x_scale, residual]
    while inputs[-1] is None:
        inputs.pop()
    return Lowered(kernel, inputs)


def _per_column(value: Value | None) -> Array | None:
    return None if value is None or value.constant is None else value.constant.array().ravel()


def can_pack(weights: Value, zeros: Value | None, column_axis: int) -> bool:
    constant = weights.constant
    if constant is None or weights.dtype not in BYTES or not constant.size:
        return False
    if zeros is None:
        return True
    fits = is_single(zeros) or zeros.shape == (constant.shape[column_axis],)
    return fits and zeros.constant is not None and zeros.dtype == weights.dtype


def sums_fit_int32(packable: Value, zeros: Value | None, column_axis: int) -> bool:
    """Whether a product with these weights is safe from wrapping, whatever its input."""
    weights, given = packable.constant, _per_column(zeros)
    assert weights is not None
    columns = weights.shape[column_axis]
    if weights.size // columns <= MAX_INT32_DEPTH:
        return True
    rows = np.moveaxis(weights.array(), column_axis, 0).reshape(columns, -1)
    offsets = np.broadcast_to(np.int64(0) if given is None else given, columns)
    sums = (np.abs(row.astype(np.int64) - z).sum() for row, z in zip(rows, offsets, strict=True))
    return bool(255 * max(sums) < 2**31)


def window_settings(weights: Value, attrs: dict[str, Any]) -> WindowSettings:
    assert weights.constant is not None
    taps = weights.constant.shape[2:]
    if tuple(attrs.get("kernel_shape") or taps) != taps:
        raise InvalidGraph(
            f"kernel_shape is {list(attrs['kernel_shape'])}, but the weights' is {list(taps)}"
        )
    return taps, attrs["strides"], attrs["dilations"], attrs["pads"], attrs["auto_pad"]


@composite(since=10)
def mat_mul_integer(
    g: Builder,
    A: Value,
    B: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
) -> Value:
    operands = A, B, a_zero_point, b_zero_point
    if B.rank == 2 and can_pack(B, b_zero_point, 1) and is_single(a_zero_point):
        return g.op(PRODUCT, *operands)
    if is_single(a_zero_point) and is_single(b_zero_point):
        return g.op(FED_PRODUCT, *operands)
    by_row = a_zero_point is not None and rank_of(a_zero_point, range(6)) == 1 and A.rank != 1

    def in_int32(
        g: Builder, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
    ) -> Value:
        a_zero = g.Unsqueeze(a_zero, [1]) if by_row else a_zero
        return g.MatMul(_centred(g, a, a_zero), _centred(g, b, b_zero))

    return g.guard(g.op(FED_PRODUCT, *operands), in_int32)


def _centred(g: Builder, x: Value, zero: Value | None) -> Value:
    wide = g.Cast(x, to=INT32)
    return g.Sub(wide, g.Cast(zero, to=INT32)) if zero else wide


def _fed_facts(node: Node) -> Fact:
    x, weights = node.inputs[:2]
    dtype = FLOAT32 if node.input(4) else INT32
    if not (settings := node.attrs["window"]):
        return Fact(dtype, product_facts(node).shape)
    rank = node.attrs["rank"]
    filters, *taps, _ = weights.shape or [None] * (rank + 2)
    sizes: list[Dim | None] = [None] * (rank + 1)
    if all(isinstance(size, int) for size in taps):
        *sizes, _ = output_shape(Window(rank, taps, *settings[1:]), x)
    return Fact(dtype, [*sizes, filters])


@operator(domain=INTERNAL, facts=_fed_facts)
def fed_integer_product(
    x: Value,
    weights: Value,
    x_zero_point: Value | None = None,
    weight_zero_points: Value | None = None,
    scale: Value | None = None,
    *,
    window: WindowSettings | None = None,
    rank: int = 0,
    group: int = 1,
) -> Recipe:
    """As IntegerProduct, for any operands. A convolution's weights have their channels last."""
    return kernels.FedIntegerGemm(window and kernels.Window(rank, *window), group)


def scaled_fed_product(g: Builder, operands: Sequence[Value | None], scale: Any) -> Value:
    """MatMulInteger times a scale, as float32. Sums too long for int32 are made as floats."""

    def in_floats(
        g: Builder, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None, scale: Value
    ) -> Value:
        one = np.float32(1)
        sums = g.MatMul(g.DequantizeLinear(a, one, a_zero), g.DequantizeLinear(b, one, b_zero))
        return g.Mul(sums, g.Reshape(scale, []))

    return g.guard(g.op(FED_PRODUCT, *[*operands, None, None][:4], scale), in_floats)


@composite("MatMulInteger16", domain=MICROSOFT)
def mat_mul_integer16(g: Builder, A: Value, B: Value) -> Value:
    return g.MatMul(g.Cast(A, to=INT32), g.Cast(B, to=INT32))


@composite(since=10)
def conv_integer(
    g: Builder,
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    attrs = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    attrs["kernel_shape"] = kernel_shape
    rank = spatial_rank_of(w, x, **attrs)
    if rank > 0 and can_pack(w, w_zero_point, 0):
        x, window = channels_last(g, x, rank), window_settings(w, attrs)
        y = g.op(PRODUCT, x, w, x_zero_point, w_zero_point, window=window, group=group)
        return channels_first(g, y, rank)
    if rank < 1:
        raise InvalidGraph("the input and the weights need a rank of at least 3")
    window = (kernel_shape, strides, dilations, pads, auto_pad)
    w = g.Transpose(w, perm=(0, *range(2, rank + 2), 1))
    operands = channels_last(g, x, rank), w, x_zero_point, w_zero_point
    y = g.op(FED_PRODUCT, *operands, window=window, rank=rank, group=group)
    return channels_first(g, y, rank)
