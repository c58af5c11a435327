"""com.microsoft's GroupQueryAttention: a decoder's attention, with its rotation and its cache."""

from __future__ import annotations

import math

from ortpy import errors
from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import MICROSOFT, composite
from ortpy.compiler.ops.attention.caches import APPEND, APPEND_TO_WINDOW, Quantisation
from ortpy.compiler.ops.attention.contrib import cut
from ortpy.compiler.ops.attention.scoring import Mask, Scoring, length_of, positions
from ortpy.compiler.ops.attention.standard import (
    MASKED,
    WEIGHTS,
    attend,
    join_heads,
    per_sequence,
    rotate,
    split_heads,
    swap_heads,
    wants,
)
from ortpy.compiler.ops.nn.norm import normalise_layers


def _resident_columns(g: Builder, bias: Value, origins: Value, count: Value) -> Value:
    """The bias has a column for each position; a window's cache starts at `origins`."""
    columns = g.Min(g.Add(origins, positions(g, count)), g.Sub(length_of(g, bias, 3), 1))
    bias = g.Expand(bias, g.Shape(origins))
    columns = g.Expand(columns, g.Concat(g.Shape(bias, end=3), [1], axis=0))
    return g.GatherElements(bias, columns, axis=3)


def _normalise_heads(g: Builder, x: Value, weight: Value, epsilon: float) -> Value:
    return normalise_layers(g, "RMSNorm", (x, weight, None), -1, epsilon)[0]


@composite(domain=MICROSOFT)
def group_query_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    node: Node,
) -> list[Value]:
    if (q_norm_weight is None) != (k_norm_weight is None):
        raise errors.InvalidGraph("q_norm_weight and k_norm_weight must be given together")
    if seqlens_k is None or total_sequence_length is None:
        raise errors.InvalidGraph("seqlens_k and total_sequence_length are required")
    if kv_num_heads <= 0 or num_heads % kv_num_heads:
        raise errors.InvalidGraph(f"{num_heads} heads cannot share {kv_num_heads} heads of keys")
    if sliding_window_cache and (past_key is None or past_value is None or not causal):
        raise errors.InvalidGraph("sliding_window_cache needs past_key, past_value and causal")
    if wants(node, 3) and qk_output not in (1, 2):
        raise errors.InvalidGraph(f"output_qk needs a qk_output of 1 or 2, not {qk_output}")
    if wants(node, 3) and sliding_window_cache:
        raise errors.NotImplemented("output_qk cannot be combined with sliding_window_cache")
    dtype, group = query.dtype, num_heads // kv_num_heads
    added = length_of(g, query, 1)
    appended = added if key is None else length_of(g, key, 1)  # none, if layers share a cache
    if key is None or value is None:
        heads = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = cut(g, split_heads(g, query, sum(heads)), heads, 2)
    else:
        query = split_heads(g, query, num_heads)
        key, value = (split_heads(g, x, kv_num_heads) for x in (key, value))
    if q_norm_weight is not None and k_norm_weight is not None:
        query = _normalise_heads(g, query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
        key = _normalise_heads(g, key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)

    lengths = g.Add(g.Cast(per_sequence(g, seqlens_k), to=INT64), 1)
    counts = [added, appended]
    if query_seqlens is not None:
        counts = [g.Cast(per_sequence(g, query_seqlens), to=INT64)] * 2
    # A padded prompt is longer than its sequence.
    offsets, starts = (g.Max(g.Sub(lengths, count), 0) for count in counts)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise errors.InvalidGraph("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            position_ids = g.Add(g.Reshape(offsets, [-1, 1]), positions(g, added))
        tables = [g.Gather(table, position_ids) for table in (cos_cache, sin_cache)]
        query, key = (rotate(g, x, tables, 2, -1, rotary_interleaved) for x in (query, key))

    keys_as, values_as = (
        Quantisation.of(g, kind, step, past, kv_cache_bit_width, kv_num_heads)
        for kind, step, past in (
            (k_quant_type, k_scale, past_key),
            (v_quant_type, v_scale, past_value),
        )
    )
    visible, present = [], []
    for new, past, form in ((key, past_key, keys_as), (value, past_value, values_as)):
        new = form.store(g, new) if form else new
        if sliding_window_cache:
            operands = new, starts, lengths, offsets, past
            read, origins, cache = g.several(
                APPEND_TO_WINDOW, 3, *operands, window=local_window_size
            )
        else:
            read = cache = g.op(APPEND, new, starts, total_sequence_length, past)
        visible.append(form.integers(g, read) if form else read)
        present.append(cache)
    if sliding_window_cache:
        offsets, lengths = g.Sub(offsets, origins), g.Sub(lengths, origins)
        if attention_bias is not None:
            count = length_of(g, visible[0], 2)
            attention_bias = _resident_columns(g, attention_bias, origins, count)
    if keys_as:
        query = keys_as.rescale(g, query, group)

    sinks = g.constant(0, query.dtype) if smooth_softmax == 1 else None
    scoring = Scoring(
        scale or None,
        softcap,
        masks=[] if attention_bias is None else [Mask(attention_bias)],
        short_masks=True,
        offsets=offsets,
        left=local_window_size - 1 if local_window_size > 0 else -1,
        right=0 if causal else -1,
        lengths=lengths,
        sinks=sinks if head_sink is None else g.Reshape(head_sink, [-1, 1, 1]),
    )
    scores_at = {1: MASKED, 2: WEIGHTS}[qk_output] if wants(node, 3) else None
    output, *scores = attend(g, (swap_heads(g, query), *visible), scoring, scores_at)
    output = swap_heads(g, output)
    if values_as:
        output = values_as.rescale(g, output, group)
    if scores:  # for the positions so far, however much room the cache has
        total = g.Cast(g.Reshape(total_sequence_length, [1]), to=INT64)
        scores = [g.Slice(scores[0], [0], total, [3])]
    if scores_at == MASKED:  # hidden scores are given as zeros
        scores = [g.Where(g.Equal(x, -math.inf), g.constant(0, x.dtype), x) for x in scores]
    output, *scores = (
        x if x.dtype == dtype else g.Cast(x, to=dtype) for x in (join_heads(g, output), *scores)
    )
    return [output, *present, *scores]
