"""Recognises activation functions, however they are spelt.

Each is x times a gate that depends on x. So a product is taken apart into its factors, whatever
their order and grouping, and the gate's argument is read as a polynomial in x.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Node, Value, scalar_operand
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.passes.rewrite import Results, Rules

MAX_DEPTH = 6
MAX_SCALE = 1e30  # numbers that are merged into one must not leave float32's range
ROOT_HALF, ROOT_TWO_OVER_PI, GELU_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715

Polynomial = dict[int, float]  # from powers to coefficients

rules = Rules()


class Activation(NamedTuple):
    """x times the gate is `scale` times this operator of x."""

    scale: float
    op: str
    attrs: dict[str, Any]


@rules.on("Mul", "Div")
def gated_product(g: Builder, node: Node) -> Results:
    reader = node.output.sole_use
    if node.output.dtype != FLOAT32 or (reader is not None and _scaling(reader)):
        return None  # wait for the reader: its factor may be the activation's, as GELU's 0.5 is
    factors: list[Value] = []
    scale = _collect_factors(node, factors, MAX_DEPTH)
    for gate in factors if len(factors) > 1 else ():
        for x in factors:
            if x is not gate and (found := _recognise(gate, x)):
                if not 1 / MAX_SCALE < abs(scale * found.scale) < MAX_SCALE:
                    return None
                factors.remove(gate)
                factors.remove(x)
                y = reduce(g.Mul, factors, g.op(found.op, x, **found.attrs))
                scale *= found.scale
                return y if math.isclose(scale, 1, rel_tol=1e-6) else g.Mul(y, scale)
    return None


def _with_number(node: Node) -> tuple[Value, float] | None:
    """(x, number), if the node combines x with a finite number. A Div must be x / number."""
    a, b = node.inputs
    for value, other in ((a, b),) if node.op == "Div" else ((a, b), (b, a)):
        number = scalar_operand(node, other) if other.constant else None
        if number is not None and math.isfinite(number):
            return value, number
    return None


def _scaling(node: Node) -> tuple[Value, float] | None:
    if node.op not in ("Mul", "Div") or not (pair := _with_number(node)) or pair[1] == 0:
        return None
    return pair if node.op == "Mul" else (pair[0], 1 / pair[1])


def _collect_factors(node: Node, factors: list[Value], depth: int) -> float:
    """Takes a product apart: appends its tensors to `factors`, and returns its numbers' product."""
    if scaling := _scaling(node):
        parts, scale = [scaling[0]], scaling[1]
    elif node.op == "Mul":
        parts, scale = node.inputs, 1.0
    else:
        factors.append(node.output)
        return 1.0
    for part in parts:
        inner = part.made_by("Mul") or part.made_by("Div")
        if inner and depth and part.sole_use and inner.inputs[0] is not inner.inputs[1]:
            scale *= _collect_factors(inner, factors, depth // 2)
        else:
            factors.append(part)
    return scale


def _polynomial(value: Value, x: Value, depth: int = MAX_DEPTH) -> Polynomial | None:
    if value is x:
        return {1: 1.0}
    node = value.producer
    if node is None or depth == 0 or node.op not in ("Add", "Sub", "Mul", "Div", "Pow", "Neg"):
        return None
    terms = []
    for operand in node.inputs:
        number = scalar_operand(node, operand)
        term = _polynomial(operand, x, depth - 1) if number is None else {0: number}
        if term is None:
            return None
        terms.append(term)
    a, b = terms[0], terms[-1]
    if node.op == "Pow":
        return reduce(_product, [a] * int(b[0])) if b in ({0: 2}, {0: 3}) else None
    if node.op == "Div":
        return _product(a, {0: 1 / b[0]}) if b.keys() == {0} and b[0] else None
    if node.op in ("Mul", "Neg"):
        return _product(a, b if node.op == "Mul" else {0: -1.0})
    sign = 1 if node.op == "Add" else -1
    return {power: a.get(power, 0) + sign * b.get(power, 0) for power in a.keys() | b.keys()}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = {}
    for i, left in a.items():
        for j, right in b.items():
            result[i + j] = result.get(i + j, 0) + left * right
    return result


def _recognise(gate: Value, x: Value) -> Activation | None:
    core = gate.producer
    for _ in range(MAX_DEPTH):
        if core is None or core.op in GATES:
            break
        pair = _with_number(core) if core.op in ("Add", "Sub", "Mul", "Div") else None
        core = pair[0].producer if pair else None
    if core is None or core.op not in GATES:
        return None
    outer = _polynomial(gate, core.output)
    if outer is None or not outer.get(1):
        return None
    return GATES[core.op](core, x, outer.get(0, 0.0), outer[1])


def _is_near(number: float, *spellings: float) -> bool:
    return any(math.isclose(number, spelling, rel_tol=2e-5) for spelling in spellings)


def _in_float16(number: float) -> float:
    return float(np.float16(number))


def _argument(core: Node, x: Value, *powers: int) -> list[float] | None:
    """The coefficients of the core's input, if it has exactly these powers of x."""
    polynomial = _polynomial(core.inputs[0], x)
    if polynomial is None or polynomial.keys() != set(powers):
        return None
    return [polynomial[power] for power in powers]


# Each of these is asked about the gate `offset + slope * core`, where `core` is its function of x.


def _sigmoid(core: Node, x: Value, offset: float, slope: float) -> Activation | None:
    linear = _argument(core, x, 1)
    return Activation(slope, "Swish", {"alpha": linear[0]}) if linear and not offset else None


def _hard_sigmoid(core: Node, x: Value, offset: float, slope: float) -> Activation | None:
    fits = _is_near(core.attrs["alpha"], 1 / 6) and core.attrs["beta"] == 0.5
    return (
        Activation(slope, "HardSwish", {}) if fits and core.inputs[0] is x and not offset else None
    )


def _clip(core: Node, x: Value, offset: float, slope: float) -> Activation | None:
    bounds = [bound and scalar_operand(core, bound) for bound in core.inputs[1:]]
    terms = _argument(core, x, 0, 1)
    low, high = [*bounds, None, None][:2]
    if offset or not terms or low != 0 or not isinstance(high, float) or high <= 0:
        return None
    fits = _is_near(terms[0], high / 2) and _is_near(terms[1], high / 6)
    return Activation(slope * high, "HardSwish", {}) if fits else None


def _erf(core: Node, x: Value, offset: float, slope: float) -> Activation | None:
    linear = _argument(core, x, 1)
    if not linear or offset != (slope if linear[0] > 0 else -slope):  # 1 - erf(-u) is common too
        return None
    spellings = ROOT_HALF, _in_float16(ROOT_HALF), 1 / _in_float16(2 * ROOT_HALF)
    return Activation(2 * offset, "Gelu", {}) if _is_near(abs(linear[0]), *spellings) else None


def _tanh(core: Node, x: Value, offset: float, slope: float) -> Activation | None:
    if softplus := core.inputs[0].made_by("Softplus"):
        return Activation(slope, "Mish", {}) if softplus.inputs[0] is x and not offset else None
    terms = _argument(core, x, 1, 3)
    if (
        terms
        and offset == slope
        and _is_near(terms[0], ROOT_TWO_OVER_PI, _in_float16(ROOT_TWO_OVER_PI))
        and _is_near(terms[1] / terms[0], GELU_CUBIC, _in_float16(GELU_CUBIC))
    ):
        return Activation(2 * offset, "Gelu", {"approximate": "tanh"})
    return None


GATES: dict[str, Callable[[Node, Value, float, float], Activation | None]] = {
    "Sigmoid": _sigmoid,
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
    "Erf": _erf,
    "Tanh": _tanh,
}
