"""Gives an encoder's token ids and its mask one shape, where the graph mixes up their sizes.

The sizes of different inputs are different symbols, yet exporters reshape the hidden states by the
mask's sizes. No fact could then show that such a Reshape leaves the rows alone. So the inputs are
broadcast against each other before anything reads them, and the facts are worked out again.
"""

from __future__ import annotations

from collections.abc import Sequence

from ortpy._kernels.dtypes import FLOATS
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import broadcast_shapes
from ortpy.compiler.opdef.infer import infer
from ortpy.compiler.opdef.sizes import same_shape, same_size
from ortpy.compiler.ops.attention.scoring import length_of
from ortpy.compiler.ops.attention.standard import ATTENTION, MASKS
from ortpy.compiler.passes.rows.axes import sources_of
from ortpy.compiler.passes.rows.tokens import is_projection, tokens_behind


def match_batch_sizes(graph: Graph, attention: Node) -> bool:
    """`attention` is the encoder's first: an ortpy.Attention, or the Softmax of a plain one.

    Returns whether the graph has changed, in which case its facts are to be refreshed.
    """
    place = graph.nodes.index(attention)
    if not any(_needs_sizes(node, index > place) for index, node in enumerate(graph.nodes)):
        return False
    tokens, masks = _sources(attention)
    embedded = _embedded_inputs(tokens) if tokens else []
    if not embedded:
        return False
    first = embedded[0]
    sizes = (first.shape or ())[:2]
    others = [
        x for x in dict.fromkeys(embedded + masks) if x.rank == 2 and 1 not in (x.shape or ())
    ]
    others = [x for x in others if x in graph.inputs and not same_shape(x.shape, sizes)]
    if not others or not _would_attend_to_itself(graph.nodes[: place + 1], first, others):
        return False
    _broadcast_inputs(graph, first, others)
    return True


def _needs_sizes(node: Node, follows_attention: bool) -> bool:
    if node.op == "Shape":
        return follows_attention and node.inputs[0].producer is not None
    if node.op not in ("Reshape", "Expand") or node.inputs[1].constant is not None:
        return False
    return node.output.dtype in FLOATS if node.op == "Reshape" else follows_attention


def _sources(attention: Node) -> tuple[Value | None, list[Value]]:
    """The one tensor that all its projections read, and the graph's inputs that come in besides."""
    projected, inputs = set[Value](), list[Value]()
    seen, pending = set[Value](), list(filter(None, attention.inputs))
    while pending:
        value = pending.pop()
        node = value.producer
        if value in seen or value.constant is not None:
            continue
        seen.add(value)
        if node is None:
            inputs.append(value)
        elif is_projection(node):
            if (tokens := tokens_behind(value)) and _embedded_inputs(tokens):
                projected.add(tokens)
        elif node.op != "Shape" or node.inputs[0].producer is None:
            pending += filter(None, node.inputs)
    return (projected.pop() if len(projected) == 1 else None), inputs


def _embedded_inputs(tokens: Value) -> list[Value]:
    """The graph's inputs of [batch, position, ...] whose rows become those of `tokens`."""
    found, seen, pending = list[Value](), set[tuple[Value, int]](), [(tokens, 0), (tokens, 1)]
    for value, axis in pending:
        if (value, axis) in seen or value.constant is not None:
            continue
        seen.add((value, axis))
        if value.producer is None:
            found += [value] * (axis == 1)
        elif sources := sources_of(value.producer, axis):
            pairs = zip(value.producer.inputs, sources, strict=True)
            pending += [(x, source) for x, source in pairs if source is not None]
    return [x for x in found if x.shape and x.shape[0] != 1 and x.shape[1] != 1] or found


def _would_attend_to_itself(nodes: Sequence[Node], first: Value, others: Sequence[Value]) -> bool:
    """Whether, if the others had the first input's sizes, the scores would be [..., S, S].

    They would not be if one of the others is no mask of [batch, position] after all.
    """
    values = [*others, *(value for node in nodes for value in node.outputs)]
    known = [(value.shape, value.items) for value in values]
    batch, length = (first.shape or ())[:2]
    for other in others:
        other.shape = batch, length
    for node in nodes:
        infer(node)
    attention = nodes[-1]
    is_fused = attention.op == ATTENTION
    keys = attention.inputs[1] if is_fused else attention.output
    scores = filter(None, attention.inputs[MASKS]) if is_fused else [attention.output]
    queries = [dim for x in scores for dim in (x.shape or (None, None))[-2:-1] if dim != 1]
    holds = same_size((keys.shape or [None])[-1], length) and all(
        broadcast_shapes([dim], [length]) == [length] for dim in queries
    )
    for value, facts in zip(values, known, strict=True):
        value.shape, value.items = facts
    return holds


def _broadcast_inputs(graph: Graph, first: Value, others: Sequence[Value]) -> None:
    """Any of them may have a batch of 1. A length other than the first one's, or 1, is refused."""
    readers = {x: [use for use in x.uses if use is not graph.sink] for x in (first, *others)}
    g, widened = Builder(readers[others[0]][0].origins[:1]), first
    for other in others:
        ones = [1] * ((first.rank or 0) - 1)
        widened = g.Expand(widened, g.Concat(length_of(g, other, 0), ones, axis=0))
    sizes = g.Shape(widened, end=2)
    matched = {x: g.Reshape(g.Expand(x, sizes), sizes, allowzero=1) for x in others}
    for old, new in (matched | {first: widened}).items():
        new.name = old.name
        for reader in readers[old]:
            reader.set_inputs([new if x is old else x for x in reader.inputs])
    graph.nodes[:0] = g.nodes
