"""Turns quantised arithmetic into integer kernels."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Graph
from ortpy.compiler.passes.rewrite import Rules, rewrite
from ortpy.compiler.passes.simplify import fold
from ortpy.compiler.passes.simplify import shapes as simplify_shapes

SIGNS = fold.QUANTISERS | {"DynamicQuantizeLinear", "ortpy.IntegerProduct", "ortpy.CentredMatMul"}


def fuse_quantised(graph: Graph) -> None:
    if not any(node.op in SIGNS for node in graph.walk()):
        return
    # Imported here, so that float models do not wait for them.
    from ortpy.compiler.passes.quantised import dequantise, integer_products, requantise

    # The first walk must not fold DequantizeLinear: products are to get their weights in 8 bits.
    rewrite(graph, Rules(dequantise.rules, simplify_shapes.rules))
    rewrite(graph, Rules(fold.quantiser_rules, integer_products.rules, requantise.rules))
