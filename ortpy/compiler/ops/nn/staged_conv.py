"""Pointwise convolutions that have taken in the step before them. See passes/cpu/staging.py."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.lower import lower_node
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import INTERNAL, Lowered, operator
from ortpy.compiler.ops.nn.conv import pack_as_matrices
from ortpy.compiler.ops.tensor.chains import Line, assemble, take_clamp


@operator(domain=INTERNAL, takes_epilogue=True)
def separable_conv(*operands: Value | None, first: Node, pointwise: Node) -> Lowered:
    """`first` is a depthwise convolution, or one fused with an activation."""
    depthwise = first.attrs.get("producer", first)
    lines = list(first.attrs.get("lines", ()))
    block, low, high = take_clamp(lines, depthwise.output)
    (weights,) = pack_as_matrices(pointwise, pointwise.inputs[1].constant)
    activation = assemble(lines, [block]) if lines else None
    kernel = kernels.SeparableConv(weights, lower_node(depthwise).kernel, low, high, activation)
    return Lowered(kernel, [depthwise.inputs[0], depthwise.input(2), pointwise.input(2)])


@operator(domain=INTERNAL, takes_epilogue=True)
def gated_conv(x: Value, gate: Value, *operands: Value | None, pointwise: Node) -> Lowered:
    (weights,) = pack_as_matrices(pointwise, pointwise.inputs[1].constant)
    gating = assemble([Line("Mul", pointwise.inputs[0], [x, gate])], [x, gate])
    return Lowered(kernels.GatedConv(weights, gating), [x, gate, pointwise.input(2)])
