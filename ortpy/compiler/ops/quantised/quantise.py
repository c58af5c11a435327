"""Conversions to and from quantised tensors. Those of float32 and whole bytes are native."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, UINT16, name_of, numpy_type
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import broadcast_shapes
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, composite, operator
from ortpy.compiler.ops.tensor.narrow_casts import convert
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

BYTES = frozenset({UINT8, INT8})
NATIVE = BYTES | {UINT16, INT16}


class QuantParams(NamedTuple):
    """An 8-bit tensor holds q from `low` to `high`, each of which means (q - zero) * scale."""

    dtype: int
    scale: float
    zero: int
    low: int
    high: int


def is_single(value: Value | None) -> bool:
    """Whether a scale or a zero point is known to hold for its whole tensor."""
    return value is None or (value.shape is not None and all(dim == 1 for dim in value.shape))


def _quantised_facts(node: Node) -> Fact:
    zero = node.input(2)
    return Fact(zero.dtype if zero else node.attrs["output_dtype"] or UINT8, node.inputs[0].shape)


@operator(since=10, facts=_quantised_facts, keeps_halves=True)
def quantize_linear(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Recipe:
    dtype = y_zero_point.dtype if y_zero_point else output_dtype or UINT8
    if output_dtype not in (0, dtype):
        raise InvalidGraph(
            f"output_dtype is {name_of(output_dtype)}, but the zero point is {name_of(dtype)}"
        )
    if dtype in NATIVE and x.dtype == y_scale.dtype == (precision or FLOAT32) == FLOAT32:
        return kernels.Convert(dtype, axis, block_size)
    return kernels.NumpyKernel(
        partial(_quantise, dtype, precision, bool(saturate), axis, block_size)
    )


def _dequantised_facts(node: Node) -> Fact:
    return Fact(node.attrs["output_dtype"] or node.inputs[1].dtype, node.inputs[0].shape)


@operator(since=10, facts=_dequantised_facts, keeps_halves=True)
def dequantize_linear(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Recipe:
    if x.dtype in (*NATIVE, INT32) and x_scale.dtype == (output_dtype or FLOAT32) == FLOAT32:
        return kernels.Convert(FLOAT32, axis, block_size)
    return kernels.NumpyKernel(
        partial(_dequantise, output_dtype or x_scale.dtype, axis, block_size)
    )


def _spread(factor: Array, shape: tuple[int, ...], axis: int, block: int) -> Array:
    """Scales or zero points in a form that broadcasts against their tensor."""
    if factor.size == 1:
        return factor.reshape(())
    axis = 0 if len(shape) == 1 else axis
    if not -len(shape) <= axis < len(shape):
        raise InvalidArgument(f"axis {axis} is out of range for rank {len(shape)}")
    axis %= len(shape)
    length = shape[axis]
    wanted = (*shape[:axis], -(-length // block), *shape[axis + 1 :]) if block > 0 else (length,)
    if factor.shape != wanted:
        raise InvalidArgument(
            f"the scale and the zero point must have shape {list(wanted)} for axis {axis} and "
            f"block_size {block}, not {list(factor.shape)}"
        )
    if block > 0:
        return factor.take(np.arange(length) // block, axis)
    return factor.reshape(length, *[1] * (len(shape) - axis - 1))


def _quantise(
    dtype: int,
    precision: int,
    saturate: bool,
    axis: int,
    block: int,
    x: Array,
    scale: Array,
    zero: Array | None = None,
) -> Array:
    scale = _spread(scale, x.shape, axis, block)
    if precision:
        x, scale = x.astype(numpy_type(precision)), scale.astype(numpy_type(precision))
    elif x.dtype != scale.dtype:
        wide = np.float64 if "int32" in (x.dtype.name, scale.dtype.name) else np.float32
        x, scale = x.astype(wide), scale.astype(wide)
    ratio = np.asarray(x / scale)
    ratio = ratio if ratio.dtype == np.float64 else ratio.astype(np.float32)
    shift = 0 if zero is None else _spread(zero, x.shape, axis, block).astype(np.float32)
    if "float" in name_of(dtype):
        return convert(np.asarray(ratio if zero is None else ratio + shift), dtype, saturate, "up")
    bits = int(name_of(dtype).rpartition("int")[2])
    low = 0 if name_of(dtype).startswith("u") else -(1 << bits - 1)
    quantised = np.fmax(np.rint(ratio) + shift, low).astype(np.float64 if bits > 16 else np.float32)
    quantised = np.minimum(quantised, low + (1 << bits) - 1).astype(np.int32)
    return np.asarray(quantised).astype(numpy_type(dtype))


def _dequantise(
    dtype: int, axis: int, block: int, x: Array, scale: Array, zero: Array | None = None
) -> Array:
    exact = np.int64 if x.dtype.itemsize > 2 else np.float32
    quantised: Array = x.astype(exact)
    if zero is not None:
        if zero.dtype != x.dtype:
            raise InvalidArgument(f"the zero point is {zero.dtype}, but x is {x.dtype}")
        quantised -= _spread(zero, x.shape, axis, block).astype(exact)
    scale = _spread(scale, x.shape, axis, block).astype(np.float32)
    return np.asarray(quantised.astype(np.float32) * scale).astype(numpy_type(dtype), copy=False)


@composite("QuantizeLinear", domain=MICROSOFT)
def contrib_quantize_linear(g: Builder, *inputs: Value | None, axis: int = 1) -> Value:
    return g.QuantizeLinear(*inputs, axis=axis)


@composite("DequantizeLinear", domain=MICROSOFT)
def contrib_dequantize_linear(g: Builder, *inputs: Value | None, axis: int = 1) -> Value:
    return g.DequantizeLinear(*inputs, axis=axis)


def _dynamic_facts(node: Node) -> list[Fact]:
    return [Fact(UINT8, node.inputs[0].shape), Fact(FLOAT32, ()), Fact(UINT8, ())]


@operator(since=11, facts=_dynamic_facts)
def dynamic_quantize_linear(x: Value) -> Recipe:
    return kernels.DynamicQuantize()


def _sum_facts(node: Node) -> Fact:
    shape = broadcast_shapes(*(value.shape for value in node.inputs))
    return Fact(node.attrs["output"].dtype, shape)


@operator(domain=INTERNAL, facts=_sum_facts)
def quantised_add(
    a: Value, b: Value, *, a_params: QuantParams, b_params: QuantParams, output: QuantParams
) -> Recipe:
    return kernels.QuantisedAdd(a_params, b_params, output)


@operator(domain=INTERNAL, facts=lambda node: Fact(node.inputs[1].dtype, node.inputs[0].shape))
def look_up_bytes(x: Value, table: Value) -> Recipe:
    return kernels.Lookup()
