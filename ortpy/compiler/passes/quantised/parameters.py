"""Reading the scales and zero points of QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT8, UINT8, numpy_type
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.quantised.quantise import BYTES, QuantParams

# The kernels divide one scale by another. Within these bounds, the ratio fits float32.
LEAST_SCALE, GREATEST_SCALE = 1e-15, 1e15


def params_of(node: Node | None) -> QuantParams | None:
    """For a conversion between float32 and 8 bits with one constant scale and zero point."""
    if node is None:
        return None
    real, quantised = node.inputs[0], node.output
    if node.op == "DequantizeLinear":
        real, quantised = quantised, real
    scale, zero = node.inputs[1], node.input(2)
    if quantised.dtype not in BYTES or (zero and zero.dtype != quantised.dtype):
        return None
    if not real.dtype == scale.dtype == (node.attrs.get("precision") or FLOAT32) == FLOAT32:
        return None
    step, origin = scale.scalar(), zero.scalar() if zero else 0
    if step is None or origin is None or not LEAST_SCALE <= step <= GREATEST_SCALE:
        return None
    low = -128 if quantised.dtype == INT8 else 0
    return QuantParams(quantised.dtype, step, origin, low, low + 255)


def dequantised(value: Value | None) -> tuple[Any, QuantParams] | None:
    """The 8-bit tensor that a value is made from, and its parameters."""
    node = value.made_by("DequantizeLinear") if value else None
    return (node.inputs[0], params) if node and (params := params_of(node)) else None


def with_other_sign(params: QuantParams) -> QuantParams:
    """The same real numbers, as uint8 in place of int8 or the reverse."""
    dtype, shift = (UINT8, 128) if params.dtype == INT8 else (INT8, -128)
    return QuantParams(
        dtype, params.scale, params.zero + shift, params.low + shift, params.high + shift
    )


def factors(params: QuantParams) -> tuple[Any, Any]:
    return np.float32(params.scale), np.array(params.zero, numpy_type(params.dtype))


def dequantise(g: Builder, quantised: Value, params: QuantParams) -> Value:
    return g.DequantizeLinear(quantised, *factors(params))


def quantise(g: Builder, x: Value, params: QuantParams) -> Value:
    if params.high - params.low < 255:
        x = g.Clip(
            x, *((quant - params.zero) * params.scale for quant in (params.low, params.high))
        )
    return g.QuantizeLinear(x, *factors(params))
