"""Operators that carry their operands' scales and zero points.

Each is written as the float operator between DequantizeLinear and QuantizeLinear, or around
MatMulInteger: the two forms that the quantisation pass turns into integer kernels.
"""

from __future__ import annotations

from typing import Any

from ortpy._kernels.dtypes import FLOAT32, INT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.registry import MICROSOFT, composite
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.attention.contrib import attend_packed
from ortpy.compiler.ops.nn import window
from ortpy.compiler.ops.quantised.integer import MAX_INT32_DEPTH
from ortpy.compiler.ops.quantised.quantise import is_single
from ortpy.errors import InvalidGraph
from ortpy.errors import NotImplemented as Unsupported


def _float(g: Builder, x: Value) -> Value:
    return x if x.dtype == FLOAT32 else g.Cast(x, to=FLOAT32)


def _ranked(g: Builder, factor: Value) -> Value:
    return g.Reshape(factor, [-1]) if factor.rank is None else factor


def _real(g: Builder, x: Value, scale: Value, zero: Value | None, axis: int = 0) -> Value:
    scale = _float(g, scale)
    if is_single(scale) and is_single(zero):
        return g.DequantizeLinear(x, scale, zero)
    if axis >= 0 or (axis == -2 and rank_of(scale, range(5)) < 2):  # only products allow more
        scale, zero = _ranked(g, scale), zero and _ranked(g, zero)
    if scale.rank in (0, 1) and (zero is None or zero.rank in (0, 1)):
        if zero is not None and zero.shape != scale.shape:
            zero = g.Expand(zero, g.Shape(scale))
            scale = g.Expand(scale, g.Shape(zero))
        return g.DequantizeLinear(x, scale, zero, axis=axis)
    return g.Mul(g.Sub(_float(g, x), _float(g, zero)) if zero else _float(g, x), scale)


def _centred(g: Builder, x: Value, zero: Value | None, axis: int) -> Value:
    return _real(g, x, g.constant(1), zero, axis)


def _quantised(g: Builder, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    dtype = (zero or like).dtype
    return g.QuantizeLinear(y, _float(g, scale), zero, output_dtype=dtype)


def _real_bias(g: Builder, bias: Value, x_scale: Value, w_scale: Value) -> Value:
    if bias.dtype != INT32:
        raise InvalidGraph("the bias must be int32")
    return g.Mul(_float(g, bias), g.Mul(_float(g, x_scale), _float(g, w_scale)))


def _to_standard(g: Builder, x: Value, channels_last: int) -> Value:
    return window.channels_first(g, x, window.spatial_rank_of(x)) if channels_last else x


def _from_standard(g: Builder, y: Value, channels_last: int) -> Value:
    return window.channels_last(g, y, window.spatial_rank_of(y)) if channels_last else y


@composite(since=10)
def q_linear_mat_mul(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    y = g.MatMul(_real(g, a, a_scale, a_zero_point, -2), _real(g, b, b_scale, b_zero_point, -1))
    return g.QuantizeLinear(y, _float(g, y_scale), y_zero_point, axis=-2)


@composite(since=10)
def q_linear_conv(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    B: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    y = g.Conv(
        _real(g, x, x_scale, x_zero_point, 1),
        _real(g, w, w_scale, w_zero_point, 0),
        B and _real_bias(g, B, x_scale, w_scale),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _quantised(g, y, y_scale, y_zero_point, x)


@composite("QLinearConv", domain=MICROSOFT)
def contrib_conv(
    g: Builder, x: Value, *rest: Value | None, channels_last: int = 0, **attrs: Any
) -> Value:
    y = g.QLinearConv(_to_standard(g, x, channels_last), *rest, **attrs)
    return _from_standard(g, y, channels_last)


@composite(domain=MICROSOFT)
def q_gemm(
    g: Builder,
    A: Value,
    a_scale: Value,
    a_zero_point: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: Value,
    C: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = _real(g, A, a_scale, a_zero_point), _real(g, B, b_scale, b_zero_point, int(not transB))
    c = C and _real_bias(g, C, a_scale, b_scale)
    y = g.Gemm(a, b, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _quantised(g, y, y_scale, y_zero_point, A) if y_scale and y_zero_point else y


def _register_binary(op: str) -> None:
    @composite(f"QLinear{op}", domain=MICROSOFT)
    def binary(
        g: Builder,
        A: Value,
        A_scale: Value,
        A_zero_point: Value | None = None,
        B: Value | None = None,
        B_scale: Value | None = None,
        B_zero_point: Value | None = None,
        C_scale: Value | None = None,
        C_zero_point: Value | None = None,
    ) -> Value:
        if B is None or B_scale is None or C_scale is None:
            raise InvalidGraph("only the zero points may be omitted")
        y = g.op(op, _real(g, A, A_scale, A_zero_point), _real(g, B, B_scale, B_zero_point))
        return _quantised(g, y, C_scale, C_zero_point, A)


def _softmax(g: Builder, x: Value, *, opset: int, axis: int = -1) -> Value:
    if opset >= 13:
        return g.Softmax(x, axis=axis)
    return g.Reshape(g.Softmax(g.Flatten(x, axis=axis), axis=1), g.Shape(x), allowzero=1)


def _register_unary(op: str) -> None:
    @composite(f"QLinear{op}", domain=MICROSOFT)
    def unary(
        g: Builder,
        X: Value,
        X_scale: Value,
        X_zero_point: Value | None = None,
        Y_scale: Value | None = None,
        Y_zero_point: Value | None = None,
        *,
        channels_last: int = 0,
        **attrs: Any,
    ) -> Value:
        if Y_scale is None:
            raise InvalidGraph("only the zero points may be omitted")
        x = _real(g, _to_standard(g, X, channels_last), X_scale, X_zero_point)
        if op == "Softmax":
            y = _softmax(g, x, **attrs)
        else:
            y = g.op(op, x, attrs.pop("axes", None), **attrs)
        return _from_standard(g, _quantised(g, y, Y_scale, Y_zero_point, X), channels_last)


for _op in ("Add", "Mul"):
    _register_binary(_op)
for _op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    _register_unary(_op)


@composite(domain=MICROSOFT)
def q_linear_concat(
    g: Builder, Y_scale: Value, Y_zero_point: Value, *inputs: Value, axis: int
) -> Value:
    if not inputs or len(inputs) % 3:
        raise InvalidGraph("each input must be followed by its scale and its zero point")
    parts = [
        _real(g, *triple) for triple in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    ]
    return _quantised(g, g.Concat(*parts, axis=axis), Y_scale, Y_zero_point, inputs[0])


@composite(domain=MICROSOFT)
def q_linear_where(
    g: Builder,
    condition: Value,
    X: Value,
    x_scale: Value,
    x_zero_point: Value,
    Y: Value,
    y_scale: Value,
    y_zero_point: Value,
    z_scale: Value,
    z_zero_point: Value,
) -> Value:
    x, y = _real(g, X, x_scale, x_zero_point), _real(g, Y, y_scale, y_zero_point)
    return _quantised(g, g.Where(condition, x, y), z_scale, z_zero_point, X)


@composite(domain=MICROSOFT)
def mat_mul_integer_to_float(
    g: Builder,
    A: Value,
    B: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    depths = (A.shape or ())[-1:] + (B.shape or ())[-2:-1]
    if any(isinstance(depth, int) and depth > MAX_INT32_DEPTH for depth in depths):
        a, b = _centred(g, A, a_zero_point, -2), _centred(g, B, b_zero_point, -1)
        sums = g.MatMul(a, b)
    else:
        sums = g.Cast(g.MatMulInteger(A, B, a_zero_point, b_zero_point), to=FLOAT32)
    y = g.Mul(sums, g.Mul(_float(g, a_scale), _float(g, b_scale)))
    y = g.Add(y, _float(g, bias)) if bias else y
    return y if a_scale.dtype == FLOAT32 else g.Cast(y, to=a_scale.dtype)


@composite(domain=MICROSOFT)
def dynamic_quantize_mat_mul(
    g: Builder,
    A: Value,
    B: Value,
    b_scale: Value,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero_point = g.several("DynamicQuantizeLinear", 3, A)
    return mat_mul_integer_to_float(g, a, B, a_scale, b_scale, a_zero_point, b_zero_point, bias)


@composite(domain=MICROSOFT)
def q_embed_layer_normalization(
    g: Builder, *inputs: Value | None, node: Node, **attrs: Any
) -> list[Value]:
    if len(inputs) != 18:
        raise InvalidGraph(f"it has {len(inputs)} inputs, but takes 18")
    triples = zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
    tables = [x and g.DequantizeLinear(x, scale, zero) for x, scale, zero in triples]
    op = f"{MICROSOFT}.EmbedLayerNormalization"
    return g.several(op, len(node.outputs), *inputs[:2], *tables, inputs[7], **attrs)


@composite(domain=MICROSOFT)
def q_attention(
    g: Builder,
    input: Value,
    weight: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float | None = None,
    unidirectional: int = 0,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("do_rotary and past_present_share_buffer are not supported")
    qkv = mat_mul_integer_to_float(
        g, input, weight, input_scale, weight_scale, input_zero_point, weight_zero_point, bias
    )
    return attend_packed(
        g,
        qkv,
        (),
        mask_index,
        past,
        None,
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )
