"""Softmax, LogSoftmax and Hardmax."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.runtime.plan import Recipe


@operator(since=13, facts=like_input)
def softmax(input: Value, *, axis: int = -1) -> Recipe:
    return kernels.Softmax(axis, logarithm=False)


@operator(since=13, facts=like_input)
def log_softmax(input: Value, *, axis: int = -1) -> Recipe:
    return kernels.Softmax(axis, logarithm=True)


@composite(since=13)
def hardmax(g: Builder, input: Value, *, axis: int = -1) -> Value:
    zeros = g.Expand(g.constant(0, input.dtype), g.Shape(input))
    position = g.ArgMax(input, axis=axis)
    ones = g.Expand(g.constant(1, input.dtype), g.Shape(position))
    return g.ScatterElements(zeros, position, ones, axis=axis)


def _register_flattening(name: str) -> None:
    """Up to opset 12, `axis` and all later axes count as one."""

    @composite(name, until=12)
    def older(g: Builder, input: Value, *, axis: int = 1) -> Value:
        if axis == -1:
            return g.op(name, input)
        if input.shape is not None and -len(input.shape) <= axis < len(input.shape):
            joined = range(axis % len(input.shape), len(input.shape))
            longer = [index for index in joined if input.shape[index] != 1]
            if len(longer) <= 1:
                return g.op(name, input, axis=longer[0] if longer else axis)
        return g.Reshape(g.op(name, g.Flatten(input, axis=axis)), g.Shape(input), allowzero=1)


for _name in ("Softmax", "LogSoftmax", "Hardmax"):
    _register_flattening(_name)
