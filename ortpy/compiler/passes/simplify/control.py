"""Inlines branches whose condition is known, trims captures, and bypasses fixed sequences."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Node
from ortpy.compiler.opdef.bodies import captured_inputs, inline, own_inputs
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.passes.rewrite import WITH_BODIES, Results, Rules

MAX_SPLIT_PARTS = 128  # each reader writes the whole Split, until duplicates are merged

rules = Rules()


@rules.on("If")
def inline_known_branch(g: Builder, node: Node) -> Results:
    if not isinstance(condition := node.inputs[0].scalar(), bool):
        return None
    taken = node.attrs["then_branch" if condition else "else_branch"]
    return inline(g, taken, captured_inputs(node))


@rules.on(WITH_BODIES)
def drop_idle_captures(g: Builder, node: Node) -> Results:
    """A body has its own, perhaps packed, constants: passing them too would keep a second copy."""
    if not node.captured:
        return None
    needed = [
        index
        for index in range(-node.captured, 0)
        if node.inputs[index].constant is None and any(b.inputs[index].uses for b in node.graphs)
    ]
    if len(needed) < node.captured:
        for body in node.graphs:
            body.inputs = body.inputs[: -node.captured] + [body.inputs[index] for index in needed]
        node.set_inputs(own_inputs(node) + [node.inputs[index] for index in needed])
        node.captured = len(needed)
    return None


# Exporters write a framework's lists of tensors as sequences, even those of a fixed length.


@rules.on("SequenceInsert")
def append_to_fixed_sequence(g: Builder, node: Node) -> Results:
    sequence, tensor = node.inputs[:2]
    if node.input(2) is not None or sequence.sole_use is None:
        return None
    if sequence.made_by("SequenceEmpty"):
        return g.SequenceConstruct(tensor)
    source = sequence.made_by("SequenceConstruct")
    return source and g.SequenceConstruct(*source.inputs, tensor)


@rules.on("ConcatFromSequence")
def concat_fixed_sequence(g: Builder, node: Node) -> Results:
    if (source := node.inputs[0].made_by("SequenceConstruct")) is None:
        return None
    axis, tensors = node.attrs["axis"], source.inputs
    if node.attrs["new_axis"]:
        tensors = [g.Unsqueeze(tensor, [axis]) for tensor in tensors]
    return g.Concat(*tensors, axis=axis)


@rules.on("SequenceAt")
def pick_from_fixed_sequence(g: Builder, node: Node) -> Results:
    source, index = node.inputs[0].made_by("SequenceConstruct"), node.inputs[1].scalar()
    if source and type(index) is int and -len(source.inputs) <= index < len(source.inputs):
        picked: Results = source.inputs[index]
        return picked
    return None


@rules.on("SequenceAt")
def slice_instead_of_splitting(g: Builder, node: Node) -> Results:
    source, index = node.inputs[0].made_by("SplitToSequence"), node.inputs[1].scalar()
    if source is None or type(index) is not int:
        return None
    x, split, axis = source.inputs[0], source.input(1), source.attrs["axis"]
    if split is None:
        position = np.full((1,) if source.attrs["keepdims"] else (), index, np.int64)
        return g.Gather(x, position, axis=axis)
    if split.rank == 1 and split.shape:
        count = split.shape[0]
        if isinstance(count, int) and -count <= index < count <= MAX_SPLIT_PARTS:
            return g.several("Split", count, x, g.Cast(split, to=INT64), axis=axis)[index]
    length = x.shape[axis] if x.shape and -len(x.shape) <= axis < len(x.shape) else None
    size = split.scalar() if split.rank == 0 else None
    if isinstance(length, int) and type(size) is int and size > 0:
        starts = range(0, length, size)
        if -len(starts) <= index < len(starts):
            return g.Slice(x, [starts[index]], [min(starts[index] + size, length)], [axis])
    return None
