"""Recognises DeBERTa's position terms, which then join its attention as one more mask.

    GatherElements(query @ P, I) * a  +  Transpose(GatherElements(key @ Q, J)) * b

P and Q hold a vector for each of 512 distances, and are tiled over the batch. I and J say which
distance each pair of positions has, and are expanded over the batch and the heads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ortpy._kernels.dtypes import FLOAT32, INT64
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.sizes import same_shape, same_size
from ortpy.compiler.ops.attention.standard import RELATIVE_BIAS
from ortpy.compiler.ops.tensor.matmul import swap_last_axes
from ortpy.compiler.ops.tensor.movement import permutation
from ortpy.compiler.passes.attention.absorb_views import scaled
from ortpy.compiler.passes.rewrite import Results, Rules

rules = Rules()


class Term(NamedTuple):
    vectors: Value
    table: Value  # [heads, depth, distances]
    indices: Value  # a matrix
    scale: float
    is_transposed: bool


def before_swap(value: Value) -> Value | None:
    """The value before a Transpose of its last two axes."""
    node, rank = value.made_by("Transpose"), value.rank or 0
    is_swap = node and permutation(node) == (*range(rank - 2), rank - 1, rank - 2)
    return node.inputs[0] if node and is_swap else None


def _term(g: Builder, value: Value) -> Term | None:
    scale, is_transposed = 1.0, False
    while value.sole_use:
        if scaling := scaled(value):
            value, scale = scaling[0], scale * scaling[1]
        elif source := before_swap(value):
            value, is_transposed = source, not is_transposed
        else:
            break
    gather, rank = value.made_by("GatherElements"), value.rank or 0
    product = gather and gather.inputs[0].made_by("MatMul")
    if gather is None or product is None or rank < 3 or value.dtype != FLOAT32:
        return None
    if not (value.sole_use and product.output.sole_use and gather.attrs["axis"] in (-1, rank - 1)):
        return None
    vectors, shape = product.inputs[0], gather.inputs[1].shape or ()
    if vectors.shape is None or not same_shape(vectors.shape[:-1], shape[:-1]):
        return None
    table, indices = _table(g, product.inputs[1], vectors), _index_matrix(g, gather.inputs[1])
    return Term(vectors, table, indices, scale, is_transposed) if table and indices else None


def _table(g: Builder, operand: Value, vectors: Value) -> Value | None:
    """The right operand of `vectors` without its repetitions for each sequence."""
    source: Any = before_swap(operand) or operand
    is_swapped, wanted = source is not operand, vectors.shape or ()
    if source.shape is None or source.rank != vectors.rank:
        return None
    if (tile := source.made_by("Tile")) and source.rank == 3:
        if (tile.inputs[1].items or ())[1:] != (1, 1) or not same_size(source.shape[0], wanted[0]):
            return None
        source = tile.inputs[0]
    elif set(source.shape[:-3]) <= {1} and same_size(source.shape[-3], wanted[-3]):
        source = g.Squeeze(source, list(range(len(wanted) - 3))) if len(wanted) > 3 else source
    else:
        return None
    return swap_last_axes(g, source) if is_swapped else source


def _index_matrix(g: Builder, indices: Value) -> Value | None:
    expand = indices.made_by("Expand")
    source: Any = expand.inputs[0] if expand else indices
    if source.dtype != INT64 or source.shape is None or not set(source.shape[:-2]) <= {1}:
        return None
    if not same_shape(source.shape[-2:], (indices.shape or ())[-2:]):
        return None
    return g.Squeeze(source, list(range(source.rank - 2))) if source.rank > 2 else source


@rules.on("Add")
def relative_bias(g: Builder, node: Node) -> Results:
    terms = [term for value in node.inputs if (term := _term(g, value))]
    if len(terms) != 2 or terms[0].is_transposed == terms[1].is_transposed:
        return None
    if not same_shape(*(value.shape for value in node.inputs)):
        return None
    query, key = sorted(terms, key=lambda term: term.is_transposed)
    if not same_size(*((term.vectors.shape or ())[-1] for term in terms)):
        return None
    return g.op(
        *(RELATIVE_BIAS, query.vectors, key.vectors, query.table, key.table),
        *(query.indices, key.indices),
        query_scale=query.scale,
        key_scale=key.scale,
    )
