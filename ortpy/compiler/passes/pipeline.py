"""The order of the passes. Each is imported only for a graph in which it may find work, because
importing them all takes longer than compiling a small model.
"""

from __future__ import annotations

from ortpy._kernels.dtypes import HALVES
from ortpy.compiler.graph.ir import Graph, Node
from ortpy.compiler.passes.rewrite import WITH_BODIES, Rules, imported, rewrite
from ortpy.compiler.passes.simplify import expand, fold
from ortpy.runtime.settings import Tuning

ARITHMETIC = "Add Sub Mul Div"
COMPARISONS = "Equal Less LessOrEqual Greater GreaterOrEqual"
MOVES = "Concat Expand Flatten Identity Pad Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
PRODUCTS = "ortpy.Linear ortpy.JoinedLinear ortpy.Conv"
ATTENTION = "ortpy.Attention ortpy.Rotary"
QUANTISED = (
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear ortpy.IntegerProduct "
    "ortpy.FedIntegerProduct"
)

SIMPLIFY = Rules(
    expand.rules,
    fold.rules,
    Rules.deferred("simplify.one_hot_products.rules", "MatMul"),
    Rules.deferred(
        "simplify.shapes.rules", f"{ARITHMETIC} {MOVES} DepthToSpace SpaceToDepth Max Min Where"
    ),
    Rules.deferred(
        "simplify.arithmetic.rules", f"{ARITHMETIC} {COMPARISONS} And Or Xor Cast Max Min Pow Where"
    ),
    Rules.deferred(
        "simplify.control.rules", f"{WITH_BODIES} If ConcatFromSequence SequenceAt SequenceInsert"
    ),
    Rules.deferred("simplify.loops.rules", "Loop Scan"),
)
ACTIVATIONS = Rules.deferred("fuse.activations.rules", "Mul Div")
NORMS = Rules.deferred("fuse.norms.rules", f"{ARITHMETIC} Reshape")
NORM_LAYOUTS = Rules.deferred("fuse.norms.layout_rules", "Add Mul ortpy.GroupNorm")
LINEAR = Rules.deferred("fuse.linear.rules", f"{ARITHMETIC} MatMul ortpy.Conv")


def optimise(graph: Graph, tuning: Tuning) -> None:
    expand.check(graph)
    first = SIMPLIFY if tuning.simplify else expand.rules
    if _has(graph, "Atan"):
        first = Rules(first, imported("simplify.phase.rules"))
    rewrite(graph, first, refresh_facts=True)
    if _has_halves(graph):
        imported("simplify.halves.widen_halves")(graph)
    if tuning.simplify:
        _simplify(graph)
    if tuning.simplify and tuning.fuse:
        _fuse(graph, tuning)
        _specialise(graph, tuning)


def _simplify(graph: Graph) -> None:
    """A pass that teaches the facts something new is handed this, to make the most of them."""
    _merge_duplicates(graph)
    rewrite(graph, SIMPLIFY, refresh_facts=True)
    if _run_if(graph, "Shape", "simplify.share_sizes.share_sizes"):
        rewrite(graph, SIMPLIFY)


def _fuse(graph: Graph, tuning: Tuning) -> None:
    if _has(graph, "ai.onnx.ml.OneHotEncoder"):
        rewrite(graph, imported("fuse.encoded_columns.rules"))
    rewrite(graph, Rules(ACTIVATIONS, NORMS))
    # Attention may be recognised only once its mask is known to have the tokens' sizes. With
    # DeBERTa's position terms that is so as a rule, and otherwise it is tried if some is left.
    if "GatherElements" in _readers_of_products(graph):
        _match_sizes(graph)
    _recognise_attention(graph)
    if _match_sizes(graph):
        _recognise_attention(graph)
    if _has(graph, "Gather Slice ortpy.Conv ortpy.Attention"):
        imported("rows.leave_out_rows")(graph, tuning.skip_padding, _simplify)
    _run_if(graph, ATTENTION, "attention.recognise.absorb_around_attention")
    layout = imported("cpu.layout.layout_rules")() if _has(graph, "Transpose") else Rules()
    rewrite(graph, Rules(SIMPLIFY, layout, NORM_LAYOUTS))
    _run_if(graph, QUANTISED, "quantised.integer_kernels.fuse_quantised")
    if tuning.winograd:
        _run_if(graph, "ortpy.Conv", "fuse.linear.allow_winograd")
    rewrite(graph, Rules(fold.quantiser_rules, LINEAR))


def _match_sizes(graph: Graph) -> bool:
    may_be_masked = len(graph.inputs) > 1 and _has(graph, "Softmax") and _has(graph, "Transpose")
    if matched := may_be_masked and imported("rows.match_sizes_of_plain_attention")(graph):
        _simplify(graph)
    return bool(matched)


def _readers_of_products(graph: Graph) -> set[str]:
    return {use.op for node in graph.nodes if node.op == "MatMul" for use in node.output.uses}


def _recognise_attention(graph: Graph) -> None:
    after_products = _readers_of_products(graph)
    if "GatherElements" in after_products:
        rewrite(graph, imported("attention.relative_bias.rules"))
    if "Pad" in after_products:
        imported("attention.relative_attention.recognise_relative_attention")(graph)
    if _has(graph, f"Neg {ATTENTION}") or any(map(_weighs_something, graph.walk())):
        imported("attention.recognise.recognise_attention")(graph)


def _weighs_something(node: Node) -> bool:
    """A classifier has a Softmax too, but only returns it."""
    if node.op != "Softmax":
        return False
    readers = {use.op for use in node.output.uses}
    return not readers <= {"Return", "ArgMax"}


def _specialise(graph: Graph, tuning: Tuning) -> None:
    """Chooses among this CPU's kernels, and then fuses elementwise steps into them."""
    if _has(graph, "ortpy.Conv ortpy.ConvTranspose ortpy.MaxPool"):
        rewrite(graph, imported("cpu.windows.rules"))
    if tuning.precision != "float32":
        imported("cpu.precision.lower_precision")(graph, tuning)
    if _has(graph, "Concat") and _has(graph, "ortpy.Conv ortpy.MaxPool"):
        rewrite(graph, imported("cpu.concatenations.rules"))
    _merge_duplicates(graph)
    if tuning.winograd and not tuning.deterministic and _has(graph, f"{PRODUCTS} ortpy.Attention"):
        from ortpy.compiler.passes.cpu import inner_product

        if inner_product.has_spare_adders():
            inner_product.use_spare_adders(graph)
    if _has_several_steps(graph):
        has_convolutions = _has(graph, "ortpy.Conv")
        imported("fuse.chains.fuse_chains")(graph)
        if has_convolutions:
            imported("cpu.staging.stage_pointwise_inputs")(graph)
    _run_if(graph, "Loop Scan", "simplify.loops.hoist_invariants")


def _run_if(graph: Graph, ops: str, name: str) -> bool:
    """Runs the pass of that name if the graph has one of these operators."""
    if applies := _has(graph, ops):
        imported(name)(graph)
    return applies


def _has(graph: Graph, ops: str) -> bool:
    return not set(ops.split()).isdisjoint([node.op for node in graph.walk()])


def _has_halves(graph: Graph) -> bool:
    return any(x and x.dtype in HALVES for node in graph.walk() for x in node.inputs)


def _has_several_steps(graph: Graph) -> bool:
    return len(graph.nodes) > 1 or any(node.graphs for node in graph.nodes)


def _merge_duplicates(graph: Graph) -> None:
    if _has_several_steps(graph):
        imported("simplify.duplicates.merge_duplicates")(graph)
