"""The convolution that passes choose for layers with few output channels."""

from __future__ import annotations

from typing import Any

from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import INTERNAL, Lowered, operator
from ortpy.compiler.ops.nn.conv import window_of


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
