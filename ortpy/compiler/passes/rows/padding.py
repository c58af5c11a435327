"""Runs an encoder on the live rows of a padded batch, packed into one sequence.

    rows = FindLiveRows(tokens, what the exits read, the masks)     from values, in each call
    x = PackRows(tokens, rows)                                      [8, 256, 384] to [1, 146, 384]
    ... the encoder's own steps; attention takes `rows` and keeps the sequences apart ...
    y = UnpackRows(x, rows)                                         where something else reads x

There is one plan for every batch. If no row is dead, or a shape is not the expected one, the new
steps pass their inputs on and the encoder runs as it was written.

This is done only if each exit selects rows or weighs them by a mask, so that the rows that it reads
can be known beforehand. With `skip_padding` an exit may also be an output of the graph.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import infer
from ortpy.compiler.opdef.sizes import same_size, slice_bounds
from ortpy.compiler.ops.attention.packing import Role
from ortpy.compiler.ops.attention.scoring import length_of
from ortpy.compiler.ops.attention.standard import ATTENTION, RELATIVE_BIAS, ROWS
from ortpy.compiler.passes.attention.absorb_views import sliced
from ortpy.compiler.passes.rewrite import Rules, rewrite
from ortpy.compiler.passes.rows.encoder import Attending, Encoder, Side
from ortpy.compiler.passes.rows.layouts import (
    BATCH,
    POSITION,
    Factor,
    Layout,
    as_factors,
    axis_of,
    is_flat,
    is_plain,
)
from ortpy.compiler.passes.rows.tokens import SELECTIONS, keys_source

BATCH_FIRST: Layout = {0: (BATCH,), 1: (POSITION,)}
BATCH_SECOND: Layout = {0: (POSITION,), 1: (BATCH,)}

Operand = tuple[Value, Role]


def pack_padded_batches(graph: Graph, attentions: Sequence[Node], skip_padding: bool) -> None:
    covered = set[Node]()
    for attention in attentions:
        tokens = None if attention in covered else keys_source(attention)
        for layout in (BATCH_FIRST, BATCH_SECOND) if tokens else ():
            assert tokens is not None
            encoder = Encoder(graph, tokens, layout, skip_padding)
            if attention in encoder.attentions:
                covered.update(encoder.attentions)
                _pack(graph, encoder)
                break


def _pack(graph: Graph, encoder: Encoder) -> None:
    g, exits = Builder(next(iter(encoder.attentions)).origins[:1]), encoder.exits()
    reads = [_read_rows(g, encoder, x, use, graph) for x, use in exits]
    if encoder.sizes[POSITION] == 1 or None in reads:
        for node in g.nodes:
            node.detach()
        return
    for node in encoder.size_readers:
        factors: Any = [as_factors(item, encoder.sizes) for item in node.output.items or ()]
        node.output.redirect(_shape(g, encoder, encoder.tokens, factors))
    sides = {
        (node, side.place): _side(g, node, side)
        for node, found in encoder.sides.items()
        for side in found
    }
    tokens = encoder.tokens, Role("tokens", *_axes(encoder.layouts[encoder.tokens]))
    operands = [*dict.fromkeys([tokens, *sides.values(), *(x for r in reads for x in r or ())])]
    for masks in dict.fromkeys(_masks(g, encoder, x) for x in encoder.attentions.values()):
        operands += masks
    rows = g.op(
        "ortpy.FindLiveRows",
        *(value for value, _ in operands),
        roles=[role for _, role in operands],
        shows_padding=any(use is graph.sink for _, use in exits),
    )
    packed = {
        (x, role): _packed(g, x, role.batch_axis, role.axis, rows)
        for x, role in (tokens, *sides.values())
    }
    results = (x.mixing.output for x in encoder.unfused if x.mixing.output in encoder.layouts)
    repacked = {x: _packed(g, x, *_axes(encoder.layouts[x]), rows) for x in results}
    for x, use in exits:
        if x not in repacked:
            _unpack(g, x, encoder.layouts[x], use, rows, is_output=use is graph.sink)
    for node in encoder.steps:
        inputs = [
            packed[tokens] if x is encoder.tokens else repacked.get(x, x) for x in node.inputs
        ]
        for side in encoder.sides.get(node, ()):
            inputs[side.place] = packed[sides[node, side.place]]
        _rewire(g, encoder, node, inputs, packed[tokens], rows)
    graph.nodes = _in_running_order([*graph.nodes, *g.nodes])
    rewrite(graph, Rules())  # drops what computed the old targets


def _packed(g: Builder, x: Value, batch_axis: int, axis: int, rows: Value) -> Value:
    return g.op("ortpy.PackRows", x, rows, batch_axis=batch_axis, axis=axis)


def _axes(layout: Layout) -> tuple[int, int]:
    return axis_of(layout, BATCH), axis_of(layout, POSITION)


def _aligned(name: str, other: Value, x: Value, layout: Layout) -> Operand:
    """The role of an operand that is broadcast against x."""
    shift = (other.rank or 0) - (x.rank or 0)
    batch_axis, axis = (max(axis + shift, -1) for axis in _axes(layout))
    return other, Role(name, batch_axis, axis)


def _side(g: Builder, reader: Node, side: Side) -> Operand:
    value = reader.inputs[side.place]
    if missing := (reader.output.rank or 0) - value.rank:
        value = g.Unsqueeze(value, list(range(missing)))
    return _aligned("operand", value, reader.output, side.layout)


def _read_rows(
    g: Builder, encoder: Encoder, x: Value, reader: Node, graph: Graph
) -> list[Operand] | None:
    """What tells FindLiveRows which rows of x this exit reads; None if it may read the padding."""
    layout = encoder.layouts.get(x)
    if layout is None or not (is_plain(layout) or is_flat(layout)):
        return None
    if reader is graph.sink:
        is_unfused = any(x is found.mixing.output for found in encoder.unfused)
        return [] if encoder.skip_padding and not is_unfused else None
    if reader.op == "Shape" or any(reader in (y.scores, y.mixing) for y in encoder.unfused):
        return []
    if other := encoder.masking_operand(reader):
        is_else = reader.op == "Where" and reader.inputs[2] is x
        return [_aligned("zero" if is_else else "nonzero", other, x, layout)]
    if not encoder.late.isdisjoint(y for y in reader.inputs if y is not x):
        return None
    if reader.op == "MatMul":
        return _summed_rows(x, layout, reader)
    is_selection = reader.op in SELECTIONS and x not in reader.inputs[1:]
    numbers = _selected_numbers(g, encoder, x, reader) if is_selection else None
    return [(numbers, Role("numbers"))] if numbers else None


def _summed_rows(x: Value, layout: Layout, product: Node) -> list[Operand] | None:
    """A sum over the positions, written as a product with their weights."""
    is_left = product.inputs[0] is x
    weights, rank = product.inputs[is_left], x.rank or 0
    if weights is x or weights.rank != rank or not is_plain(layout):
        return None
    summed, own = (rank - 1, rank - 2) if is_left else (rank - 2, rank - 1)
    batch_axis, axis = _axes(layout)
    is_sum = axis == summed and batch_axis < rank - 2
    return [(weights, Role("nonzero", batch_axis, own))] if is_sum else None


def _selected_numbers(g: Builder, encoder: Encoder, x: Value, reader: Node) -> Value | None:
    """Makes the same selection from a tensor in which each row holds its number, b * S + s."""
    layout, rank, operands = encoder.layouts[x], x.rank or 0, reader.inputs[1:]
    batch_axis, axis = _axes(layout)
    if reader.op == "Slice":
        bounds = slice_bounds(reader) or {}
        fits = axis in bounds and bounds.keys() <= layout.keys()
    elif reader.op == "GatherND":
        depth = (operands[0].shape or (None,))[-1]
        fits = depth == len(layout) - reader.attrs["batch_dims"] and max(layout) < len(layout)
    else:
        fits = reader.attrs["axis"] in (axis, axis - rank)
    if reader.op == "GatherElements":
        fits = fits and layout == BATCH_FIRST
        operands = [g.Reshape(operands[0], [0, -1, *[1] * (rank - 2)])] if fits else []
    if not fits:
        return None
    count = g.Squeeze(_shape(g, encoder, encoder.tokens, [(BATCH, POSITION)]), [0])
    numbers = g.Range(g.constant(0, count.dtype), count, 1)
    if batch_axis > axis:
        grid = _shape(g, encoder, encoder.tokens, [(BATCH,), (POSITION,)])
        numbers = g.Transpose(g.Reshape(numbers, grid, allowzero=1))
    shape = _shape(g, encoder, encoder.tokens, [layout.get(i, (1,)) for i in range(rank)])
    selected = g.copy(reader, g.Reshape(numbers, shape, allowzero=1), *operands)
    g.nodes[-1].origins = reader.origins[:1]  # an index that is out of range fails here first
    return selected


def _shape(g: Builder, encoder: Encoder, tokens: Value, axes: Iterable[Sequence[Factor]]) -> Value:
    """A vector of sizes, with those of batch and position read from `tokens`, packed or not."""
    layout, parts = encoder.layouts[encoder.tokens], []
    for factors in axes:
        number = math.prod(x for x in factors if isinstance(x, int))
        terms = [length_of(g, tokens, axis_of(layout, x)) for x in factors if isinstance(x, str)]
        part = terms.pop() if terms and number == 1 else g.constant([number])
        for term in terms:
            part = g.Mul(part, term)
        parts.append(part)
    return g.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def _masks(g: Builder, encoder: Encoder, attention: Attending) -> tuple[Operand, ...]:
    key, found = attention.key, list[Operand]()
    heads = encoder.folded_heads(key, -1)
    for mask in attention.masks:
        source, rank = _without_repeats(g, mask.value, key.rank or 0, heads)
        role = Role(
            "further mask" if found else "mask",
            batch_axis=0 if source.rank == rank else -1,
            keeps=mask.keeps,
            replaces=mask.replaces,
            fill=mask.fill,
            folded_heads=heads if rank == key.rank else 1,
            has_packed_queries=attention.query in encoder.layouts,
            is_causal=attention.is_causal,
            zeroes_hidden_rows=attention.zeroes_hidden_rows,
        )
        found.append((source, role))
    return tuple(found)


def _without_repeats(g: Builder, mask: Value, rank: int, heads: int) -> tuple[Value, int]:
    """The mask before it was expanded over heads and queries, and the rank of its scores there.

    Attention follows such steps as strides, so the expanded mask is otherwise never made.
    """
    cut = sliced(mask)
    if cut and cut.axis == (mask.rank or 0) - 2 and cut.start in (0, -1):
        source, source_rank = _without_repeats(g, cut.source, rank, heads)
        if (source.rank or 0) > 1 and cut.end > 0:  # so it leaves a single row as it is
            return g.Slice(source, [cut.start], [cut.end], [-2], [cut.step]), source_rank
    if rank == 3:
        mask, rank = _before_folding(mask, heads)
    while (expand := mask.made_by("Expand")) and (expand.inputs[0].shape or (1,))[-1] != 1:
        mask = expand.inputs[0]
    return mask, rank


def _before_folding(mask: Value, heads: int) -> tuple[Value, int]:
    """The mask before a Reshape folded its heads into the batch, and the rank of its scores."""
    reshape = mask.made_by("Reshape")
    before: Any = reshape and reshape.inputs[0].shape
    if reshape is None or not before or mask.shape is None or mask.rank != 3:
        return mask, 3
    is_unfolded = len(before) == 3 or (len(before) == 4 and before[1] == heads)
    if is_unfolded and all(map(same_size, before[-2:], mask.shape[-2:])):
        return reshape.inputs[0], len(before)
    return mask, 3


def _unpack(
    g: Builder, x: Value, layout: Layout, reader: Node, rows: Value, is_output: bool
) -> None:
    batch_axis, axis = _axes(layout)
    unpacked = g.op(
        *("ortpy.UnpackRows", x, rows),
        batch_axis=batch_axis,
        axis=axis,
        clears=reader.op != "Shape" and reader.op not in SELECTIONS,
        hides_padding=is_output,
    )
    unpacked.name, unpacked.shape = x.name, x.shape
    reader.set_inputs([unpacked if y is x else y for y in reader.inputs])


def _rewire(
    g: Builder, encoder: Encoder, node: Node, inputs: list[Any], tokens: Value, rows: Value
) -> None:
    """Has one of the encoder's steps read packed inputs, and works out its facts again."""
    if node.op == ATTENTION:
        inputs = [*inputs, *[None] * (ROWS - len(inputs)), rows]
        node.attrs = {**node.attrs, "packed_queries": node.output in encoder.layouts}
    elif node.op == RELATIVE_BIAS:
        inputs = [*inputs, rows]
        node.attrs = {**node.attrs, "packed_queries": node.inputs[0] in encoder.layouts}
    elif node.op == "Expand":
        inputs[1] = g.constant(encoder.targets[node])
    elif node.op == "Reshape":
        inputs[1], node.attrs = _packed_target(g, encoder, node, tokens), {"allowzero": 0}
    node.set_inputs(inputs)
    for value in node.outputs:
        if value in encoder.layouts:
            value.shape = None
    infer(node)


def _packed_target(g: Builder, encoder: Encoder, reshape: Node, tokens: Value) -> Value:
    before, after = encoder.layouts[reshape.inputs[0]], encoder.layouts[reshape.output]
    axes: list[Any] = [
        (dim,) if axis not in after else (0,) if after[axis] == before.get(axis) else after[axis]
        for axis, dim in enumerate(encoder.targets[reshape])
    ]
    moved = [factors for factors in axes if BATCH in factors or POSITION in factors]
    if not moved or (len(moved) == 1 and (0,) not in axes):  # beside a 0, -1 fails on empty tensors
        return g.constant([-1 if factors in moved else factors[0] for factors in axes])
    return _shape(g, encoder, tokens, axes)


def _in_running_order(nodes: Sequence[Node]) -> list[Node]:
    """The nodes in their order, except that producers move up to precede their readers."""
    ordered: dict[Node, None] = {}
    pending = list(reversed(nodes))
    while pending:
        node = pending[-1]
        producers = [x.producer for x in node.inputs if x and x.producer and not x.constant]
        if missing := [producer for producer in producers if producer not in ordered]:
            pending += reversed(missing)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
