"""The size of an attention head, where a model declares its caches without one."""

from __future__ import annotations

from ortpy.compiler.graph.load import open_model
from ortpy.compiler.passes.pipeline import SIMPLIFY
from ortpy.compiler.passes.rewrite import rewrite
from ortpy.compiler.passes.simplify import expand

# By operator: the place of the past keys, which the past values follow, and the attribute that
# counts the query's heads.
ATTENTION = {
    "Attention": (4, "q_num_heads"),
    "com.microsoft.GroupQueryAttention": (3, "num_heads"),
    "com.microsoft.MultiHeadAttention": (6, "num_heads"),
}


def head_sizes(path: str) -> dict[str, int]:
    """By the name of a cache, the width of its node's queries over the number of their heads."""
    with open_model(path) as file:
        graph = file.read().graph
        expand.check(graph)
        readers = [node for node in graph.nodes if node.op in ATTENTION]
        layouts = []
        for node in readers:
            place, count = ATTENTION[node.op]
            is_packed = node.input(1) is None  # the keys and values follow the queries
            heads = (node.attrs[count] or 1) + 2 * is_packed * node.attrs.get("kv_num_heads", 0)
            layouts.append(([cache.name for cache in node.inputs[place:][:2] if cache], heads))
        # Outputs are what one can follow through the passes that work out shapes.
        graph.sink.set_inputs([node.inputs[0] for node in readers])
        rewrite(graph, SIMPLIFY, refresh_facts=True)
    found = dict[str, int]()
    for query, (caches, heads) in zip(graph.outputs, layouts, strict=True):
        if query.shape and isinstance(width := query.shape[-1], int):
            found |= dict.fromkeys(caches, width // heads if query.rank == 3 else width)
    return found
