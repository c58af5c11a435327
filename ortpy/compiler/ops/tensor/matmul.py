"""Matrix products."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    INTEGERS,
    UINT32,
    UINT64,
    UNKNOWN,
)
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.facts import broadcast_shapes
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, Lowered, composite, operator
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

INTEGER_BITS = {"int16": 16, "int8": 8}


def result_type(layer: Node) -> int:
    """That of the first input, unless that has been rounded for the layer."""
    return FLOAT32 if layer.attrs.get("precision") == "bfloat16" else layer.inputs[0].dtype


TYPED_PRODUCTS = frozenset({FLOAT64, INT32, INT64, UINT32, UINT64})


def product_facts(node: Node) -> Fact:
    a, b = node.inputs[0].shape, node.inputs[1].shape
    if not a or not b:
        return Fact(result_type(node))
    columns = b[-2:-1] if node.attrs.get("transposes_b") else b[-1:]
    batches = broadcast_shapes(a[:-2], b[:-2]) or []
    return Fact(result_type(node), [*batches, *a[-2:-1], *(columns if len(b) > 1 else ())])


def is_weight_matrix(value: Value) -> bool:
    return value.constant is not None and value.dtype == FLOAT32 and value.rank == 2


def float_weights(
    matrices: Constant | None,
    precision: str = "float32",
    balanced: int = 0,
    taps: int = 1,
    may_narrow: bool = True,
) -> Recipe:
    """`balanced` weights are multiplied by Winograd's inner product."""
    assert matrices is not None
    if precision in INTEGER_BITS:
        return kernels.ScaledWeights(matrices, INTEGER_BITS[precision], taps)
    if precision == "bfloat16":
        pairs = matrices.shared(("pairs", taps), partial(_bfloat16_pairs, matrices, taps))
        return kernels.FloatWeights(pairs, taps, bfloat16=True)
    if balanced:
        return kernels.BalancedWeights(matrices.narrow or matrices, taps)
    return kernels.FloatWeights(matrices.narrow or matrices, taps, may_narrow)


def _bfloat16_pairs(matrices: Constant, taps: int) -> Constant:
    """Two channels to a 32-bit word, as the packer moves them. Rows run over (channel, tap)."""
    from ortpy._kernels.gemm.matmul import bfloat16_bits

    *groups, depth, columns = matrices.shape

    def pair(values: Array) -> Array:
        halves = bfloat16_bits(values).reshape(-1, 2, taps, columns)
        words = np.stack([halves[:, 0], halves[:, 1]], axis=-1)
        return words.view(np.float32).reshape(*groups, depth // 2, columns)

    return matrices.derive(pair, (*groups, depth // 2, columns))


@operator(facts=product_facts)
def mat_mul(a: Value, b: Value) -> Recipe | Lowered:
    if a.dtype in TYPED_PRODUCTS:
        return kernels.TypedMatMul()
    if a.dtype not in (FLOAT32, UNKNOWN):
        return kernels.NumpyKernel(_exact_product)
    return linear(a, b) if is_weight_matrix(b) else kernels.MatMul()


def _exact_product(a: Array, b: Array) -> Any:
    if a.dtype != b.dtype:
        raise TypeError("the operands must have the same type")
    return np.matmul(a, b)


@operator(domain=INTERNAL, facts=product_facts)
def mat_mul_transposed(a: Value, b: Value, *, transposes_b: int = 1) -> Recipe:
    kernel = kernels.TypedMatMul if a.dtype in TYPED_PRODUCTS else kernels.MatMul
    return kernel(transposes_b=bool(transposes_b))


@operator(domain=INTERNAL, facts=product_facts, takes_epilogue=True)
def linear(
    a: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    precision: str = "float32",
    balanced: int = 0,
) -> Lowered:
    """A product with a constant float32 matrix. In bfloat16, `a` must be of that type."""
    packed = float_weights(weights.constant, precision, balanced)
    return Lowered(kernels.Linear(packed), [a] if bias is None else [a, bias])


def joined_facts(node: Node) -> Fact:
    weights, _, first = node.inputs[:3]
    return Fact(FLOAT32, first.shape and [*first.shape[:-1], weights.shape[1]])


@operator(domain=INTERNAL, facts=joined_facts, takes_epilogue=True)
def joined_linear(
    weights: Value,
    bias: Value,
    *parts: Value,
    piece: int,
    precision: str = "float32",
    balanced: int = 0,
) -> Lowered:
    """Linear over the parts side by side, whose widths are multiples of `piece`."""
    packed = float_weights(weights.constant, precision, balanced)
    return Lowered(kernels.JoinedLinear(packed, piece), [bias, *parts])


@operator(domain=INTERNAL, facts=lambda node: Fact(BFLOAT16, node.inputs[0].shape))
def to_bfloat16(x: Value) -> Recipe:
    """Quicker than Cast where the CPU has an instruction, which takes subnormals as zero."""
    return kernels.ToBfloat16()


def swap_last_axes(g: Builder, x: Value) -> Value:
    if x.constant is not None and x.shape is not None and len(x.shape) == 2:
        # A strided view: packing reads it in either order, so no copy is made.
        constant = x.constant
        flipped = constant.shared(
            "flipped", lambda: constant.rearranged(np.transpose, constant.shape[::-1])
        )
        return g.constant(flipped)
    rank = x.rank or 2
    return g.Transpose(x, perm=(*range(rank - 2), rank - 1, rank - 2))


def scaled(g: Builder, x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if x.dtype in INTEGERS and factor != int(factor):
        return g.Cast(g.Mul(g.Cast(x, to=FLOAT64), factor), to=x.dtype)
    return g.Mul(x, factor)


@composite(since=7)
def gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if a.rank == 0 or b.rank not in (2, None):
        raise InvalidGraph(f"A cannot be a scalar and B must be a matrix: ranks {a.rank}, {b.rank}")
    a = swap_last_axes(g, a) if transA and rank_of(a) != 1 else a
    b = swap_last_axes(g, b) if transB else b
    y = scaled(g, g.MatMul(a, b), alpha)
    return y if c is None or beta == 0 else g.Add(y, scaled(g, c, beta))


@composite("Gemm", until=6)
def old_gemm(g: Builder, *inputs: Value, broadcast: int = 0, **attrs: Any) -> Value:
    return g.Gemm(*inputs, **attrs)


@composite(domain=MICROSOFT)
def fused_mat_mul(
    g: Builder,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposes: int, transposes_batch: int) -> Value:
        if transposes_batch and (rank := rank_of(x)) > 2:  # [rows, *batch, columns]
            x = g.Transpose(x, perm=(*range(1, rank - 1), 0, rank - 1))
        return swap_last_axes(g, x) if transposes and rank_of(x) != 1 else x

    a, b = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    return scaled(g, g.MatMul(a, b), alpha)


@composite(domain=MICROSOFT)
def fused_gemm(g: Builder, *inputs: Value | None, activation: str = "", **attrs: Any) -> Value:
    settings = {
        name.removeprefix("activation_"): attrs.pop(name)
        for name in list(attrs)
        if name.startswith("activation_")
    }
    y = g.Gemm(*inputs, **attrs)
    return g.op(activation, y, **settings) if activation else y
