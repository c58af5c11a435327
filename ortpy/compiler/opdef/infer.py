"""Finds a node's operator, and applies its facts rule."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ortpy import errors
from ortpy._kernels.runtime.core import RANK_LIMIT
from ortpy.compiler.graph.ir import ITEM_TYPES, MAX_ITEMS, Fact, Node, Symbol, Value
from ortpy.compiler.opdef.registry import Operator, find
from ortpy.runtime.labels import BUGS, MALFORMED, raise_if_strict

_found: dict[tuple[str, int], Operator] = {}


def operator_of(node: Node) -> Operator:
    if (found := _found.get(key := (node.op, node.version))) is None:
        if (found := find(*key)) is None:
            raise errors.NotImplemented(f"{node}: ortpy has no operator {node.op}")
        _found[key] = found
    return found


@functools.cache
def _item_rules() -> Mapping[str, Any]:
    from ortpy.compiler.opdef.items import ITEM_RULES

    return ITEM_RULES


def infer(node: Node) -> None:
    operator = operator_of(node)
    if operator.is_composite:
        return
    try:
        facts = operator.facts(node)
        if isinstance(facts, Fact):
            for value in node.outputs:
                learn(value, facts)
        else:
            for value, fact in zip(node.outputs, facts, strict=False):
                learn(value, fact)
        output = node.outputs[0]
        if output.dtype in ITEM_TYPES and output.rank in (0, 1) and node.op in _item_rules():
            items = _item_rules()[node.op](node)
            if items is not None and len(items) <= MAX_ITEMS:
                output.items = tuple(items)
    except MALFORMED:  # the kernel will say what is wrong
        pass
    except BUGS as bug:  # unknown facts are always true
        raise_if_strict(bug)


def learn(value: Value, fact: Fact) -> None:
    """Adds to what is known of the value. A size that `fact` leaves unknown stays as it was."""
    value.dtype = fact.dtype or value.dtype
    value.container = fact.container or value.container
    shape, old = fact.shape, value.shape
    if shape is None or shape is old or len(shape) > RANK_LIMIT:
        return
    for dim in shape:
        if type(dim) is int and dim < 0:
            return
    if old is None or len(old) != len(shape):
        value.shape = tuple([Symbol() if dim is None else dim for dim in shape])
    else:
        value.shape = tuple(
            [
                was if dim is None or isinstance(was, int) else dim
                for dim, was in zip(shape, old, strict=True)
            ]
        )
