"""Activation functions with attributes, and gated ones."""

from __future__ import annotations

from ortpy._kernels.dtypes import FLOAT64, INTEGERS
from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.facts import broadcast, like_input
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, composite, operator
from ortpy.compiler.ops.tensor.elementwise import kernel
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe


@operator(facts=like_input, elementwise=True)
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Recipe:
    return kernel("PRelu", 1, alpha)


@operator("PRelu", since=7, facts=broadcast, elementwise=True)
def prelu(x: Value, slope: Value) -> Recipe:
    return kernel("PRelu", 2)


@composite("PRelu", until=6)
def prelu_by_channel(g: Builder, x: Value, slope: Value) -> Value:
    if rank_of(slope, range(6)) == 1 and (rank := rank_of(x)) > 2:
        slope = g.Unsqueeze(slope, list(range(1, rank - 1)))
    return g.PRelu(x, slope)


@operator(facts=like_input, elementwise=True)
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Recipe:
    return kernel("ThresholdedRelu", 1, alpha)


@operator(facts=like_input, elementwise=True)
def elu(x: Value, *, alpha: float = 1.0) -> Recipe:
    return kernel("Elu", 1, alpha)


@operator(facts=like_input, elementwise=True)
def celu(x: Value, *, alpha: float = 1.0) -> Recipe:
    return kernel("Celu", 1, alpha)


@operator(facts=like_input, elementwise=True)
def selu(x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Recipe:
    return kernel("Selu", 1, alpha, gamma)


@operator(facts=like_input, elementwise=True)
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Recipe:
    return kernel("HardSigmoid", 1, alpha, beta)


@operator(facts=like_input, elementwise=True)
def swish(x: Value, *, alpha: float = 1.0) -> Recipe:
    return kernel("Silu", 1) if alpha == 1 else kernel("Swish", 1, alpha)


@operator(facts=like_input, elementwise=True)
def gelu(x: Value, *, approximate: str = "none") -> Recipe:
    if approximate not in ("none", "tanh"):
        raise InvalidGraph(f"approximate is {approximate!r}, not none or tanh")
    return kernel("GeluTanh" if approximate == "tanh" else "Gelu", 1)


@composite()
def shrink(g: Builder, input: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    if input.dtype in INTEGERS:  # the attributes may have fractions
        shrunk = g.Shrink(g.Cast(input, to=FLOAT64), bias=bias, lambd=lambd)
        return g.Cast(shrunk, to=input.dtype)
    above = g.Where(g.Greater(input, lambd), g.Sub(input, bias), g.constant(0, input.dtype))
    return g.Where(g.Less(input, -lambd), g.Add(input, bias), above)


@operator(domain=INTERNAL, facts=like_input, keeps_halves=True)
def same_shape(a: Value, b: Value) -> Recipe:
    return kernels.SameShape()


def _gate(g: Builder, a: Value, b: Value) -> Value:
    """The gated activations do not broadcast."""
    return a if a.shape is not None and a.shape == b.shape else g.op("ortpy.SameShape", a, b)


@composite("GeGLU")
def geglu(g: Builder, a: Value, b: Value, *, approximate: str = "none") -> Value:
    return g.Mul(g.Gelu(_gate(g, a, b), approximate=approximate), b)


@composite("SwiGLU")
def swiglu(g: Builder, a: Value, b: Value, *, alpha: float = 1.0) -> Value:
    return g.Mul(g.Swish(_gate(g, a, b), alpha=alpha), b)


@composite("Gelu", domain=MICROSOFT)
def contrib_gelu(g: Builder, x: Value) -> Value:
    return g.Gelu(x)


@composite(domain=MICROSOFT)
def bias_gelu(g: Builder, a: Value, b: Value) -> Value:
    return g.Gelu(g.Add(a, b))


@composite(domain=MICROSOFT)
def fast_gelu(g: Builder, x: Value, bias: Value | None = None) -> Value:
    return g.Gelu(x if bias is None else g.Add(x, bias), approximate="tanh")


@composite(domain=MICROSOFT)
def quick_gelu(g: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return g.Swish(x, alpha=alpha)
