"""DequantizePacked: the block formats of GGUF files.

A decoder takes all blocks at once, as uint8 [blocks, bytes], and gives their float32 values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, FLOATS, name_of, numpy_type
from ortpy.compiler.graph.ir import Fact, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.errors import NotImplemented as Unsupported
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int16
)
TWICE_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int16)


def _number(b: Array, at: int, dtype: str = "<f2") -> Any:
    return b[:, at : at + int(dtype[-1])].copy().view(dtype).astype(np.float32)


def _fields(b: Array, bits: int, span: int) -> Any:
    """Each `span` bytes give the lowest `bits` of every byte, then the next ones, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = b.reshape(len(b), -1, 1, span) >> shifts & (1 << bits) - 1
    return fields.reshape(len(b), -1).astype(np.int16)


def _scaled(scales: Any, quantised: Any, minima: Any = None) -> Any:
    """Each scale covers an equal share of its block's quantised values."""
    values = scales[:, :, None] * quantised.reshape(*scales.shape, -1)
    return values if minima is None else values - minima[:, :, None]


def _five_bits(b: Array) -> Any:
    return _fields(b[:, 4:], 4, 16) | _fields(b[:, :4], 1, 1) << 4


def _q2_k(b: Array) -> Any:
    scales, minima = _number(b, 80) * (b[:, :16] & 15), _number(b, 82) * (b[:, :16] >> 4)
    return _scaled(scales, _fields(b[:, 16:80], 2, 32), minima)


def _q3_k(b: Array) -> Any:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32
    quantised = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    return _scaled(_number(b, 108) * scales, quantised - 4)


def _with_six_bit_factors(b: Array, quantised: Array) -> Any:
    scales = np.hstack([b[:, 4:8] & 63, b[:, 12:16] & 15 | b[:, 4:8] >> 6 << 4])
    minima = np.hstack([b[:, 8:12] & 63, b[:, 12:16] >> 4 | b[:, 8:12] >> 6 << 4])
    return _scaled(_number(b, 0) * scales, quantised, _number(b, 2) * minima)


def _q5_k(b: Array) -> Any:
    return _with_six_bit_factors(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


def _q6_k(b: Array) -> Any:
    quantised = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return _scaled(_number(b, 208) * b[:, 192:208].view(np.int8), quantised - 32)


def _iq4_xs(b: Array) -> Any:
    scales = (_fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4) - 32
    return _scaled(_number(b, 0) * scales, NONLINEAR[_fields(b[:, 8:], 4, 16)])


def _tq1_0(b: Array) -> Any:
    """A byte is a fraction of 256, whose ternary digits are the quantised values."""
    spans = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    shifted = np.hstack([span * np.uint8(3**i) for span, digits in spans for i in range(digits)])
    return _number(b, 52) * ((shifted.astype(np.int16) * 3 >> 8) - 1)


def _mxfp4(b: Array) -> Any:
    halved_scales = np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)
    return halved_scales * TWICE_FLOAT4[_fields(b[:, 1:], 4, 16)]


def _nvfp4(b: Array) -> Any:
    exponent, fraction = (b[:, :4] >> 3 & 15).astype(np.int32), b[:, :4] & 7
    significand = np.where(exponent > 0, fraction + 8, fraction) * (b[:, :4] != 127)
    halved_scales = np.ldexp(significand.astype(np.float32), np.maximum(exponent, 1) - 11)
    return _scaled(halved_scales, TWICE_FLOAT4[_fields(b[:, 4:], 4, 8)])


# The values and the bytes in a block, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[Array], Any]]] = {
    "gguf:q1_0": (128, 18, lambda b: _number(b, 0) * (2 * _fields(b[:, 2:], 1, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda b: _number(b, 0) * (_fields(b[:, 2:], 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _number(b, 0) * _fields(b[:, 4:], 4, 16) + _number(b, 2)),
    "gguf:q5_0": (32, 22, lambda b: _number(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _number(b, 0) * _five_bits(b[:, 4:]) + _number(b, 2)),
    "gguf:q8_0": (32, 34, lambda b: _number(b, 0) * b[:, 2:].view(np.int8)),
    "gguf:q8_1": (32, 36, lambda b: _number(b, 0) * b[:, 4:].view(np.int8)),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_factors(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _number(b, 0, "<f4") * b[:, 4:260].view(np.int8)),
    "gguf:iq4_nl": (32, 18, lambda b: _number(b, 0) * NONLINEAR[_fields(b[:, 2:], 4, 16)]),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _number(b, 64) * (_fields(b[:, :64], 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@operator(since=29, facts=lambda node: Fact(node.attrs["output_dtype"], node.attrs["shape"]))
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: int = FLOAT32) -> Recipe:
    if format not in FORMATS:
        raise Unsupported(f"ortpy cannot decode {format!r}; it knows {', '.join(FORMATS)}")
    if output_dtype not in FLOATS:
        raise InvalidGraph(f"output_dtype must be a float type, not {name_of(output_dtype)}")
    if not shape or min(shape) < 0 or shape[-1] % FORMATS[format][0]:
        raise InvalidGraph(f"shape {list(shape)} does not end in blocks of {FORMATS[format][0]}")
    return kernels.NumpyKernel(partial(_decode, format, shape, output_dtype))


def _decode(format: str, shape: Ints, dtype: int, x: Array) -> Any:
    values, size, decoder = FORMATS[format]
    blocks = math.prod(shape) // values
    if x.dtype != np.uint8 or x.shape != (blocks * size,):
        raise InvalidArgument(f"x must be uint8[{blocks * size}] to hold {list(shape)} as {format}")
    y = decoder(x.reshape(blocks, size)) if blocks else np.zeros(0, np.float32)
    return y.reshape(shape).astype(numpy_type(dtype), copy=False)
