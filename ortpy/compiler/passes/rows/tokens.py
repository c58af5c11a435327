"""Traces an operand of attention back to the tokens that it is projected from."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Node, Value

SELECTIONS = frozenset({"Gather", "Slice", "GatherElements", "GatherND"})
PRODUCTS = frozenset({"MatMul", "ortpy.IntegerProduct", "ortpy.NBitsProduct"})
QUANTISERS = frozenset(
    {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "ortpy.QuantiseForNBits"}
)
MAX_STEPS_TO_A_PROJECTION = 32


def is_projection(node: Node) -> bool:
    """Whether the node multiplies by weights."""
    if node.op not in PRODUCTS:
        return False
    weights = node.inputs[1]
    dequantise = weights.made_by("DequantizeLinear")
    return (dequantise.inputs[0] if dequantise else weights).constant is not None


def tokens_behind(operand: Value) -> Value | None:
    """The tensor of [batch, position, width] that a query or a key is projected from."""
    is_projected = False
    for _ in range(MAX_STEPS_TO_A_PROJECTION):
        node = operand.producer
        if is_projected and operand.rank == 3 and (node is None or node.op not in QUANTISERS):
            return operand
        if node is None or (node.op == "Concat" and node.attrs["axis"] != -1):  # with a cache
            return None
        is_projected = is_projected or is_projection(node)
        operand = next((x for x in node.inputs if x and x.constant is None), operand)
    return None


def keys_source(attention: Node) -> Value | None:
    """The tokens behind an ortpy.Attention's keys. For a Softmax, the queries' stand in."""
    return tokens_behind(attention.inputs[attention.op != "Softmax"])
