"""Keeps float16, bfloat16 and int8 caches in their own type, which attention reads in place.

Before this pass such a cache is cast to float32 as a whole, on every token.
"""

from __future__ import annotations

from collections.abc import Callable

from ortpy._kernels.dtypes import FLOAT32, HALVES
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.attention.caches import APPEND, APPEND_TO_WINDOW
from ortpy.compiler.ops.attention.standard import ATTENTION, CACHE_TYPES
from ortpy.compiler.passes.attention.absorb_views import absorb_views
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite

KEY, VALUE = 1, 2

append_rules, read_rules = Rules(), Rules()


def _narrow_source(value: Value | None) -> Value | None:
    cast = value.made_by("Cast") if value and value.dtype == FLOAT32 else None
    return cast.inputs[0] if cast and cast.inputs[0].dtype in CACHE_TYPES else None


def _is_narrowed(value: Value, dtype: int) -> bool:
    return any(use.op == "Cast" and use.output.dtype == dtype for use in value.uses)


def append_narrow(g: Builder, node: Node, past: Value) -> list[Value]:
    """The node's outputs, from a step that appends to `past`, which may be narrower."""
    new, *rest, _ = node.inputs
    if new.dtype == past.dtype:
        return g.several(node.op, len(node.outputs), new, *rest, past, **node.attrs)
    new = g.Cast(new, to=past.dtype)
    outputs = g.several(node.op, len(node.outputs), new, *rest, past, **node.attrs)
    return [g.Cast(x, to=FLOAT32) if x.dtype == past.dtype else x for x in outputs]


@append_rules.on(APPEND, APPEND_TO_WINDOW)
def append_in_halves(g: Builder, node: Node) -> Results:
    past = _narrow_source(node.inputs[-1]) if len(node.inputs) > 3 else None
    return append_narrow(g, node, past) if past and past.dtype in HALVES else None


@append_rules.on("Concat")
def concatenate_in_halves(g: Builder, node: Node) -> Results:
    """The new entries are rounded, as they would be on their way out of the graph."""
    past = _narrow_source(node.inputs[0]) if len(node.inputs) == 2 else None
    if past is None or past.dtype not in HALVES or not _is_narrowed(node.output, past.dtype):
        return None
    joined = g.copy(node, past, g.Cast(node.inputs[1], to=past.dtype))
    joined.shape = node.output.shape
    return g.Cast(joined, to=FLOAT32)


@append_rules.on("Cast")
def drop_round_trip(g: Builder, node: Node) -> Results:
    source = _narrow_source(node.inputs[0])
    return source if source and source.dtype == node.output.dtype else None


@read_rules.on("Shape")
def shape_before_widening(g: Builder, node: Node) -> Results:
    source = _narrow_source(node.inputs[0])
    return source and g.copy(node, source)


@read_rules.on(ATTENTION)
def read_narrow(g: Builder, node: Node) -> Results:
    for index in (KEY, VALUE):
        if source := _narrow_source(node.inputs[index]):
            replace_operand(node, index, source, lambda g, x: g.Cast(x, to=FLOAT32))
    return None


def replace_operand(node: Node, index: int, source: Value, restore: Callable[..., Value]) -> None:
    """Gives a kernel `source` as an input. Its fallback makes the former input with `restore`."""
    node.set_inputs([source if i == index else x for i, x in enumerate(node.inputs)])
    if (fallback := node.fallback) is not None:
        g, former = Builder(node.origins), fallback.inputs[index]
        fallback.inputs[index] = source.stand_in()
        former.redirect(restore(g, fallback.inputs[index]))
        fallback.nodes[:0] = g.nodes


def apply_narrow(graph: Graph, rules: Rules) -> None:
    rewrite(graph, rules)
    rewrite(graph, Rules())  # drops the casts that have lost their readers


def absorb_views_and_casts(graph: Graph) -> None:
    """A cast may come before or after the views between a cache and attention."""
    apply_narrow(graph, append_rules)
    apply_narrow(graph, read_rules)
    absorb_views(graph)
    apply_narrow(graph, read_rules)
