"""Attention that looks up the distance between a query and a key. passes/attention writes these."""

from __future__ import annotations

from typing import Any

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.facts import broadcast_shapes
from ortpy.compiler.opdef.registry import INTERNAL, operator
from ortpy.runtime.plan import Recipe


def _bias_facts(node: Node) -> Fact:
    query, key = (value.shape for value in node.inputs[:2])
    if query is None or key is None or node.input(6):
        return Fact(FLOAT32, query and [None] * len(query))
    return Fact(FLOAT32, [*query[:-1], key[-2]])


@operator(domain=INTERNAL, facts=_bias_facts)
def relative_bias(
    query: Value,
    key: Value,
    query_table: Value,
    key_table: Value,
    query_indices: Value,
    key_indices: Value,
    rows: Value | None = None,
    *,
    query_scale: float,
    key_scale: float,
    packed_queries: int = 0,
) -> Recipe:
    return kernels.RelativeBias(query_scale, key_scale, bool(packed_queries))


def _attention_facts(node: Node) -> Fact:
    query = node.inputs[0].shape
    leading = broadcast_shapes(*(x.shape and x.shape[:-2] for x in node.inputs))
    return Fact(FLOAT32, None if query is None or leading is None else [*leading, *query[-2:]])


@operator(domain=INTERNAL, facts=_attention_facts)
def relative_attention(
    query: Value,
    key: Value,
    value: Value,
    key_table: Value,
    value_table: Value,
    mask: Value | None = None,
    *,
    mask_rule: Any = (True, False, 0.0),
) -> Recipe:
    return kernels.RelativeAttention(*mask_rule)
