"""The attention operators of com.microsoft."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ortpy import errors
from ortpy._kernels.dtypes import FLOAT32, INT64
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.registry import MICROSOFT, composite
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.attention.caches import SharedBuffers
from ortpy.compiler.ops.attention.scoring import Mask, Scoring, length_of, positions
from ortpy.compiler.ops.attention.standard import (
    MASKED,
    attend,
    join_heads,
    per_sequence,
    rotate,
    split_heads,
    swap_heads,
    wants,
)

ROTARY_BASE = 10000.0
MAX_ROTARY_WIDTH = 1 << 16  # a table of frequencies is made at load


def _refuse(**features: object) -> None:
    if used := [name for name, value in features.items() if value]:
        raise errors.NotImplemented(f"ortpy does not support its {' or '.join(used)}")


def cut(g: Builder, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    if x.shape and isinstance(size := x.shape[axis], int) and size != sum(sizes):
        raise errors.InvalidGraph(f"a size of {size} does not divide into {list(sizes)}")
    return g.several("Split", len(sizes), x, list(sizes), axis=axis)


def _padding_mask(g: Builder, mask: Value, batch: Value, total: Value, fill: float) -> Mask:
    """From ones and zeros, or from each sequence's end, perhaps followed by each one's start."""
    if rank_of(mask, (2, 1, 3)) == 1:
        mask = g.Cast(mask, to=INT64)
        twice, keys = g.Add(batch, batch), positions(g, total)
        starts = g.Slice(g.Concat(mask, mask, axis=0), batch, twice)
        starts = g.Where(g.Equal(g.Shape(mask), twice), starts, [0])
        before_end = g.Less(keys, per_sequence(g, g.Slice(mask, [0], batch)))
        return Mask(g.And(before_end, g.GreaterOrEqual(keys, per_sequence(g, starts))), fill=fill)
    if mask.rank not in (2, 3):
        raise errors.NotImplemented(f"the padding mask must have rank 1, 2 or 3, not {mask.rank}")
    return Mask(g.Unsqueeze(g.Greater(mask, 0), [1, 2] if mask.rank == 2 else [1]), fill=fill)


def _are_equally_long(query: Value, key: Value) -> bool:
    return bool(query.shape and key.shape and query.shape[2] == key.shape[2])


def _causal_mask(g: Builder, query: Value, total: Value, offset: Value | None) -> Mask:
    """As in onnxruntime, the last query sees every key, even where there are more new keys."""
    count = length_of(g, query, 2)
    queries = g.Unsqueeze(positions(g, count), [1])
    own = queries if offset is None else g.Add(queries, offset)
    last_seen = g.Where(g.Equal(queries, g.Sub(count, 1)), total, own)
    return Mask(g.LessOrEqual(positions(g, total), last_seen))


def _attend_with_past(
    g: Builder,
    source: Value,
    heads: Sequence[Value],
    past: Sequence[Value],
    padding: Value | None,
    bias: Value | None,
    unidirectional: int,
    scale: float | None,
    fill: float,
    scores_at: int | None = None,
    buffers: SharedBuffers | None = None,
) -> list[Value]:
    """Sizes are read from `source`, the keys before their heads are split: those stay views."""
    query, key, value = heads
    added = length_of(g, source, 2 if source.rank == 4 else 1)
    seen, total, present = None, added, [key, value]
    if past:
        seen = buffers.length(g) if buffers else length_of(g, past[0], 2)
        total = g.Add(seen, added)
    if buffers:
        present = [buffers.append(g, *pair, total) for pair in zip(past, present, strict=True)]
        key, value = (buffers.read(g, cache, total) for cache in present)
    elif past:
        key, value = present = [g.Concat(*pair, axis=2) for pair in zip(past, present, strict=True)]
    masks = (
        [] if padding is None else [_padding_mask(g, padding, length_of(g, source, 0), total, fill)]
    )
    offsets = seen if unidirectional else None
    if unidirectional and not _are_equally_long(query, heads[1]):
        masks.append(_causal_mask(g, query, total, offsets))
        unidirectional, offsets = 0, None
    scoring = Scoring(
        scale or None,
        masks=masks if bias is None else [*masks, Mask(bias)],
        offsets=offsets,
        right=0 if unidirectional else -1,
        short_masks=bool(buffers),
        lengths=total if buffers else None,
    )
    output, *scores = attend(g, (query, key, value), scoring, scores_at)
    scores = [g.Slice(x, [0], total, [3]) if buffers else x for x in scores]
    return [join_heads(g, swap_heads(g, output)), *present, *scores]


def _fixed_tables(g: Builder, qkv: Value, past: Value | None, width: int) -> list[Value]:
    """GPT-NeoX's cosines and sines, for the tokens that follow the past."""
    steps = positions(g, length_of(g, qkv, 1))
    steps = steps if past is None else g.Add(steps, length_of(g, past, 3))
    frequencies = (ROTARY_BASE ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = g.Mul(g.Cast(g.Unsqueeze(steps, [0, 2]), to=FLOAT32), frequencies)
    return [g.Cos(angles), g.Sin(angles)]


def attend_packed(
    g: Builder,
    qkv: Value,
    sizes: Sequence[int],
    mask_index: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    unidirectional: int,
    scale: float | None,
    mask_filter_value: float,
    rotary_width: int = 0,
) -> list[Value]:
    """Attention after its projection. Without `sizes`, query, key and value are equally wide."""
    parts = cut(g, qkv, sizes, 2) if sizes else g.several("Split", 3, qkv, axis=2, num_outputs=3)
    heads = [split_heads(g, part, num_heads) for part in parts]
    if rotary_width:
        tables = _fixed_tables(g, qkv, past, rotary_width)
        heads[:2] = [rotate(g, x, tables, 2, rotary_width, 0) for x in heads[:2]]
    heads = [swap_heads(g, x) for x in heads]
    halves = [] if past is None else [g.Gather(past, g.constant(i, INT64)) for i in (0, 1)]
    output, key, value = _attend_with_past(
        g, qkv, heads, halves, mask_index, attention_bias, unidirectional, scale, mask_filter_value
    )
    return [output, g.Concat(g.Unsqueeze(key, [0]), g.Unsqueeze(value, [0]), axis=0)]


@composite(domain=MICROSOFT)
def attention(
    g: Builder,
    input: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Value]:
    _refuse(past_present_share_buffer=past_present_share_buffer)
    qkv = g.MatMul(input, weights)
    if weights.shape and isinstance(width := weights.shape[-1], int):
        qkv_hidden_sizes = qkv_hidden_sizes or (width // 3,) * 3
    rotary_width = 0
    if do_rotary:
        if not qkv_hidden_sizes:
            raise errors.NotImplemented("do_rotary needs weights of a known width")
        head_size = qkv_hidden_sizes[0] // num_heads
        rotary_width = rotary_embedding_dim or head_size
        if rotary_width % 2 or not 0 < rotary_width <= min(head_size, MAX_ROTARY_WIDTH):
            raise errors.InvalidGraph(
                f"cannot rotate {rotary_width} of a head's {head_size} values"
            )
    return attend_packed(
        *(g, qkv if bias is None else g.Add(qkv, bias), qkv_hidden_sizes),
        *(mask_index, past, attention_bias),
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
        rotary_width=rotary_width,
    )


def _unpack(g: Builder, packed: Value, count: int) -> list[Value]:
    """[batch, sequence, heads, count, size] as that many of [batch, sequence, hidden]."""
    return [join_heads(g, g.Gather(packed, g.constant(i, INT64), axis=3)) for i in range(count)]


@composite(domain=MICROSOFT)
def multi_head_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    node: Node,
) -> list[Value]:
    if key is None:
        query, key, value = _unpack(g, query, 3)
    elif value is None:
        key, value = _unpack(g, key, 2)
    return _attend_projected(
        *(g, (query, key, value), bias, key_padding_mask, attention_bias),
        *((past_key, past_value), past_sequence_length, cache_indirection),
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        fill=mask_filter_value,
        scores_at=MASKED if wants(node, 3) else None,
    )


@composite(domain=MICROSOFT)
def decoder_masked_multi_head_attention(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    mask_index: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    beam_width: Value | None = None,
    cache_indirection: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    node: Node,
) -> list[Value]:
    """MultiHeadAttention for one token. The beam width shows in the shape of the indirection."""
    if key is None or value is None:
        query, key, value = g.several("Split", 3, query, axis=2, num_outputs=3)
    if past_present_share_buffer and past_key is not None and past_sequence_length is None:
        raise errors.InvalidGraph("past_present_share_buffer needs past_sequence_length")
    return _attend_projected(
        *(g, (query, key, value), bias, mask_index, attention_bias),
        *((past_key, past_value), past_sequence_length, cache_indirection),
        num_heads=num_heads,
        unidirectional=0,
        scale=scale,
        fill=mask_filter_value,
        scores_at=MASKED if wants(node, 3) else None,
    )


def _attend_projected(
    g: Builder,
    projections: Sequence[Value],
    bias: Value | None,
    padding: Value | None,
    attention_bias: Value | None,
    caches: Sequence[Value | None],
    past_length: Value | None,
    indirection: Value | None,
    *,
    num_heads: int,
    unidirectional: int,
    scale: float,
    fill: float,
    scores_at: int | None,
) -> list[Value]:
    query, key, value = projections
    # Keys and values of rank 4 are a cache, which has its bias already.
    flat = [query] if rank_of(key, (3, 4)) == 4 else [query, key, value]
    if bias is not None:
        bounds = accumulate([g.Shape(x, start=2) for x in flat], g.Add, initial=g.constant([0]))
        flat = [g.Add(x, g.Slice(bias, *at)) for x, at in zip(flat, pairwise(bounds), strict=True)]
    heads = [swap_heads(g, split_heads(g, x, num_heads)) for x in flat]
    if key.rank == 4:
        heads += [key, value]
    past = [x for x in caches if x is not None]
    if len(past) == 1:
        raise errors.InvalidGraph("past_key and past_value must be given together")
    buffers = SharedBuffers(past_length, indirection) if past and past_length else None
    return _attend_with_past(
        *(g, key, heads, past, padding, attention_bias, unidirectional, scale, fill),
        *(scores_at, buffers),
    )


@composite(domain=MICROSOFT)
def rotary_embedding(
    g: Builder,
    input: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    is_flat = rank_of(input, (3, 4)) != 4
    if rank_of(position_ids, (2, 1, 0)) < 2:  # the position of the first token
        steps = positions(g, length_of(g, input, 1 if is_flat else 2))
        position_ids = g.Unsqueeze(g.Add(steps, position_ids), [0])
    tables = [g.Gather(table, position_ids) for table in (cos_cache, sin_cache)]
    if not is_flat:
        return rotate(g, input, tables, 1, rotary_embedding_dim or -1, interleaved)
    if num_heads:
        x = split_heads(g, input, num_heads)
    else:
        x = g.Reshape(input, g.Concat([0, 0, -1], g.Mul(length_of(g, cos_cache, 1), 2), axis=0))
    return join_heads(g, rotate(g, x, tables, 2, rotary_embedding_dim or -1, interleaved))


@composite("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    g: Builder,
    input: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Ints,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Each pair is turned by one of three positions: in time, in height or in width."""
    pairs = sum(mrope_section)
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not 0 < pairs <= MAX_ROTARY_WIDTH:
        raise errors.InvalidGraph(f"mrope_section must be three counts, not {list(mrope_section)}")
    if mrope_layout not in (0, 1):
        raise errors.InvalidGraph(f"mrope_layout must be 0 or 1, not {mrope_layout}")
    streams = np.repeat([0, 1, 2], mrope_section) * (mrope_layout == 0)
    for stream in (1, 2) if mrope_layout else ():
        streams[stream : 3 * mrope_section[stream] : 3] = stream
    tables = []
    for cache in (cos_cache, sin_cache):
        time, height, width = (
            g.Gather(cache, g.Gather(position_ids, np.int64(i))) for i in range(3)
        )
        table = g.Where(streams == 0, time, g.Where(streams == 1, height, width))
        tables.append(table if scale == 1 else g.Mul(table, scale))
    if rank_of(input, (3, 4)) == 4:
        return rotate(g, input, tables, 1, rotary_embedding_dim, interleaved)
    x = split_heads(g, input, num_heads)
    return join_heads(g, rotate(g, x, tables, 2, rotary_embedding_dim, interleaved))
