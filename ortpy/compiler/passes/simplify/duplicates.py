"""Merges nodes that compute the same thing."""

from __future__ import annotations

from collections.abc import Hashable

from ortpy._kernels.dtypes import STRING
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.infer import operator_of
from ortpy.runtime.constant import Constant

COMPARED_ELEMENTS = 64  # larger constants are equal only if they are the same one


def merge_duplicates(graph: Graph) -> None:
    first: dict[Hashable, Node] = {}
    for node in graph.nodes:
        for body in node.graphs:
            merge_duplicates(body)
        operator = operator_of(node)
        if node.graphs or node.fallback or operator.random:
            continue
        attrs = frozenset([(name, _key(value)) for name, value in node.attrs.items()])
        key = (node.op, id(operator), len(node.outputs), attrs, *map(_key, node.inputs))
        if (twin := first.setdefault(key, node)) is not node:
            for value, same in zip(node.outputs, twin.outputs, strict=True):
                value.redirect(same)
            node.remove()
    graph.nodes = [node for node in graph.nodes if not node.removed]


def _key(item: object) -> Hashable:
    if isinstance(item, Value):
        item = item.constant or item
    if isinstance(item, Constant) and item.size <= COMPARED_ELEMENTS and item.dtype != STRING:
        return (item.dtype, item.shape, item.array().tobytes())
    if isinstance(item, float):
        return item.hex()  # as text, because == would confuse 0.0 with -0.0, and 1.0 with 1
    if isinstance(item, tuple):
        return tuple(map(_key, item))
    return item if isinstance(item, Hashable) else id(item)
