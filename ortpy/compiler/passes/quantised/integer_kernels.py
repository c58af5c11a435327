"""Turns quantised arithmetic into integer kernels."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Graph
from ortpy.compiler.passes.quantised import dequantise, integer_products, requantise
from ortpy.compiler.passes.rewrite import Rules, rewrite
from ortpy.compiler.passes.simplify import fold
from ortpy.compiler.passes.simplify import shapes as simplify_shapes


def fuse_quantised(graph: Graph) -> None:
    # The first walk must not fold DequantizeLinear: products are to get their weights in 8 bits.
    rewrite(graph, Rules(dequantise.rules, simplify_shapes.rules))
    rewrite(graph, Rules(fold.quantiser_rules, integer_products.rules, requantise.rules))
