"""The order of the passes."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Graph
from ortpy.compiler.passes.attention.recognise import absorb_around_attention, recognise_attention
from ortpy.compiler.passes.cpu import concatenations, inner_product, layout
from ortpy.compiler.passes.fuse import activations, linear, norms
from ortpy.compiler.passes.fuse.chains import fuse_chains
from ortpy.compiler.passes.quantised.integer_kernels import fuse_quantised
from ortpy.compiler.passes.rewrite import Rules, rewrite
from ortpy.compiler.passes.rows import leave_out_rows
from ortpy.compiler.passes.simplify import arithmetic as simplify_arithmetic
from ortpy.compiler.passes.simplify import control as simplify_control
from ortpy.compiler.passes.simplify import expand, fold, loops, phase
from ortpy.compiler.passes.simplify import shapes as simplify_shapes
from ortpy.compiler.passes.simplify.duplicates import merge_duplicates
from ortpy.compiler.passes.simplify.halves import widen_halves
from ortpy.compiler.passes.simplify.share_sizes import share_sizes
from ortpy.runtime.settings import Tuning

SIMPLIFY = Rules(
    expand.rules,
    fold.rules,
    simplify_shapes.rules,
    simplify_arithmetic.rules,
    simplify_control.rules,
    loops.rules,
)


def optimise(graph: Graph, tuning: Tuning) -> None:
    expand.check(graph)
    first = SIMPLIFY if tuning.simplify else expand.rules
    rewrite(graph, Rules(first, phase.rules), refresh_facts=True)
    widen_halves(graph)
    if not tuning.simplify:
        return
    merge_duplicates(graph)
    rewrite(graph, SIMPLIFY, refresh_facts=True)
    share_sizes(graph)
    rewrite(graph, SIMPLIFY)
    if not tuning.fuse:
        return
    rewrite(graph, Rules(activations.rules, norms.rules))
    recognise_attention(graph)
    leave_out_rows(graph)
    absorb_around_attention(graph)
    rewrite(graph, Rules(SIMPLIFY, layout.layout_rules(), norms.layout_rules))
    fuse_quantised(graph)
    if tuning.winograd:
        linear.allow_winograd(graph)
    rewrite(graph, Rules(fold.quantiser_rules, linear.rules))
    if tuning.precision != "float32":
        from ortpy.compiler.passes.cpu.precision import lower_precision

        lower_precision(graph, tuning)
    rewrite(graph, concatenations.rules)
    merge_duplicates(graph)
    if tuning.winograd and not tuning.deterministic and inner_product.has_spare_adders():
        inner_product.use_spare_adders(graph)
    fuse_chains(graph)
    loops.hoist_invariants(graph)
