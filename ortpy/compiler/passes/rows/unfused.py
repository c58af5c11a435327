"""Finds attention that is left as plain steps, because its scores or weights are quantised.

Those steps keep the padded batch's shapes. Their operands are unpacked and their result is packed
again, so the rest of the encoder still skips the padding.
"""

from __future__ import annotations

from typing import NamedTuple

from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.ops.attention.scoring import Mask
from ortpy.compiler.passes.attention.masks import maskings
from ortpy.compiler.passes.rows.axes import is_per_tensor
from ortpy.compiler.passes.rows.tokens import is_projection

PRODUCTS = frozenset({"MatMul", "ortpy.FedIntegerProduct"})
CONVERSIONS = frozenset({"QuantizeLinear", "DequantizeLinear", "Cast"})
MAX_STEPS = 10
MAX_MASKS = 3


class Unfused(NamedTuple):
    scores: Node  # the product of queries and keys
    masks: list[Mask]
    softmax: Node
    mixing: Node  # the product of weights and values


def unfused_attention(softmax: Node, skip_padding: bool) -> Unfused | None:
    if softmax.attrs["axis"] not in (-1, (softmax.output.rank or 0) - 1):
        return None
    found, mixing = _scores(softmax.inputs[0], MAX_MASKS), _mixing(softmax.output, skip_padding)
    return Unfused(*found, softmax, mixing) if found and mixing and found[1] else None


def _is_product(node: Node) -> bool:
    """Zero points that go by row or by column would not be packed with them."""
    has_single_zeros = all(x is None or x.shape in ((), (1,)) for x in node.inputs[2:])
    return node.op in PRODUCTS and not is_projection(node) and has_single_zeros


def _scores(value: Value, masks: int, steps: int = MAX_STEPS) -> tuple[Node, list[Mask]] | None:
    """The masks must come last: once quantised, a masked score might no longer be the lowest."""
    node = value.producer
    if node is None or value.sole_use is None or not steps:
        return None
    if _is_product(node):
        return node, []
    if node.op in (*CONVERSIONS, "Mul", "Div"):
        return _scores(node.inputs[0], 0, steps - 1) if is_per_tensor(node) else None
    for source, mask in maskings(node) if masks else ():
        if found := _scores(source, masks - 1, steps - 1):
            return found[0], [*found[1], mask]
    return None


def _mixing(weights: Value, skip_padding: bool) -> Node | None:
    """Quantisation keeps a weight of 0 exactly. A dynamic range also sees the padded queries."""
    for _ in range(MAX_STEPS):
        node = weights.sole_use
        if node is None or node.inputs[0] is not weights or weights in node.inputs[1:]:
            return None
        if _is_product(node):
            return node
        is_allowed = node.op in CONVERSIONS or (node.op == "DynamicQuantizeLinear" and skip_padding)
        if not is_allowed or not is_per_tensor(node):
            return None
        weights = node.output
    return None
