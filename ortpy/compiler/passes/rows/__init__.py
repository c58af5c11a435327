"""Passes that leave out rows: those that nothing reads, and a batch's padding.

The tests here are cheap, so that a model that cannot gain imports none of the passes.
"""

from __future__ import annotations

from collections.abc import Callable

from ortpy.compiler.graph.ir import Graph, Node
from ortpy.compiler.passes.rows.tokens import QUANTISERS, SELECTIONS, keys_source, tokens_behind

LEAST_WIDTH = 8  # narrower rows are coordinates and the like, which cost little


def leave_out_rows(graph: Graph, skip_padding: bool, simplify: Callable[[Graph], None]) -> None:
    candidates = _may_skip_keys(graph, skip_padding)
    if candidates:
        from ortpy.compiler.passes.rows.batch_sizes import match_batch_sizes

        if match_batch_sizes(graph, candidates[0]):
            simplify(graph)
    if any(map(_selects_rows, graph.walk())):
        from ortpy.compiler.passes.rows.unread import compute_only_read_rows

        compute_only_read_rows(graph)
    if candidates:
        from ortpy.compiler.passes.rows.padding import pack_padded_batches

        pack_padded_batches(graph, _may_skip_keys(graph, skip_padding), skip_padding)


def match_sizes_of_plain_attention(graph: Graph) -> bool:
    """Attention may have gone unrecognised only because the mask's sizes are other symbols."""
    scores = [x for x in graph.nodes if x.op in ("Softmax", "ortpy.Attention")]
    if not any(x.op == "Softmax" and (x.output.rank or 0) > 2 for x in scores):
        return False
    from ortpy.compiler.passes.rows.batch_sizes import match_batch_sizes

    return match_batch_sizes(graph, scores[0])


def _may_skip_keys(graph: Graph, skip_padding: bool) -> list[Node]:
    """The attentions with a computed mask, less those whose every row plainly reaches an output."""
    masked = [
        node
        for node in graph.nodes
        if (node.op == "ortpy.Attention" and any(x and not x.constant for x in node.inputs[3:6]))
        or (node.op == "Softmax" and any(use.op in QUANTISERS for use in node.output.uses))
    ]
    sources = {node: source for node in masked if (source := keys_source(node))}
    shown = set() if skip_padding or not sources else _shown_steps(graph)
    return [
        node
        for node, source in sources.items()
        if node not in shown or tokens_behind(node.inputs[0]) is not source
    ]


def _shown_steps(graph: Graph) -> set[Node]:
    """The steps that reach an output without passing one that could select or mask rows."""
    shown = {graph.sink}
    for node in reversed(graph.nodes):
        if not any(use in shown for value in node.outputs for use in value.uses):
            continue
        weighs = node.op in ("Mul", "MatMul") and not any(x.constant for x in node.inputs)
        if not (weighs or node.op in SELECTIONS or node.op in ("Where", "Shape")):
            shown.add(node)
    return shown


def _selects_rows(node: Node) -> bool:
    """Whether the node may read a part of a computed matrix, of which nothing else reads more."""
    if node.op == "ortpy.Conv":
        taps = (node.inputs[1].shape or ())[2:]
        return set(taps) == {1} and max(node.attrs["strides"], default=1) > 1
    if node.op not in ("Gather", "Slice") or node.inputs[0].producer is None:
        return False
    before, after = list(node.inputs[0].shape or ()), list(node.output.shape or ())
    keeps_columns = len(before) > 1 and before[-1:] == after[-1:]
    is_wide = keeps_columns and isinstance(before[-1], int) and before[-1] >= LEAST_WIDTH
    return is_wide and all(use.op == node.op for use in node.inputs[0].uses)
