"""Removes needless arithmetic and casts. No rule here changes how a result rounds.

Adding zero counts as needless, although it would turn -0.0 into 0.0.
"""

from __future__ import annotations

from ortpy._kernels import dtypes
from ortpy._kernels.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INTEGERS
from ortpy.compiler.graph.ir import Node, Shape, Value, scalar_operand
from ortpy.compiler.graph.pattern import COMMUTATIVE
from ortpy.compiler.opdef.builder import Builder, Rounded
from ortpy.compiler.ops.tensor.elementwise import COMPARISONS, is_power_of_two
from ortpy.compiler.passes.rewrite import Results, Rules
from ortpy.runtime.constant import KEPT_ELEMENTS

NUMBERS = FLOATS | INTEGERS
NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False}

# The types that hold every value of a type.
SUPERTYPES = {
    BOOL: NUMBERS,
    dtypes.UINT8: NUMBERS - {dtypes.INT8},
    dtypes.INT8: FLOATS | {dtypes.INT16, dtypes.INT32, dtypes.INT64},
    dtypes.INT32: {dtypes.INT64, FLOAT64},
    FLOAT32: {FLOAT64},
    **{half: {FLOAT32, FLOAT64} for half in HALVES},
}

rules = Rules()


@rules.on("Cast")
def needless_cast(g: Builder, node: Node) -> Results:
    (x,), to = node.inputs, node.attrs["to"]
    if x.dtype == to:
        return x
    if (inner := x.made_by("Cast")) is None:
        return None
    source = inner.inputs[0]
    # int32 -> double -> int8 is not int32 -> int8: only a cast from an integer wraps around.
    same_way = to in FLOATS or to == source.dtype or (x.dtype in FLOATS) == (source.dtype in FLOATS)
    if x.dtype in SUPERTYPES.get(source.dtype, ()) and to in NUMBERS | {BOOL} and same_way:
        return g.copy(node, source)
    return None


def _covers(shape: Shape | None, other: Shape | None) -> bool:
    """Whether broadcasting with `other` is known to leave `shape` as it is."""
    if shape is None or other is None:
        return other == ()
    pairs = zip(reversed(shape), reversed(other), strict=False)
    return len(other) <= len(shape) and all(dim in (1, own) for own, dim in pairs)


def _orders(node: Node) -> list[list[Value]]:
    return [node.inputs, node.inputs[::-1]] if node.op in COMMUTATIVE else [node.inputs]


@rules.on(*NEUTRAL)
def neutral_operand(g: Builder, node: Node) -> Results:
    for x, other in _orders(node):
        if (
            (constant := other.constant) is not None
            and constant.size <= KEPT_ELEMENTS
            and x.dtype == other.dtype
            and not isinstance(constant, Rounded)
            and _covers(x.shape, other.shape)
            and (constant.array() == NEUTRAL[node.op]).all()
        ):
            return x
    return None


@rules.on("Add", "Mul")
def consecutive_numbers(g: Builder, node: Node) -> Results:
    """(x * a) * b becomes x * (a * b), and likewise for Add, where that rounds the same."""
    for value, last in _orders(node):
        inner = value.made_by(node.op)
        if inner is None or not value.sole_use or (b := scalar_operand(node, last)) is None:
            continue
        for x, first in _orders(inner):
            if x.constant or (a := scalar_operand(inner, first)) is None:
                continue
            scales = node.op == "Mul" and (is_power_of_two(a) or is_power_of_two(b))
            if x.dtype in INTEGERS or (x.dtype == FLOAT32 and scales and 1e-30 < abs(a * b) < 1e30):
                return g.op(node.op, x, g.op(node.op, first, last))
    return None


@rules.on("Where")
def known_condition(g: Builder, node: Node) -> Results:
    condition, yes, no = node.inputs
    if condition.dtype != BOOL or (truth := condition.scalar()) is None or yes.dtype != no.dtype:
        return None
    chosen, other = (yes, no) if truth else (no, yes)
    keeps_shape = _covers(chosen.shape, other.shape) and _covers(chosen.shape, condition.shape)
    return chosen if keeps_shape else None


@rules.on(*NEUTRAL, *COMPARISONS, "Equal", "Max", "Min", "Where", "Xor")
def expand_before_broadcast(g: Builder, node: Node) -> Results:
    """Drops an Expand before an operator whose own broadcasting gives the same shape."""
    for index, value in enumerate(node.inputs):
        if (expand := value.made_by("Expand")) is None or value.shape is None:
            continue
        inputs = [*node.inputs[:index], expand.inputs[0], *node.inputs[index + 1 :]]
        shapes = [x.shape for x in inputs if x.shape is not None]
        if all(
            any(len(shape) >= place and dim in (1, shape[-place]) for shape in shapes)
            for place, dim in enumerate(reversed(value.shape), 1)
        ):
            return g.copy(node, *inputs)
    return None
