"""Attention in plain operators: for double, and for models that ask to see the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortpy._kernels.dtypes import BOOL, FLOAT32, FLOAT64
from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.attention.scoring import Mask, Scoring, length_of, positions


def attend_plainly(
    g: Builder, heads: Sequence[Value], scoring: Scoring, scores_at: int, precision: int | None
) -> list[Value]:
    dtype = heads[0].dtype
    wide = FLOAT64 if FLOAT64 in (dtype, heads[2].dtype) else FLOAT32
    query, key, value = (g.Cast(x, to=wide) for x in heads)
    key, value = (_for_each_query_head(g, x, query) for x in (key, value))

    product = g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2]))
    if scoring.scale is None:
        product = g.Div(product, g.Sqrt(g.Cast(length_of(g, query, 3), to=wide)))
    else:
        product = g.Mul(product, scoring.scale)
    capped = product
    if scoring.softcap > 0:
        capped = g.Mul(g.Tanh(g.Div(product, scoring.softcap)), scoring.softcap)
    masked = capped
    for mask in (*scoring.masks, *_masks_by_position(g, query, key, scoring)):
        masked = g.Add(masked, _terms(g, mask, key, wide, scoring.short_masks))
    weights = _softmax(g, masked, scoring.sinks, precision or wide)
    results = g.MatMul(weights, value), (product, capped, masked, weights)[scores_at]
    return [g.Cast(result, to=dtype) for result in results]


def _for_each_query_head(g: Builder, x: Value, query: Value) -> Value:
    heads = length_of(g, query, 1)
    group = g.Concat([1, 1], g.Div(heads, length_of(g, x, 1)), [1, 1], axis=0)
    shape = g.Concat(length_of(g, x, 0), heads, g.Shape(x, start=2), axis=0)
    return g.Reshape(g.Expand(g.Unsqueeze(x, [2]), group), shape, allowzero=1)


def _masks_by_position(g: Builder, query: Value, key: Value, scoring: Scoring) -> list[Mask]:
    keys = positions(g, length_of(g, key, 2))
    queries = g.Unsqueeze(positions(g, length_of(g, query, 2)), [1])
    ahead = g.Sub(keys, queries if scoring.offsets is None else g.Add(queries, scoring.offsets))
    conditions = []
    if scoring.left >= 0:
        conditions.append(g.GreaterOrEqual(ahead, -scoring.left))
    if scoring.right >= 0:
        conditions.append(g.LessOrEqual(ahead, scoring.right))
    if scoring.lengths is not None:
        conditions.append(g.Less(keys, scoring.lengths))
    return [Mask(condition) for condition in conditions]


def _terms(g: Builder, mask: Mask, key: Value, dtype: int, is_short: bool) -> Value:
    if mask.value.dtype == BOOL:
        terms = g.Where(mask.value, g.constant(0, dtype), g.constant(mask.fill, dtype))
    else:
        terms = g.Cast(mask.value, to=dtype)
    if not is_short or terms.rank == 0:
        return terms
    missing = g.Max(g.Sub(length_of(g, key, 2), g.Shape(terms, start=-1)), [0])
    return g.Pad(terms, g.Concat([0], missing, axis=0), -math.inf, [-1])


def _softmax(g: Builder, scores: Value, sinks: Value | None, precision: int) -> Value:
    """Rows in which every key is hidden get weights of zero."""
    dtype, candidates = scores.dtype, scores
    if sinks is not None:
        shape = g.Concat(g.Shape(scores, end=3), [1], axis=0)
        candidates = g.Concat(g.Expand(g.Cast(sinks, to=dtype), shape), scores, axis=3)
    weights = g.Cast(g.Softmax(g.Cast(candidates, to=precision), axis=-1), to=dtype)
    if sinks is not None:
        return g.Slice(weights, [1], g.Shape(weights, start=3), [3])
    is_hidden = g.Equal(g.ReduceMax(scores, [-1]), -math.inf)
    return g.Where(is_hidden, g.constant(0, dtype), weights)
