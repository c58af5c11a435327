"""Recognises rotary embedding: x * cos + turned(x) * sin."""

from __future__ import annotations

from typing import Any

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.graph.pattern import op, variables
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.sizes import same_shape
from ortpy.compiler.ops.attention.standard import ROTARY
from ortpy.compiler.passes.attention.absorb_views import sliced
from ortpy.compiler.passes.rewrite import Results, Rules

rules = Rules()

x, cos, sin, first, second, target = variables("x cos sin first second target")


def _width(value: Value) -> int:
    return width if value.shape and isinstance(width := value.shape[-1], int) else 0


def _columns(part: Value) -> tuple[Value, range] | None:
    """The tensor whose last axis `part` is cut from, and the entries that it takes."""
    cut = sliced(part)
    if cut is None or not _width(cut.source) or cut.axis not in (-1, (cut.source.rank or 0) - 1):
        return None
    return cut.source, range(_width(cut.source))[cut.start : cut.end : cut.step]


def _is_along_last_axis(concat: Node) -> bool:
    return concat.attrs["axis"] in (-1, (concat.output.rank or 0) - 1)


def _rotary(g: Builder, total: Node, x: Value, cos: Value, sin: Value, interleaved: int) -> Results:
    if x.dtype != FLOAT32 or _width(x) % 2 or not _width(x) == _width(cos) == _width(sin):
        return None
    output = g.op(ROTARY, x, cos, sin, doubled=1, interleaved=interleaved)
    output.shape = total.output.shape or output.shape
    return output


@rules.pattern((x * cos + op.Concat(-second, first).named("concat") * sin).named("total"))
def rotate_halves(
    g: Builder, x: Value, cos: Value, sin: Value, first: Value, second: Value, **nodes: Node
) -> Results:
    half = _width(x) // 2
    if (_columns(first), _columns(second)) != ((x, range(half)), (x, range(half, 2 * half))):
        return None
    if not _is_along_last_axis(nodes["concat"]):
        return None
    return _rotary(g, nodes["total"], x, cos, sin, interleaved=0)


def _without_new_last_axis(value: Value) -> Value:
    node = value.producer
    if node is not None and node.op in ("Unsqueeze", "Reshape") and _width(value) == 1:
        return (
            node.inputs[0] if same_shape(node.inputs[0].shape, (value.shape or ())[:-1]) else value
        )
    return value


stacked = op.Reshape(op.Concat(second, first).named("concat"), target).named("flatten")


@rules.pattern((x * cos + stacked * sin).named("total"))
def rotate_neighbours(
    g: Builder, x: Value, cos: Value, sin: Value, first: Value, second: Value, **others: Any
) -> Results:
    evens, odds = _without_new_last_axis(first), _without_new_last_axis(second).made_by("Neg")
    if evens is first or odds is None or odds.output is second:
        return None
    wanted = (x, range(0, _width(x), 2)), (x, range(1, _width(x), 2))
    if (_columns(evens), _columns(odds.inputs[0])) != wanted:
        return None
    if not _is_along_last_axis(others["concat"]):
        return None
    if not same_shape(others["flatten"].output.shape, x.shape):
        return None
    return _rotary(g, others["total"], x, cos, sin, interleaved=1)


@rules.on("Concat")
def rotate_a_part(g: Builder, node: Node) -> Results:
    """Concat(rotated first columns, other columns) is one step: the kernel copies the others."""
    rotary = node.inputs[0].made_by(ROTARY)
    if rotary is None or len(node.inputs) != 2 or rotary.output.sole_use is None:
        return None
    turned, rest = _columns(rotary.inputs[0]), _columns(node.inputs[1])
    if turned is None or not _is_along_last_axis(node) or rotary.attrs["width"]:
        return None
    x, width = turned[0], len(turned[1])
    if turned[1] != range(width) or rest != (x, range(width, _width(x))) or not width:
        return None
    output = g.copy(rotary, x, *rotary.inputs[1:], width=width)
    output.shape = node.output.shape or output.shape
    return output
