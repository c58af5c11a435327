"""Refuses what cannot run, and replaces composite operators by their expansions."""

from __future__ import annotations

from ortpy import errors
from ortpy._kernels.errors import Lines
from ortpy.compiler.graph.ir import NEWEST, Graph, Node
from ortpy.compiler.opdef.builder import Builder, NeedsRank
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.opdef.registry import find
from ortpy.compiler.passes.rewrite import COMPOSITE, Results, Rules

NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "com.microsoft": 1}
SAVED_FOR_ONE_CPU = (
    "onnxruntime saved this file for one CPU: the weights of its com.microsoft.nchwc operators are "
    "laid out for that CPU's vectors. Load the original model, or save it again with "
    "graph_optimization_level at ORT_ENABLE_EXTENDED or below."
)

rules = Rules()


def unsupported_nodes(graph: Graph) -> list[Node]:
    """One node for each operator and version that ortpy lacks."""
    distinct = {(node.op, node.version): node for node in reversed(list(graph.walk()))}
    return [
        node
        for (op, version), node in sorted(distinct.items())
        if NEWEST > version > NEWEST_OPSETS.get(op.rpartition(".")[0], version)
        or not find(op, version)
    ]


def check(graph: Graph) -> None:
    if unsupported := unsupported_nodes(graph):
        lines = [f"ortpy cannot run {len(unsupported)} of the model's operators:"]
        for node in unsupported:
            domain, _, name = node.op.rpartition(".")
            where = f"domain {domain or 'ai.onnx'}, version {node.version}"
            lines.append(f"  {name} ({where}), as in node '{node.origins[0].name}'")
        if any(node.op.startswith("com.microsoft.nchwc.") for node in unsupported):
            lines.append(SAVED_FOR_ONE_CPU)
        raise errors.NotImplemented(Lines.of(*lines))
    for node in graph.walk():
        operator_of(node).signature.complete(node)


@rules.on(COMPOSITE)
def expand(g: Builder, node: Node) -> Results:
    try:
        results: Results = operator_of(node).call(node, g)
    except NeedsRank as need:
        from ortpy.compiler.passes.simplify.by_rank import branch_on_rank

        return branch_on_rank(g, node, need)
    return results
