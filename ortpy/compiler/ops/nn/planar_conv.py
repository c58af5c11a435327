"""The forms of convolution that passes choose for few channels and small planes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import INTERNAL, Lowered, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.nn.conv import window_of
from ortpy.runtime.plan import Recipe


def _facts(node: Node) -> Fact:
    return Fact(node.inputs[0].dtype, node.attrs["result_shape"])


@operator(domain=INTERNAL, facts=_facts)
def planar_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int,
    channels_last: int,
    node: Node,
    **window: Any,
) -> Lowered:
    """A Conv or, with an `output_padding`, a ConvTranspose. Its result has the channels first."""
    kernel = kernels.PlanarConv(window_of(node, kernels.Window), group, bool(channels_last))
    return Lowered(kernel, [x, bias, weights])


@operator(domain=INTERNAL, facts=_facts)
def fold_taps(
    products: Value, *, rank: int, taps: Ints, result_shape: Sequence[Dim | None], **window: Any
) -> Recipe:
    """Adds up the products of a ConvTranspose, given for each input pixel by tap and channel."""
    return kernels.FoldTaps(kernels.Window(rank, taps, transposed=True, **window))
