"""MatMulBnb4: weights of 4 bits that pick among 16 uneven levels, as bitsandbytes stores them."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT64, UINT8
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, Lowered, composite, operator
from ortpy.compiler.ops.quantised.n_bits import MAX_BLOCK
from ortpy.errors import InvalidGraph

FP4_SIZES = tuple(n / 12 for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
# Quantiles of the normal distribution, scaled to end at -1 and 1.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
LEVELS = (*FP4_SIZES, *(-size for size in FP4_SIZES)), NF4


@composite("MatMulBnb4", domain=MICROSOFT)
def mat_mul_bnb4(
    g: Builder,
    A: Value,
    B: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """B is an [N, K] matrix, flattened, with the earlier value in each byte's high half."""
    if quant_type not in (0, 1) or min(K, N) <= 0 or B.dtype != UINT8:
        raise InvalidGraph("quant_type must be 0 or 1, K and N positive, and B uint8")
    if not 16 <= block_size <= MAX_BLOCK or block_size & block_size - 1:
        raise InvalidGraph(f"block_size must be a power of 2 from 16 to {MAX_BLOCK}: {block_size}")
    sizes = {"B": (B, -(-N * K // 2)), "absmax": (absmax, -(-N * K // block_size))}
    for name, (value, size) in sizes.items():
        if value.constant and value.constant.size != size:
            raise InvalidGraph(f"{name} must have {size} elements, not {value.constant.size}")
    x = A if A.dtype == FLOAT32 else g.Cast(A, to=FLOAT32)
    if B.constant and absmax.constant and transB and K % 16 == 0:
        y = g.op(
            f"{INTERNAL}.LevelsProduct",
            x,
            B,
            absmax,
            depth=K,
            columns=N,
            block=block_size,
            levels=LEVELS[quant_type],
        )
    else:
        codes = g.Reshape(B, [sizes["B"][1], 1])
        codes = g.Concat(g.BitShift(codes, 4, direction="RIGHT"), g.BitwiseAnd(codes, 15), axis=1)
        values = g.Gather(
            np.array(LEVELS[quant_type], np.float32), g.Cast(g.Reshape(codes, [-1]), to=INT64)
        )
        scales = g.Expand(
            g.Reshape(g.Cast(absmax, to=FLOAT32), [sizes["absmax"][1], 1]), [1, block_size]
        )
        factors = (g.Slice(g.Reshape(part, [-1]), [0], [N * K]) for part in (values, scales))
        matrix = g.Reshape(g.Mul(*factors), [N, K])
        y = g.MatMul(x, g.Transpose(matrix, perm=[1, 0]) if transB else matrix)
    return y if A.dtype == FLOAT32 else g.Cast(y, to=A.dtype)


def _product_facts(node: Node) -> Fact:
    shape = node.inputs[0].shape
    return Fact(FLOAT32, [*shape[:-1], node.attrs["columns"]] if shape else None)


@operator(domain=INTERNAL, facts=_product_facts, takes_epilogue=True, keeps_halves=True)
def levels_product(
    A: Value,
    B: Value,
    absmax: Value,
    *,
    depth: int,
    columns: int,
    block: int,
    levels: tuple[float, ...],
) -> Lowered:
    """Blocks may span columns, so they are cut into parts that do not, which repeat the scale."""
    codes, scales = B.constant, absmax.constant
    assert codes is not None and scales is not None
    part = min(block, depth & -depth)
    shape = columns, depth // part
    weights = kernels.NBitsWeights(
        codes.derive(lambda x: (x >> 4 | x << 4).reshape(*shape, -1), (*shape, part // 2)),
        scales.derive(
            lambda x: np.float32(x).repeat(block // part)[: shape[0] * shape[1]].reshape(shape),
            shape,
            FLOAT32,
        ),
        *(None, 4, depth, levels),
    )
    shared = codes.shared((scales, shape, block, levels), lambda: weights)
    return Lowered(kernels.NBitsGemm(shared, None, False), [A])
