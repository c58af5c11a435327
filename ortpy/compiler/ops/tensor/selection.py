"""The less common operators that copy, mask or generate elements."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import BOOL, numpy_type
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe


@operator(facts=like_input, keeps_halves=True)
def reverse_sequence(
    input: Value, sequence_lens: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Recipe:
    return kernels.ReverseSequence(batch_axis, time_axis)


@operator(facts=like_input, keeps_halves=True)
def tensor_scatter(
    past_cache: Value,
    update: Value,
    write_indices: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Recipe:
    return kernels.TensorScatter(axis, mode)


@composite()
def center_crop_pad(
    g: Builder, input_data: Value, shape: Value, *, axes: Ints | None = None
) -> Value:
    sizes = g.Gather(g.Shape(input_data), axes) if axes else g.Shape(input_data)
    growth = g.Sub(g.Cast(shape, to=sizes.dtype), sizes)
    before = g.Div(growth, 2)  # rounds towards zero, so the odd entry is at the end either way
    return g.Pad(input_data, g.Concat(before, g.Sub(growth, before), axis=0), None, axes or None)


@composite()
def eye_like(g: Builder, input: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    one = Constant.of(np.ones(1, numpy_type(dtype or input.dtype)))
    ones, diagonal = g.ConstantOfShape(g.Shape(input), value=one), np.int64(k)
    return g.Trilu(g.Trilu(ones, diagonal, upper=1), diagonal, upper=0)


def _dropout_facts(node: Node) -> list[Fact]:
    data = node.inputs[0]
    return [Fact(data.dtype, data.shape), Fact(BOOL, data.shape)]


@operator(domain=INTERNAL, facts=_dropout_facts, random=True)
def random_dropout(data: Value, ratio: Value, training_mode: Value, *, seed: int | None) -> Recipe:
    generator = np.random.RandomState(None if seed is None else seed % 2**32)

    def drop(data: Array, ratio: Array, training_mode: Array) -> tuple[Array, Array]:
        share = float(ratio.item()) if training_mode.item() else 0.0
        if not 0 <= share < 1:
            raise InvalidArgument(f"ratio is {share}, but must be at least 0 and below 1")
        if share == 0:
            return data, np.ones(data.shape, bool)
        kept = np.asarray(generator.uniform(size=data.shape) >= share)
        return (data * kept / (1 - share)).astype(data.dtype), kept

    return kernels.NumpyKernel(drop)
