"""Along which axes a step treats each position on its own, so that positions may be left out."""

from __future__ import annotations

from collections.abc import Callable

from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.opdef.sizes import known_axes, slice_bounds
from ortpy.compiler.ops.tensor.movement import permutation
from ortpy.compiler.ops.tensor.reduce import KINDS, reduced_axes

# For each input, the axis that becomes a given axis of the outputs, or None if it has no such axis.
# An input's axis may have length 1 and be broadcast.
Sources = list[int | None]
Rule = Callable[[Node, int], Sources | None]

# Each row along the first input's last axis gives one row of the output.
ROW_WISE = ("ortpy.IntegerProduct", "ortpy.NBitsProduct", "ortpy.QuantiseForNBits")

_RULES: dict[str, Rule] = {}


def sources_of(node: Node, axis: int) -> Sources | None:
    """None unless position i along `axis` is computed from position i of the inputs alone.

    For MatMul of [8, 128, 384] by [384, 1536] this is [1, None] for axis 1, and None for axis 2.
    """
    if node.fallback or any(x is not None and x.rank is None for x in node.inputs):
        return None
    rule = _RULES.get(node.op) or (broadcast_sources if operator_of(node).elementwise else None)
    return rule(node, axis) if rule and node.output.rank else None


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _rank(value: Value) -> int:
    return value.rank or 0


def _first_only(node: Node, axis: int) -> Sources:
    return [axis, *[None] * (len(node.inputs) - 1)]


def _attribute_axis(node: Node) -> int | None:
    """Counted from the front. None for an invalid one, which the kernel will report."""
    axis, rank = int(node.attrs["axis"]), _rank(node.inputs[0])
    return axis % rank if -rank <= axis < rank else None


def broadcast_sources(node: Node, axis: int) -> Sources:
    place = _rank(node.output) - axis
    return [_rank(x) - place if x and _rank(x) >= place else None for x in node.inputs]


def is_per_tensor(quantiser: Node) -> bool:
    return all(x is None or x.shape in ((), (1,)) for x in quantiser.inputs[1:])


@_rule("QuantizeLinear", "DequantizeLinear")
def _quantiser(node: Node, axis: int) -> Sources | None:
    return _first_only(node, axis) if is_per_tensor(node) else None


@_rule(*ROW_WISE)
def _row_wise(node: Node, axis: int) -> Sources | None:
    is_row = axis < _rank(node.output) - 1 and not node.attrs.get("window")
    return _first_only(node, axis) if is_row else None


@_rule("MatMul")
def _product(node: Node, axis: int) -> Sources | None:
    place = _rank(node.output) - axis
    if place == 1 or min(map(_rank, node.inputs)) < 2:
        return None
    return [_rank(node.inputs[0]) - 2, None] if place == 2 else broadcast_sources(node, axis)


@_rule("ortpy.Rotary")
def _rotary(node: Node, axis: int) -> Sources | None:
    is_row = axis < _rank(node.output) - 1 and not node.attrs["views"]
    return broadcast_sources(node, axis) if is_row else None


@_rule("ortpy.RelativeBias")
def _relative_bias(node: Node, axis: int) -> Sources | None:
    is_query = axis == _rank(node.output) - 2 and len(node.inputs) == 6
    return [axis, None, None, None, 0, 1] if is_query else None


@_rule("ortpy.LayerNorm", "ortpy.RMSNorm")
def _norm(node: Node, axis: int) -> Sources | None:
    return _first_only(node, axis) if axis < (_attribute_axis(node) or 0) else None


@_rule("Softmax", "LogSoftmax", "Split")
def _along_one_axis(node: Node, axis: int) -> Sources | None:
    return None if _attribute_axis(node) in (axis, None) else _first_only(node, axis)


@_rule("Concat")
def _concat(node: Node, axis: int) -> Sources | None:
    if _attribute_axis(node) in (axis, None) or len(set(map(_rank, node.inputs))) > 1:
        return None
    return [axis] * len(node.inputs)


@_rule("Slice")
def _slice(node: Node, axis: int) -> Sources | None:
    bounds = slice_bounds(node)
    return None if bounds is None or axis in bounds else _first_only(node, axis)


@_rule("Gather")
def _gather(node: Node, axis: int) -> Sources | None:
    first, count = _attribute_axis(node), _rank(node.inputs[1])
    if first is None:
        return None
    if first <= axis < first + count:
        return [None, axis - first]
    return [axis if axis < first else axis - count + 1, None]


@_rule("Transpose")
def _transpose(node: Node, axis: int) -> Sources | None:
    perm = permutation(node) or ()
    return [perm[axis]] if sorted(perm) == list(range(_rank(node.inputs[0]))) else None


@_rule("Unsqueeze")
def _unsqueeze(node: Node, axis: int) -> Sources | None:
    added = known_axes(node.inputs[1], node.output.rank)
    if added is None or axis in added:
        return None
    return _first_only(node, axis - sum(other < axis for other in added))


def _after_removing(node: Node, axis: int, removed: list[int] | None) -> Sources | None:
    if removed is None:
        return None
    kept = [other for other in range(_rank(node.inputs[0])) if other not in removed]
    return _first_only(node, kept[axis]) if len(kept) == node.output.rank else None


@_rule("Squeeze")
def _squeeze(node: Node, axis: int) -> Sources | None:
    listed = node.input(1)
    removed = known_axes(listed, node.inputs[0].rank) if listed else None
    return _after_removing(node, axis, removed or None)


@_rule(*(f"Reduce{kind}" for kind in KINDS))
def _reduce(node: Node, axis: int) -> Sources | None:
    reduced = reduced_axes(node)
    if not node.attrs["keepdims"]:
        return _after_removing(node, axis, reduced)
    return None if reduced is None or axis in reduced else _first_only(node, axis)
