"""Recognises attention with a learnt key and value for each distance, as VITS and Piper spell it.

    p = Softmax(masked(q @ k' + skew(q @ A')))          y = p @ v + unskew(p) @ B

For S positions the tables A and B have 2S - 1 rows. `skew` turns scores by distance, [S, 2S - 1],
into scores by key, [S, S], by padding the rows and reading them back at another width. `unskew`
does the reverse. Their sizes are computed from S at run time, so they are checked here by carrying
out that arithmetic for one S so large that no two polynomials in a model could agree on it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Dim, Graph, Node, Symbol, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import infer
from ortpy.compiler.opdef.sizes import factorise, known_axes, same_size
from ortpy.compiler.ops.tensor.matmul import swap_last_axes
from ortpy.compiler.ops.tensor.movement import ANY_LENGTH
from ortpy.compiler.passes.attention.masks import maskings
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite

HUGE = 1 << 256
ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
MAX_ARITHMETIC_STEPS = 8

Step = tuple[Any, ...]
Shuffle = Callable[[int], list[Step]]  # its steps for a length

rules = Rules()


def recognise_relative_attention(graph: Graph) -> None:
    ends = [i for i, node in enumerate(graph.nodes) if _ends_unskew(node)]
    if not ends:
        return
    # No fact shows what shape these shuffles give, and each layer's sizes depend on the last one's.
    for node in graph.nodes[: ends[-1] + 1]:
        infer(node)
        is_slice = node.op == "Slice"
        if is_slice and (source := _before(node.output, _skew)) and source.shape:
            node.output.shape = (*source.shape[:-1], source.shape[-2])
        elif is_slice and (source := _before(node.output, _unskew)) and source.shape:
            node.output.shape = (*source.shape[:-1], Symbol())
    rewrite(graph, rules)


def _ends_unskew(node: Node) -> bool:
    steps = _steps_to(node.output, _unskew) if node.op == "Slice" else None
    return steps is not None and steps[0].inputs[0].made_by("Softmax") is not None


def _skew(s: int) -> list[Step]:
    return [
        ("Pad", 0, 1),
        ("Reshape", 2 * s * s),
        ("Pad", 0, s - 1),
        ("Reshape", s + 1, 2 * s - 1),
        ("Slice", -2, 0, s),
        ("Slice", -1, s - 1, 2 * s - 1),
    ]


def _unskew(s: int) -> list[Step]:
    return [
        ("Pad", 0, s - 1),
        ("Reshape", s * (2 * s - 1)),
        ("Pad", s, 0),
        ("Reshape", s, 2 * s),
        ("Slice", -1, 1, 2 * s),
    ]


def _size(dim: Dim | None, length: Dim) -> int | None:
    """A size in terms of the length, which counts as HUGE unless it is a number."""
    if dim is None:
        return None
    number, symbols = factorise([dim])
    return number * HUGE ** len(symbols) if all(x is length for x in symbols) else None


def _numbers(value: Value, length: Dim, steps: int = MAX_ARITHMETIC_STEPS) -> list[int | None]:
    """The elements of a vector of sizes; None for each that does not follow from the length."""
    node, known = value.producer, [_size(item, length) for item in value.items or ()]
    if node is None or None not in known or not steps:
        return known
    operands: Any = [_numbers(x, length, steps - 1) for x in node.inputs if x.items is not None]
    if len(operands) < len(node.inputs):
        return known
    if node.op == "Concat":
        return [number for operand in operands for number in operand]
    if node.op == "Gather" and None not in operands[1]:
        return [operands[0][index] for index in operands[1]]
    if node.op in ARITHMETIC and len(known) == 1 and None not in operands[0] + operands[1]:
        return [ARITHMETIC[node.op](operands[0][0], operands[1][0])]
    return operands[0] if node.op in ("Unsqueeze", "Squeeze", "Reshape") else known


def _is_step(node: Node, step: Step, leading: tuple[Dim, ...], length: Dim) -> bool:
    op, *sizes = step
    rank = node.inputs[0].rank or 0
    if node.op != op or not node.output.sole_use:
        return False
    given = _numbers(node.inputs[1], length)
    if op == "Pad":
        zeros, fill = [0] * (rank - 1), node.input(2)
        is_zeros = node.attrs["mode"] == "constant" and (fill is None or fill.scalar() == 0)
        return is_zeros and not node.input(3) and given == [*zeros, sizes[0], *zeros, sizes[1]]
    if op == "Reshape":
        kept = zip(node.inputs[1].items or (), leading, strict=False)
        copies = not node.attrs["allowzero"]
        is_kept = all(same_size(item, dim) or (item == 0 and copies) for item, dim in kept)
        return is_kept and given[len(leading) :] == sizes
    axes, strides = node.input(3), node.input(4)
    if not axes or known_axes(axes, rank) != [rank + sizes[0]] or given != sizes[1:2]:
        return False
    end = _numbers(node.inputs[2], length)
    is_to_end = sizes[0] == -1 and (node.inputs[2].scalar() or 0) >= ANY_LENGTH
    return (end == sizes[2:] or is_to_end) and (strides is None or strides.scalar() == 1)


def _steps_to(value: Value, steps_for: Shuffle) -> list[Node] | None:
    """The nodes that make the value, if they are of the shuffle's operators."""
    nodes: list[Node] = []
    for op, *_ in reversed(steps_for(0)):
        if (node := value.made_by(op)) is None:
            return None
        nodes.insert(0, node)
        value = node.inputs[0]
    return nodes


def _before(value: Value, steps_for: Shuffle) -> Value | None:
    """The value that `_skew` or `_unskew` has turned into this one."""
    if (nodes := _steps_to(value, steps_for)) is None:
        return None
    value = nodes[0].inputs[0]
    if value.shape is None or len(value.shape) < 2:
        return None
    leading, length = value.shape[:-2], value.shape[-2]
    steps = steps_for(HUGE if isinstance(length, Symbol) else length)
    pairs = zip(nodes, steps, strict=True)
    return value if all(_is_step(node, step, leading, length) for node, step in pairs) else None


def _products(total: Value) -> tuple[Node, Node] | None:
    """For q @ k' + skew(q @ A'), the two products."""
    add = total.made_by("Add") if total.sole_use else None
    for plain, skewed in (add.inputs, add.inputs[::-1]) if add else ():
        by_key, source = plain.made_by("MatMul"), _before(skewed, _skew)
        by_distance = source and source.made_by("MatMul")
        if by_key and by_distance and by_key.inputs[0] is by_distance.inputs[0]:
            return by_key, by_distance
    return None


@rules.on("Add")
def relative_attention(g: Builder, node: Node) -> Results:
    by_key, by_distance = (value.made_by("MatMul") for value in node.inputs)
    if by_key is None or by_distance is None or node.output.dtype != FLOAT32:
        return None
    if by_distance.inputs[0].made_by("Softmax"):
        by_key, by_distance = by_distance, by_key
    weights = by_key.inputs[0]
    softmax = weights.made_by("Softmax")
    if softmax is None or softmax.attrs["axis"] not in (-1, (weights.rank or 0) - 1):
        return None
    if _before(by_distance.inputs[0], _unskew) is not weights:
        return None
    scores = softmax.inputs[0]
    for total, mask in [(scores, None), *(maskings(scores.producer) if scores.producer else ())]:
        if (products := _products(total)) is None:
            continue
        query, key, key_table = *products[0].inputs, products[1].inputs[1]
        operands = [query, key, by_key.inputs[1], key_table, by_distance.inputs[1]]
        if not _fit_together(*operands):
            return None
        operands[1], operands[3] = swap_last_axes(g, key), swap_last_axes(g, key_table)
        rule = {"mask_rule": mask[1:]} if mask else {}
        return g.op("ortpy.RelativeAttention", *operands, mask and mask.value, **rule)
    return None


def _fit_together(*operands: Value) -> bool:
    """Whether no product broadcasts along the positions or the depth, which the kernel cannot."""
    if min(x.rank or 0 for x in operands) < 2:
        return False
    shapes: Any = [x.shape for x in operands]
    query, key, value, _, value_table = shapes
    lengths_agree = same_size(query[-2], key[-1])
    return lengths_agree and all(same_size(query[-1], x[-1]) for x in (value, value_table))
