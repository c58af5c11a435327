"""Passes that leave out rows: those that nothing reads, and a batch's padding.

The tests here are cheap, so that a model that cannot gain imports none of the passes.
"""

from __future__ import annotations

from ortpy.compiler.graph.ir import Graph, Node


def leave_out_rows(graph: Graph) -> None:
    if any(map(_selects_rows, graph.walk())):
        from ortpy.compiler.passes.rows.unread import compute_only_read_rows

        compute_only_read_rows(graph)


def _selects_rows(node: Node) -> bool:
    """Whether the node may read a part of a computed matrix, of which nothing else reads more."""
    if node.op == "ortpy.Conv":
        taps = (node.inputs[1].shape or ())[2:]
        return set(taps) == {1} and max(node.attrs["strides"], default=1) > 1
    if node.op not in ("Gather", "Slice") or node.inputs[0].producer is None:
        return False
    before, after = node.inputs[0].shape or (), node.output.shape or ()
    keeps_columns = len(before) > 1 and before[-1:] == after[-1:]
    return keeps_columns and all(use.op == node.op for use in node.inputs[0].uses)
