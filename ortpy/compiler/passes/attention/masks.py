"""The ways in which exporters apply a mask to attention's scores."""

from __future__ import annotations

import math

from ortpy._kernels.dtypes import BOOL
from ortpy.compiler.graph.ir import Node, Value, scalar_operand
from ortpy.compiler.ops.attention.scoring import Mask


def _finite_number(node: Node, value: Value) -> float | None:
    number = scalar_operand(node, value)
    return None if number is None or math.isnan(number) or number == math.inf else float(number)


def _added_mask(terms: Value) -> Mask:
    """For terms made by Where(condition, 0, fill), the condition: it is a quarter of the size."""
    where = terms.made_by("Where")
    if where and terms.rank in (where.inputs[0].rank, 1):
        if_true, if_false = (_finite_number(where, value) for value in where.inputs[1:])
        if if_true == 0 and if_false is not None:
            return Mask(where.inputs[0], True, False, if_false)
        if if_false == 0 and if_true is not None:
            return Mask(where.inputs[0], False, False, if_true)
    return Mask(terms)


def maskings(node: Node) -> list[tuple[Value, Mask]]:
    """Each (scores, mask) that the node could be applying. An Add may have them in either order."""
    if node.op == "Add" and node.inputs[0] is not node.inputs[1]:
        return [(x, _added_mask(terms)) for x, terms in (node.inputs, node.inputs[::-1])]
    if node.op == "Where":
        condition, if_true, if_false = node.inputs
        if (fill := _finite_number(node, if_false)) is not None:
            return [(if_true, Mask(condition, True, True, fill))]
        if (fill := _finite_number(node, if_true)) is not None:
            return [(if_false, Mask(condition, False, True, fill))]
    return []


def is_idle(mask: Value, keeps: bool) -> bool:
    """Whether it is a constant, perhaps expanded, that changes no score."""
    expand = mask.made_by("Expand")
    entries = (expand.inputs[0] if expand else mask).array()
    return entries is not None and bool((entries == (mask.dtype == BOOL and keeps)).all())
