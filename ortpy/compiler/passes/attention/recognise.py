"""Recognises attention and rotary embedding, however they are spelt.

The arithmetic is matched first, on whatever operands it has. Splitting and merging of heads, in
all its spellings, is then left to `absorb_views`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ortpy._kernels.attention.fused_attention import MASK_LIMIT
from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Graph, Node, Value, scalar_operand
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import broadcast_shapes
from ortpy.compiler.ops.attention.scoring import Mask
from ortpy.compiler.ops.attention.standard import ATTENTION, CACHE_TYPES
from ortpy.compiler.passes.attention import rotary
from ortpy.compiler.passes.attention.absorb_views import MAX_SCALE, absorb_views, scaled
from ortpy.compiler.passes.attention.folded_heads import fold_masks
from ortpy.compiler.passes.attention.masks import is_idle, maskings
from ortpy.compiler.passes.attention.projections import merge_projections
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite

MAX_SCORE_STEPS = 12
HIDING_FILL = -1e30  # as good as minus infinity, beside any score that is not hidden

rules = Rules(rotary.rules)


class Scores(NamedTuple):
    """A product that is scaled, capped and masked, in that order."""

    product: Node
    reshapes: tuple[Node, ...] = ()
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[tuple[Mask, int], ...] = ()  # each with the number of reshapes before it


def recognise_attention(graph: Graph) -> None:
    rewrite(graph, rules)


def absorb_around_attention(graph: Graph) -> None:
    merge_projections(graph)
    if any(node.op == "Cast" and node.inputs[0].dtype in CACHE_TYPES for node in graph.walk()):
        from ortpy.compiler.passes.attention.narrow_caches import absorb_views_and_casts

        absorb_views_and_casts(graph)
    else:
        absorb_views(graph)


def _guarded_softmax(weights: Value) -> tuple[Node | None, str]:
    """The Softmax behind `weights`, and which of its rows a Where then clears.

    They are "nan" for Where(IsNaN(p), 0, p). They are "hidden" for DeBERTa's Where(m, 0, p) after
    p = Softmax(Where(m, lowest, scores)), which changes only the rows that m hides altogether.
    """
    where = weights.made_by("Where")
    if where is None:
        return weights.made_by("Softmax"), "none"
    test, zero, source = where.inputs
    masked = source.producer and source.producer.inputs[0].made_by("Where")
    if masked and masked.inputs[0] is test and source.made_by("Softmax") and source.sole_use:
        fill = scalar_operand(masked, masked.inputs[1]) or 0
        if fill <= HIDING_FILL and scalar_operand(where, zero) == 0:
            return source.producer, "hidden"
    is_nan = test.made_by("IsNaN")
    if is_nan and is_nan.inputs[0] is source and test.sole_use and len(source.uses) == 2:
        return (source.made_by("Softmax") if scalar_operand(where, zero) == 0 else None), "nan"
    return None, "none"


def _trace_scores(value: Value, depth: int = 0) -> Scores | None:
    node = value.producer
    if node is None or value.sole_use is None or depth > MAX_SCORE_STEPS:
        return None
    if node.op == "MatMul":
        return Scores(node)
    if node.op == "Reshape":
        found = _trace_scores(node.inputs[0], depth + 1)
        return found and found._replace(reshapes=(*found.reshapes, node))
    if (scaling := scaled(value)) is not None:
        source, factor = scaling
        tanh = source.made_by("Tanh") if source.sole_use else None
        found = _trace_scores(tanh.inputs[0] if tanh else source, depth + 1)
        if found is None or found.masks or found.softcap:
            return None
        if not 1 / MAX_SCALE < found.scale * factor < MAX_SCALE:
            return None
        return found._replace(scale=found.scale * factor, softcap=factor if tanh else 0.0)
    for source, mask in maskings(node):
        found = _trace_scores(source, depth + 1)
        if found is not None and len(found.masks) < MASK_LIMIT:
            return found._replace(masks=(*found.masks, (mask, len(found.reshapes))))
    return None


@rules.on("MatMul")
def attention(g: Builder, node: Node) -> Results:
    weights, value = node.inputs
    if weights.sole_use is None or weights is value:
        return None
    reshape = weights.made_by("Reshape")
    normalised = reshape.inputs[0] if reshape else weights
    softmax, zeroed_rows = _guarded_softmax(normalised)
    if softmax is None or normalised.sole_use is None:
        return None
    if softmax.attrs["axis"] not in (-1, (normalised.rank or 0) - 1):
        return None
    if (scores := _trace_scores(softmax.inputs[0])) is None:
        return None
    operands = [*scores.product.inputs, value]
    if any(x.dtype != FLOAT32 or (x.rank or 0) < 2 for x in operands):
        return None
    if any(x.constant and x.rank == 2 for x in operands[1:]):
        return None  # a classifier, whose weights are better packed
    masks: list[Value] | None = [mask.value for mask, _ in scores.masks]
    if reshapes := (*scores.reshapes, reshape) if reshape else scores.reshapes:
        placed = [(mask.value, place) for mask, place in scores.masks]
        masks = fold_masks(g, operands, reshapes, placed, len(scores.reshapes))
    if masks is None:
        return None
    mask_rules = [mask[1:] for mask, _ in scores.masks]
    if zeroed_rows == "hidden":
        mask_rules[-1] = (*mask_rules[-1][:2], -math.inf)
    output = g.op(
        ATTENTION,
        *operands,
        *masks,
        mask_rules=mask_rules,
        scale=scores.scale,
        softcap=scores.softcap,
        zeroed_rows=zeroed_rows,
    )
    output.shape = node.output.shape or output.shape
    return output


@rules.on(ATTENTION)
def drop_idle_mask(g: Builder, node: Node) -> Results:
    """Exporters make a mask that hides nothing for a model that has none, such as ViT."""
    if len(node.inputs) != 4 or node.attrs["views"]:
        return None
    query, key, _, mask = node.inputs
    if (
        query.shape is None
        or key.shape is None
        or not is_idle(mask, node.attrs["mask_rules"][0][0])
    ):
        return None
    scores = [*query.shape[:-1], *key.shape[-1:]]
    if broadcast_shapes(mask.shape, scores) != scores or mask.shape[-1:] != key.shape[-1:]:
        return None
    return g.copy(node, *node.inputs[:3], mask_rules=())
