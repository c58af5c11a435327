"""Products and convolutions of 8-bit tensors. With constant weights they are native."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.conv.window import Window
from ortpy._kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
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
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

PRODUCT = "ortpy.IntegerProduct"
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
    is_native = B.rank == 2 and can_pack(B, b_zero_point, 1) and is_single(a_zero_point)
    return g.op(PRODUCT if is_native else "ortpy.CentredMatMul", A, B, a_zero_point, b_zero_point)


@operator(domain=INTERNAL, facts=lambda node: Fact(INT32, product_facts(node).shape))
def centred_mat_mul(
    A: Value, B: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Recipe:
    """MatMulInteger in its full generality."""
    return kernels.NumpyKernel(_centred_product)


def _centred_product(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    if a_zero is not None and a_zero.ndim == 1 and a_zero.size > 1:
        a_zero = a_zero[:, None]
    # Doubles hold any such sum exactly, and numpy multiplies them far faster than integers.
    sums = np.asarray(_centred(a, a_zero) @ _centred(b, b_zero))
    return sums.astype(np.int64).astype(np.int32)


def _centred(x: Array, zero: Array | None) -> Array:
    if x.dtype not in (np.uint8, np.int8) or (zero is not None and zero.dtype != x.dtype):
        raise InvalidArgument("an operand and its zero point must both be uint8, or both int8")
    centred = x.astype(np.float64)
    if zero is not None:
        centred -= zero.reshape(()) if zero.size == 1 else zero
    return centred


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

    def centred(operand: Value, zero: Value | None, shape: list[int]) -> Value:
        wide = g.Cast(operand, to=FLOAT64)  # which holds any such sum exactly
        return g.Sub(wide, g.Reshape(g.Cast(zero, to=FLOAT64), shape)) if zero else wide

    x, w = centred(x, x_zero_point, [1]), centred(w, w_zero_point, [-1, *[1] * (rank + 1)])
    return g.Cast(g.Cast(g.Conv(x, w, group=group, **attrs), to=INT64), to=INT32)
