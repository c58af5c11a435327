"""Turns an optimised decoder's caches into buffers with room to spare, written in place.

`present = Concat(past, new)` becomes an append to a buffer. Whatever read the length of `past` or
`present` reads a new input instead, and attention sees the buffer's filled part as a view.
"""

from __future__ import annotations

from typing import Any

from ortpy._kernels.dtypes import FLOAT16, FLOAT32, INT64
from ortpy.compiler.graph.ir import Graph, Node, Symbol, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.attention.caches import APPEND, APPEND_TO_WINDOW
from ortpy.compiler.ops.attention.standard import ATTENTION
from ortpy.compiler.passes.attention.absorb_views import OPERAND_COUNTS, Argument
from ortpy.compiler.passes.attention.narrow_caches import (
    KEY,
    VALUE,
    append_narrow,
    append_rules,
    apply_narrow,
    read_rules,
    replace_operand,
)
from ortpy.runtime.roles import Kind, Role


def cache_role(past: Value, present: Value) -> Role | None:
    """If the state is a cache that can grow in place."""
    node, found = present.producer, None
    if node is None or past.shape is None:
        return None
    if node.op in (APPEND, APPEND_TO_WINDOW) and node.inputs[-1] is past:
        found = 2
    elif node.op == "Concat" and len(node.inputs) == 2 and node.inputs[0] is past:
        found = node.attrs["axis"] % len(past.shape)
    if not found or isinstance(past.shape[found], int) or present.rank != past.rank:
        return None
    shape = [
        a if isinstance(a, int) else b for a, b in zip(past.shape, present.shape or (), strict=True)
    ]
    shape[found] = 0
    shape[0] = shape[0] if isinstance(shape[0], int) else 1
    sizes = tuple(size for size in shape if isinstance(size, int))
    if len(sizes) < len(shape) or sizes[0] != 1:
        return None
    kind = Kind.WINDOW if node.op == APPEND_TO_WINDOW else Kind.CACHE
    return Role(kind.value, past.dtype, sizes, found, node.attrs.get("window", 0))


class CacheRewriter:
    """The graph gains two inputs: the sequence's length before the call, and after it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.start = Value("past length", INT64, (1,))
        self.total = Value("total length", INT64, (1,))
        graph.inputs += [self.start, self.total]
        self.first: list[Node] = []
        self.after: dict[Node, list[Node]] = {}

    def rewrite(self, input_index: int, output_index: int, role: Role, in_halves: bool) -> Role:
        past, present = self.graph.inputs[input_index], self.graph.outputs[output_index]
        node = present.producer
        assert node is not None
        if in_halves and role.dtype == FLOAT32:
            role = role._replace(dtype=FLOAT16)
        shape = tuple(Symbol() if i == role.axis else size for i, size in enumerate(role.shape))
        buffer = self.graph.inputs[input_index] = Value(past.name, role.dtype, shape)

        before, g = Builder(node.origins), Builder(node.origins)
        readers = [use for use in past.uses if use is not node]
        self.read_filled(before, past, readers, buffer, role, self.start)
        if node.op == "Concat":
            new = _cast(g, node.inputs[1], role.dtype)
            filled = g.op(
                APPEND, new, self.start, self.total, buffer, axis=role.axis, token_major=0
            )
            readers = [use for use in present.uses if use is not self.graph.sink]
            self.read_filled(g, present, readers, filled, role, self.total)
        else:
            for old, new in zip(node.outputs, append_narrow(g, node, buffer), strict=True):
                old.redirect(new)
            filled = next(n for n in g.nodes if n.op == node.op).outputs[-1]
        outputs = list(self.graph.outputs)
        outputs[output_index], filled.name = filled, present.name
        self.graph.sink.set_inputs(outputs)
        self.first += before.nodes
        self.after[node] = g.nodes
        return role

    def finish(self) -> None:
        nodes = (x for node in self.graph.nodes for x in (node, *self.after.get(node, ())))
        self.graph.nodes = [*self.first, *nodes]
        apply_narrow(self.graph, append_rules)  # for layers that read another's cache
        apply_narrow(self.graph, read_rules)

    def read_filled(
        self, g: Builder, old: Value, readers: list[Node], buffer: Value, role: Role, length: Value
    ) -> None:
        """Makes the readers of `old` read the first `length` entries of `buffer`."""

        def copy_of(g: Builder, buffer: Value, length: Value) -> Value:
            return _cast(g, g.Slice(buffer, [0], length, [role.axis]), old.dtype)

        copy = copy_of(g, buffer, length)  # dropped, unless a reader needs it
        for node in readers:
            places = {index for index, value in enumerate(node.inputs) if value is old}
            if node.op == "Shape":
                sizes = [
                    length if i == role.axis else g.constant([n]) for i, n in enumerate(role.shape)
                ]
                sizes = sizes[node.attrs["start"] : node.attrs["end"]] or [g.constant([])]
                node.output.redirect(sizes[0] if len(sizes) == 1 else g.Concat(*sizes, axis=0))
            elif node.op == ATTENTION and node.fallback and places <= {KEY, VALUE}:
                where = _add_size_input(node, length)
                inner = node.fallback.inputs[where]
                for index in places:
                    _view_filled_part(node, index, role.axis, ("item", where, 0))
                    replace_operand(node, index, buffer, lambda g, x, n=inner: copy_of(g, x, n))
            else:
                node.set_inputs([copy if value is old else value for value in node.inputs])


def _cast(g: Builder, x: Value, dtype: int) -> Value:
    return x if x.dtype == dtype else g.Cast(x, to=dtype)


def _add_size_input(attention: Node, size: Value) -> int:
    assert attention.fallback is not None
    if size not in attention.inputs:
        gap = max(OPERAND_COUNTS[ATTENTION] - len(attention.inputs), 0)
        attention.set_inputs([*attention.inputs, *[None] * gap, size])
        attention.fallback.inputs += [*(Value() for _ in range(gap)), size.stand_in()]
    return attention.inputs.index(size)


def _view_filled_part(attention: Node, operand: int, axis: int, length: Argument) -> None:
    """Puts a Slice first in the operand's view. The later stages, which sizes name, move up."""
    views: list[Any] = list(attention.attrs["views"])
    stage = sum(map(len, views[:operand]))

    def moved(kind: str, which: int, index: int) -> Argument:
        if (kind, which, index) == ("input", operand, axis):
            return length
        return kind, which + (kind == "stage" and which >= stage), index

    views = [tuple((op, tuple(moved(*x) for x in sizes)) for op, sizes in view) for view in views]
    views[operand] = (("Slice", (("number", 0, axis), ("number", 0, 0), length)), *views[operand])
    attention.attrs = {**attention.attrs, "views": tuple(views)}
