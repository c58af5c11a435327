"""The steps of a mixture of experts: grouping, a product with each expert's matrix, and mixing.

A stack of constant matrices becomes one packed product for each expert, of the same kinds that
MatMul and MatMulNBits use. Weights that are fed are multiplied in numpy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT64, UINT8
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import INTERNAL, Lowered, operator
from ortpy.compiler.ops.quantised.n_bits import Packing, n_bits_product, unpack
from ortpy.compiler.ops.tensor.matmul import float_weights
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

BLOCKS = (128, 64, 32, 16)  # for weights with one scale a column: the first that divides the depth


class Part(NamedTuple):
    """Which of a matrix's output columns to take: all, or one of two that are fused."""

    which: int = 0
    ways: int = 1
    is_interleaved: bool = False

    def of(self, columns: int) -> slice:
        if self.is_interleaved:
            return slice(self.which, None, self.ways)
        return slice(self.which * columns // self.ways, (self.which + 1) * columns // self.ways)


def _grouping_facts(node: Node) -> list[Fact]:
    return [*[Fact(INT64, [None])] * 3, Fact(INT64, node.inputs[0].shape)]


@operator(domain=INTERNAL, facts=_grouping_facts)
def group_by_expert(choices: Value, router_probs: Value) -> Recipe:
    return kernels.GroupByExpert()


@operator(domain=INTERNAL, facts=lambda node: Fact(FLOAT32, [None, None]))
def mix_experts(results: Value, rows: Value, routing_weights: Value) -> Recipe:
    return kernels.MixExperts()


def packed_block(weights: Value, scales: Value, zeros: Value | None, bits: int, depth: int) -> int:
    """The block in which quantised weights can stay packed, or 0."""
    if not weights.constant or not scales.constant or (zeros and not zeros.constant):
        return 0
    shape = scales.constant.shape
    if len(shape) not in (2, 3) or not scales.constant.size or weights.dtype != UINT8:
        return 0
    if weights.constant.size * 8 != shape[0] * shape[1] * depth * bits or not depth:
        return 0
    block, rest = divmod(depth, shape[2] if len(shape) == 3 else 1)
    return 0 if rest else next((size for size in BLOCKS if block % size == 0), 0)


def _product_facts(node: Node) -> Fact:
    rows, _, weights = node.inputs[:3]
    depth, bits, columns = node.attrs["depth"], node.attrs["bits"], None
    if depth and weights.constant and weights.constant.size:
        values = weights.constant.size * 8 // (bits or 8) // weights.constant.shape[0]
        columns = values // depth // node.attrs["part"].ways
    return Fact(FLOAT32, [rows.shape[0] if rows.shape else None, columns])


@operator(domain=INTERNAL, facts=_product_facts, keeps_halves=True)
def expert_product(
    rows: Value,
    ends: Value,
    weights: Value,
    scales: Value | None = None,
    zero_points: Value | None = None,
    *,
    part: Part,
    depth: int,
    bits: int,
    x_block: int,
) -> Recipe | Lowered:
    """`weights` holds [experts, columns, depth]; `depth` is 0 if it is not known yet.

    `bits` is 0 for floats. With `x_block`, the rows come from QuantiseForNBits.
    """
    if scales and (block := packed_block(weights, scales, zero_points, bits, depth)):
        products, columns = _quantised_products(
            [x.constant if x else None for x in (weights, scales, zero_points)],
            part,
            depth,
            bits,
            block,
            x_block,
        )
    elif not scales and (stack := weights.constant) and _holds_matrices(stack, depth, part):
        columns = stack.size // stack.shape[0] // depth
        chosen, source = part.of(columns), _Stack(stack.narrow or stack)
        columns //= part.ways
        matrices = source.each(lambda x: x.reshape(-1, depth)[chosen].T, (depth, columns))
        products = [kernels.Linear(float_weights(matrix)) for matrix in matrices]
    else:
        return kernels.NumpyKernel(partial(_multiply_each, part, bits))
    return Lowered(kernels.ForEachExpert(tuple(products), columns), [rows, ends])


def _holds_matrices(stack: Constant, depth: int, part: Part) -> bool:
    if len(stack.shape) != 3 or not stack.size or not depth:
        return False
    return stack.size // stack.shape[0] % (depth * part.ways) == 0


class _Stack:
    """Hands out the experts' parts of a constant, which is read once if they are asked in order."""

    def __init__(self, constant: Constant) -> None:
        self.constant, self.held = constant, list[Array]()

    def each(
        self, change: Callable[[Array], Array], shape: tuple[int, ...], dtype: int = 0
    ) -> list[Constant]:
        def read(expert: int) -> Array:
            held = self.held or [self.constant.array()]
            self.held = held if expert < self.constant.shape[0] - 1 else []
            return change(held[0][expert])

        experts = range(self.constant.shape[0])
        return [Constant(dtype or self.constant.dtype, shape, partial(read, i)) for i in experts]


def _zeros_by_block(zeros: Array, scales_shape: tuple[int, ...], bits: int) -> Array:
    """One expert's, as [columns, blocks]. With one block, they are packed along the columns."""
    count = scales_shape[-1]
    wanted = (*scales_shape[:-1], -(-count * bits // 8))
    if zeros.dtype != np.uint8 or zeros.shape != wanted:
        raise InvalidArgument(
            f"an expert's zero points must be uint8{list(wanted)}, "
            f"not {zeros.dtype}{list(zeros.shape)}"
        )
    return unpack(zeros, bits)[..., :count].reshape(scales_shape[0], -1)


def _quantised_products(
    constants: list[Constant | None], part: Part, depth: int, bits: int, block: int, x_block: int
) -> tuple[list[Recipe], int]:
    weights, scales, zeros = constants
    assert weights is not None and scales is not None
    experts, all_columns = scales.shape[:2]
    if all_columns % part.ways or any(x and x.shape[:1] != (experts,) for x in constants):
        raise InvalidArgument("the experts' weights, scales and zero points do not fit together")
    chosen, packing = part.of(all_columns), Packing(depth, all_columns // part.ways, bits, block)
    shape = packing.columns, packing.blocks

    def by_block(factors: Array) -> Array:
        factors = factors.reshape(all_columns, -1)[chosen].astype(np.float32)
        return factors.repeat(packing.blocks // factors.shape[1], 1)

    stacks = [
        _Stack(weights).each(
            lambda x: x.reshape(all_columns, -1)[chosen], (packing.columns, depth * bits // 8)
        ),
        _Stack(scales).each(by_block, shape, FLOAT32),
    ]
    if zeros is not None:
        unpacked = partial(_zeros_by_block, scales_shape=scales.shape[1:], bits=bits)
        stacks.append(_Stack(zeros).each(lambda x: by_block(unpacked(x)), shape, FLOAT32))
    products = [
        n_bits_product(Value(), *map(Value.of, parts), packing=packing, x_block=x_block).kernel
        for parts in zip(*stacks, strict=True)
    ]
    return products, packing.columns


def _multiply_each(
    part: Part,
    bits: int,
    rows: Array,
    ends: Array,
    weights: Array,
    scales: Array | None = None,
    zeros: Array | None = None,
) -> Array:
    depth = rows.shape[1]
    if weights.ndim != 3 or len(weights) != len(ends) or not weights.size or not depth:
        raise InvalidArgument(
            f"weights of shape {list(weights.shape)} do not fit {len(ends)} experts"
        )
    columns, rest = divmod(weights[0].size * 8 // (bits or 8), depth)
    if rest or columns % part.ways:
        raise InvalidArgument(f"weights of shape {list(weights.shape)} do not fit rows of {depth}")
    results = np.empty((len(rows), columns // part.ways), np.float32)
    for expert, (start, end) in enumerate(zip((0, *ends), ends, strict=False)):
        if start == end:
            continue
        if scales is None:
            matrix = weights[expert].reshape(columns, depth).astype(np.float32, copy=False)
        else:
            factors = scales[expert].reshape(columns, -1, 1).astype(np.float32)
            levels = unpack(weights[expert].reshape(columns, -1), bits).astype(np.float32)
            middle = (
                1 << bits - 1
                if zeros is None
                else _zeros_by_block(zeros[expert], scales.shape[1:], bits)[..., None]
            )
            matrix = ((levels.reshape(*factors.shape[:2], -1) - middle) * factors).reshape(
                columns, depth
            )
        results[start:end] = rows[start:end] @ matrix[part.of(columns)].T
    return results
