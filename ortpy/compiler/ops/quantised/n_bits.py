"""Weights of a few bits, with a scale for each block of them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ortpy._kernels.dtypes import FLOAT16, FLOAT32, INT4, UINT4, UINT8
from ortpy._kernels.gemm.n_bits_gemm import integer_block
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, Lowered, composite, operator
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.errors import NotImplemented as Unsupported
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

INT8_ACCURACY = 4  # the accuracy_level that allows quantising the activations
MAX_BLOCK = 1 << 16


class Packing(NamedTuple):
    depth: int
    columns: int
    bits: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    @property
    def stored_bits(self) -> int:
        return 4 if self.bits <= 4 else 8

    def per_block(self, array: Array, role: str, *rest: int) -> Array:
        shape = (self.columns, self.blocks, *rest)
        if array.size != np.prod(shape):
            raise InvalidArgument(f"{role} must have shape {list(shape)}, not {list(array.shape)}")
        return array.reshape(shape)

    def quantised(self, packed: Array) -> Array:
        if packed.dtype != np.uint8:
            raise InvalidArgument(f"B must be uint8, not {packed.dtype}")
        return self.per_block(packed, "B", self.block * self.bits // 8)

    def zeros(self, given: Array | None) -> Array:
        if given is None:
            return np.full((self.columns, self.blocks), 1 << self.bits - 1, np.float32)
        if given.dtype == np.uint8:
            if given.size != (size := self.columns * -(-self.blocks * self.bits // 8)):
                raise InvalidArgument(f"zero_points must have {size} bytes, not {given.size}")
            given = unpack(given.reshape(self.columns, -1), self.bits)[:, : self.blocks]
        return self.per_block(given, "zero_points").astype(np.float32)


def unpack(packed: Array, bits: int) -> Array:
    """The fields along the last axis, lowest bits first, with a byte each."""
    *outer, size = packed.shape
    count = size * 8 // bits
    fields: Array
    if 8 % bits == 0:
        fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    else:
        stream = np.unpackbits(packed, -1, count * bits, "little")
        fields = np.packbits(stream.reshape(*outer, count, bits), -1, "little")
    return fields.reshape(*outer, count)


def pack_nibbles(quantised: Array) -> Array:
    packed: Array = quantised[..., ::2] | quantised[..., 1::2] << 4
    return packed


@composite("MatMulNBits", domain=MICROSOFT)
def mat_mul_n_bits(
    g: Builder,
    A: Value,
    B: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise Unsupported("the weights are laid out for a GPU (weight_prepacked)")
    if not 2 <= bits <= 8 or min(K, N) < 0:
        raise InvalidGraph(f"bits must be 2 to 8 and K and N not negative: {bits}, {K} and {N}")
    if not 16 <= block_size <= MAX_BLOCK or block_size & block_size - 1:
        raise InvalidGraph(f"block_size must be a power of 2 from 16 to {MAX_BLOCK}: {block_size}")
    packing = Packing(K, N, bits, block_size)
    x = A if A.dtype == FLOAT32 else g.Cast(A, to=FLOAT32)
    if g_idx and g_idx.constant and g_idx.constant.size >= K:
        groups = g_idx.constant.array().ravel()
        g_idx = None if (groups == np.arange(groups.size) // block_size).all() else g_idx
    are_constant = all(value is None or value.constant for value in (B, scales, zero_points))
    if g_idx or not are_constant or not (B.constant and B.constant.size):
        y = g.MatMul(
            x, g.op("ortpy.DequantiseNBits", B, scales, zero_points, g_idx, packing=packing)
        )
    else:
        block = integer_block(packing.stored_bits, block_size)
        block = block if accuracy_level == INT8_ACCURACY else 0
        if block:
            x = g.op("ortpy.QuantiseForNBits", x, depth=K, block=block, bits=packing.stored_bits)
        fused_bias, bias = (bias, None) if bias and bias.constant else (None, bias)
        operands = x, B, scales, zero_points, fused_bias
        y = g.op("ortpy.NBitsProduct", *operands, packing=packing, x_block=block)
    y = g.Add(y, g.Cast(bias, to=FLOAT32)) if bias else y
    return y if A.dtype == FLOAT32 else g.Cast(y, to=A.dtype)


def _with_last(node: Node, dtype: int, last: Dim | None) -> Fact:
    shape = node.inputs[0].shape
    return Fact(dtype, [*shape[:-1], last] if shape else None)


@operator(domain=INTERNAL, facts=lambda node: _with_last(node, UINT8, None))
def quantise_for_n_bits(A: Value, *, depth: int, block: int, bits: int) -> Recipe:
    """A step of its own, so that products with the same input share it."""
    return kernels.QuantiseForNBits(depth, block, bits)


@operator(
    domain=INTERNAL,
    facts=lambda node: _with_last(node, FLOAT32, node.attrs["packing"].columns),
    takes_epilogue=True,
    keeps_halves=True,
)
def n_bits_product(
    A: Value,
    B: Value,
    scales: Value,
    zero_points: Value | None = None,
    bias: Value | None = None,
    *,
    packing: Packing,
    x_block: int,
) -> Lowered:
    """With `x_block`, A comes from QuantiseForNBits. All other inputs are constants."""
    assert B.constant is not None
    given = B.constant, scales.constant, zero_points and zero_points.constant
    weights = B.constant.shared((given, packing, x_block), partial(_pack, packing, x_block, *given))
    shifts = None if bias is None else bias.array()
    return Lowered(kernels.NBitsGemm(weights, shifts, bool(x_block)), [A])


def _pack(packing: Packing, x_block: int, b: Constant, scale: Any, zero: Any) -> Recipe:
    """Blocks that are longer than the activations' are cut into parts, which repeat the factors."""
    bits, block = packing.stored_bits, min(x_block or packing.block, packing.block)
    shape = packing.columns, -(-packing.depth // block)

    def quantised(array: Array) -> Array:
        array = packing.quantised(array)
        if bits != packing.bits:
            array = unpack(array, packing.bits)
            array = pack_nibbles(array) if bits == 4 else array
        return array.reshape(packing.columns, -1, block * bits // 8)[:, : shape[1]]

    def factors(read: Callable[[], Array]) -> Constant:
        parts = packing.block // block
        return Constant(FLOAT32, shape, lambda: read().repeat(parts, 1)[:, : shape[1]])

    has_zeros = zero or bits != packing.bits
    return kernels.NBitsWeights(
        b.derive(quantised, (*shape, block * bits // 8)),
        factors(lambda: packing.per_block(scale.array(), "scales").astype(np.float32)),
        factors(lambda: packing.zeros(zero and zero.array())) if has_zeros else None,
        bits,
        packing.depth,
    )


@operator(
    domain=INTERNAL, facts=lambda node: Fact(FLOAT32, node.attrs["packing"][:2]), keeps_halves=True
)
def dequantise_n_bits(
    B: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    *,
    packing: Packing,
) -> Recipe:
    return kernels.NumpyKernel(partial(_expand, packing))


def _expand(
    packing: Packing,
    b: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
) -> Array:
    depth, columns = packing.depth, packing.columns
    if not b.size:  # stands for a projection that was left out
        return np.zeros((depth, columns), np.float32)
    quantised = unpack(packing.quantised(b), packing.bits).reshape(columns, -1)[:, :depth]
    groups = np.arange(depth) // packing.block if groups is None else groups.ravel()[:depth]
    if len(groups) < depth or groups.min() < 0 or groups.max() >= packing.blocks:
        raise InvalidArgument(f"g_idx must be {depth} numbers from 0 to {packing.blocks - 1}")
    scales = packing.per_block(scales, "scales").astype(np.float32)
    return np.ascontiguousarray(
        ((quantised - packing.zeros(zeros)[:, groups]) * scales[:, groups]).T
    )


def _gathered_facts(node: Node) -> Fact:
    data, indices, scales = node.inputs[:3]
    if data.shape is None or indices.shape is None:
        return Fact(scales.dtype)
    shape: list[Dim | None] = list(data.shape)
    if data.dtype == UINT8 and node.attrs["bits"] in (2, 4):
        shape[-1] = shape[-1] * 8 // node.attrs["bits"] if isinstance(shape[-1], int) else None
    axis = node.attrs["gather_axis"] % len(shape)
    return Fact(scales.dtype, [*shape[:axis], *indices.shape, *shape[axis + 1 :]])


@operator(domain=MICROSOFT, facts=_gathered_facts, keeps_halves=True)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Recipe:
    if block_size < 0 or (data.dtype == UINT8 and bits not in (2, 4, 8)):
        raise InvalidGraph(f"{bits} bits in blocks of {block_size} are not a valid format")
    is_table = data.rank == 2 and gather_axis in (0, -2) and quantize_axis in (1, -1)
    has_integers = data.dtype in (UINT8, INT4, UINT4) and scales.dtype in (FLOAT32, FLOAT16)
    if is_table and has_integers and block_size:
        return kernels.GatherQuantisedRows(bits if data.dtype == UINT8 else 4, block_size)
    return kernels.NumpyKernel(
        partial(_gather_blocks, bits, block_size, gather_axis, quantize_axis)
    )


def _gather_blocks(
    bits: int,
    block: int,
    axis: int,
    block_axis: int,
    data: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
) -> Array:
    if not all(-data.ndim <= a < data.ndim for a in (axis, block_axis)) or scales.ndim != data.ndim:
        raise InvalidArgument(f"the axes or the scales do not fit data of rank {data.ndim}")
    axis, block_axis, is_packed = axis % data.ndim, block_axis % data.ndim, data.dtype == np.uint8
    if is_packed and bits < 8 and axis == data.ndim - 1:
        raise InvalidArgument("cannot gather along the axis in which values are packed")
    length = data.shape[axis]
    wanted = indices.ravel().astype(np.int64)
    is_valid = (-length <= wanted) & (wanted < length)
    wanted = np.where(is_valid, wanted % max(length, 1), 0)
    quantised = unpack(data.take(wanted, axis), bits) if is_packed else data.take(wanted, axis)
    extent = length if axis == block_axis else quantised.shape[block_axis]
    block = block or max(extent, 1)
    if scales.shape[block_axis] != -(-extent // block) or (
        axis != block_axis and scales.shape[axis] not in (1, length)
    ):
        raise InvalidArgument(f"scales of shape {list(scales.shape)} do not fit the data")

    def for_each_value(factors: Array, packed: bool) -> Array:
        if factors.shape[axis] > 1:
            factors = factors.take(wanted // block if axis == block_axis else wanted, axis)
        if packed and bits < 8:
            factors = unpack(factors, bits)[..., : scales.shape[-1]]
        if axis != block_axis:
            factors = factors.take(np.arange(extent) // block, block_axis)
        return factors.astype(np.float32)

    y = quantised.astype(np.float32)
    if zeros is not None:
        y -= for_each_value(zeros, is_packed)
    elif is_packed:
        y -= 1 << bits - 1
    y *= for_each_value(scales, False)
    y[(slice(None),) * axis + (~is_valid,)] = 0  # as the operator is specified
    shape = (*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :])
    return y.reshape(shape).astype(scales.dtype, copy=False)
