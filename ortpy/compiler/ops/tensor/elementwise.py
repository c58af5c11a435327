"""Arithmetic, comparisons, logic and the functions of one variable."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np

from ortpy._kernels.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    STRING,
    UNKNOWN,
    numpy_type,
)
from ortpy._kernels.tensor.chain import INSTRUCTIONS
from ortpy.compiler.graph.ir import NEWEST, Fact, Node, Value, scalar_operand
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.facts import broadcast, like_input
from ortpy.compiler.opdef.registry import Lowered, composite, operator
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe

# A composite that ends here puts the nodes of any file into the one form that passes meet.
EVERY_OPSET = NEWEST - 1

COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
LOGIC = frozenset({"And", "Or", "Xor", "Not"})
GIVES_BOOL = frozenset({*COMPARISONS, *LOGIC, "Equal", "IsNaN", "IsEither"})
POWERS = {2: "Square", 3: "Cube", 0.5: "PowHalf", -0.5: "PowMinusHalf", -1: "Reciprocal"}
LARGEST_FINITE = {
    FLOAT16: 65504.0,
    BFLOAT16: float.fromhex("0x1.fep127"),
    FLOAT32: float.fromhex("0x1.fffffep127"),
    FLOAT64: sys.float_info.max,
}


def kernel(name: str, input_count: int, *numbers: float) -> Recipe:
    """The loop of that name, whose operands are the inputs and then the numbers."""
    make = _kernel.__wrapped__ if 0 in numbers else _kernel  # the cache takes -0.0 for 0.0
    return make(name, input_count, *numbers)


@lru_cache(maxsize=512)
def _kernel(name: str, input_count: int, *numbers: float) -> Recipe:
    output = input_count + len(numbers)
    spare, operands, types = output + 1, range(output), [FLOAT32] * input_count
    if name in LOGIC or name not in INSTRUCTIONS:
        chain = None
    elif name == "Where":
        code = [("FromBool", spare, 0), (name, output, spare, 1, 2)]
        chain = kernels.Chain(code, [BOOL, FLOAT32, FLOAT32], (), FLOAT32)
    elif name in GIVES_BOOL:
        chain = kernels.Chain(
            [(name, spare, *operands), ("ToBool", output, spare)], types, numbers, BOOL
        )
    else:
        chain = kernels.Chain([(name, output, *operands)], types, numbers, FLOAT32)
    return kernels.Elementwise(name, numbers, name in GIVES_BOOL, chain)


def boolean(node: Node) -> Fact:
    return Fact(BOOL, broadcast(node).shape)


def unary(name: str) -> Callable[..., Recipe]:
    def function(x: Value) -> Recipe:
        return kernel(name, 1)

    return function


def binary(name: str) -> Callable[..., Recipe]:
    def function(a: Value, b: Value) -> Recipe:
        return kernel(name, 2)

    return function


def with_axis(name: str) -> Callable[..., Value]:
    """Before opset 7, `axis` said where in the first operand's shape the second one's begins."""

    def function(
        g: Builder, a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0
    ) -> Value:
        if broadcast and axis is not None:
            rank, given = rank_of(a, range(6)), rank_of(b, range(6))
            if trailing := rank - given - axis % max(rank, 1):
                b = g.Unsqueeze(b, list(range(given, given + trailing)))
        return g.op(name, a, b)

    return function


def pairwise(name: str) -> Callable[..., Value]:
    def function(g: Builder, first: Value, *data: Value) -> Value:
        return reduce(lambda a, b: g.op(name, a, b), data, first)

    return function


for name in (
    *("Abs", "Neg", "Sign", "Ceil", "Floor", "Round", "Reciprocal", "Sqrt", "Not", "BitwiseNot"),
    *("Exp", "Expm1", "Log", "Log1p", "Erf", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Sigmoid", "HardSwish", "Mish", "Softplus", "Softsign"),
):
    operator(name, facts=like_input, elementwise=True)(unary(name))

for name in ("Add", "Sub", "Mul", "And", "Or", "Xor", "Less", "Greater"):
    facts = boolean if name in GIVES_BOOL else broadcast
    operator(name, since=7, facts=facts, elementwise=True)(binary(name))
    composite(name, until=6)(with_axis(name))

for name in ("LessOrEqual", "GreaterOrEqual", "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    facts = boolean if name in GIVES_BOOL else broadcast
    operator(name, facts=facts, elementwise=True)(binary(name))

for name in ("Max", "Min"):
    operator(name, since=NEWEST, facts=broadcast, elementwise=True)(binary(name))

composite("Max", until=EVERY_OPSET)(pairwise("Max"))
composite("Min", until=EVERY_OPSET)(pairwise("Min"))
composite("Sum")(pairwise("Add"))
composite("Equal", until=6)(with_axis("Equal"))
composite("Div", until=6)(with_axis("Div"))
composite("Pow", until=6)(with_axis("Pow"))


@composite()
def mean(g: Builder, first: Value, *data: Value) -> Value:
    return g.Div(g.Sum(first, *data), 1 + len(data))


def is_power_of_two(number: float) -> bool:
    """One so moderate that its reciprocal is a float32 too."""
    fraction, exponent = math.frexp(abs(number))
    return fraction == 0.5 and abs(exponent) < 100


@operator(since=7, facts=broadcast, elementwise=True)
def div(a: Value, b: Value, *, node: Node) -> Recipe | Lowered:
    divisor = scalar_operand(node, b) if a.dtype == b.dtype == FLOAT32 else None
    if divisor and is_power_of_two(divisor):
        return Lowered(kernel("Mul", 1, 1 / divisor), [a])
    return kernel("Div", 2)


@operator("Pow", since=NEWEST, facts=broadcast, elementwise=True)
def power(x: Value, y: Value, *, node: Node) -> Recipe | Lowered:
    exponent = scalar_operand(node, y) if x.dtype == y.dtype == FLOAT32 else None
    if exponent is not None and exponent in POWERS:
        return Lowered(kernel(POWERS[exponent], 1), [x])
    return kernel("Pow", 2)


@composite("Pow", since=7, until=EVERY_OPSET)
def pow_of_any_types(g: Builder, x: Value, y: Value) -> Value:
    if x.dtype == y.dtype or UNKNOWN in (x.dtype, y.dtype):
        return g.Pow(x, y)
    candidates: tuple[int, ...]
    if x.dtype in INTEGERS:
        candidates = (x.dtype, INT64) if y.dtype in INTEGERS else (FLOAT64,)
    else:
        candidates = (FLOAT64,) if x.dtype == FLOAT64 else (FLOAT32, FLOAT64)
    # A rounded exponent could turn from odd to even, or from a fraction into a whole number.
    wide = next((dtype for dtype in candidates if _is_exact_as(y, dtype)), candidates[-1])
    if wide == x.dtype:
        return g.Pow(x, g.Cast(y, to=wide))
    return g.Cast(g.Pow(g.Cast(x, to=wide), g.Cast(y, to=wide)), to=x.dtype)


def _is_exact_as(x: Value, dtype: int) -> bool:
    if (values := x.array()) is None:
        return bool(np.can_cast(numpy_type(x.dtype), numpy_type(dtype)))
    with np.errstate(all="ignore"):
        return bool(values.astype(numpy_type(dtype)).tolist() == values.tolist())


@operator(facts=broadcast, elementwise=True)
def mod(a: Value, b: Value, *, fmod: int = 0) -> Recipe:
    return kernel("FMod" if fmod else "Mod", 2)


@operator(facts=broadcast, elementwise=True)
def bit_shift(x: Value, y: Value, *, direction: str) -> Recipe:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidGraph(f"direction is {direction!r}, not LEFT or RIGHT")
    return kernel(f"Shift{direction.title()}", 2)


@operator(since=7, facts=boolean, elementwise=True)
def equal(a: Value, b: Value) -> Recipe:
    return kernels.NumpyKernel(np.equal) if a.dtype == STRING else kernel("Equal", 2)


def _is_float8(x: Value) -> bool:
    return x.dtype > max(FLOATS)


@operator("IsNaN", facts=boolean, elementwise=True)
def is_nan(x: Value) -> Recipe:
    return kernels.NumpyKernel(np.isnan) if _is_float8(x) else kernel("IsNaN", 1)


@operator(facts=boolean, elementwise=True)
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Recipe:
    # Nothing equals NaN.
    wanted = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    if _is_float8(x):
        return kernels.NumpyKernel(lambda array: np.isin(array.astype(np.float32), wanted))
    return kernel("IsEither", 1, *wanted)


@operator(facts=lambda node: Fact(node.inputs[1].dtype, broadcast(node).shape), elementwise=True)
def where(condition: Value, x: Value, y: Value) -> Recipe:
    return kernel("Where", 3)


@operator(since=NEWEST, facts=broadcast, elementwise=True)
def clip(input: Value, min: Value | None = None, max: Value | None = None) -> Recipe | Lowered:
    if min is not None and max is not None:
        return kernel("Clip", 3)
    return Lowered(kernel("Min" if max else "Max", 2), [input, min or max or input])


@composite("Clip", since=11, until=EVERY_OPSET)
def clip_to_finite(
    g: Builder, input: Value, min: Value | None = None, max: Value | None = None
) -> Value:
    """A missing bound is the type's largest finite number, so that an infinity is clipped too."""
    if (largest := LARGEST_FINITE.get(input.dtype)) is None:
        return g.Clip(input, min, max)
    return g.Clip(input, min or -largest, max or largest)


@composite("Clip", until=10)
def clip_by_attributes(
    g: Builder, input: Value, *, min: float | None = None, max: float | None = None
) -> Value:
    low, high = (
        None if bound is None else g.constant(bound, input.dtype or FLOAT32) for bound in (min, max)
    )
    return clip_to_finite(g, input, low, high)
