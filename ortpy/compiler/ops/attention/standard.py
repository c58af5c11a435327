"""Attention and rotary embedding: the fused kernels, and the standard's operators on them.

Composites split and merge heads with plain Reshapes and Transposes. The attention pass then turns
those into views, just as it does for attention that an exporter has spelt out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ortpy._kernels.attention.fused_attention import MASK_LIMIT
from ortpy._kernels.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT8
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.facts import broadcast_shapes
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.compiler.ops.attention.scoring import Mask, Scoring, length_of
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe

ATTENTION, ROTARY = f"{INTERNAL}.Attention", f"{INTERNAL}.Rotary"
RELATIVE_BIAS = f"{INTERNAL}.RelativeBias"
MASKS, OFFSETS, ROWS = slice(3, 6), 6, 9  # among the inputs of ATTENTION
SWAP_HEADS = (0, 2, 1, 3)
CACHE_TYPES = (*HALVES, INT8)  # besides float32, in which the kernel reads keys and values

# The stages at which the scores can be an output.
PRODUCT, CAPPED, MASKED, WEIGHTS = range(4)


def _attention_facts(node: Node) -> Fact:
    shapes = [value.shape for value in node.inputs[:3]]
    if node.attrs["views"] or None in shapes:
        return Fact(node.inputs[0].dtype)
    query, key, value = shapes
    shared = (1, 1, 1) if node.attrs["grouped"] else (1, 1)
    others = [(*shape[: -len(shared)], *shared) for shape in (key, value)]
    if not node.attrs["grouped"]:  # only masks that an exporter has spelt out widen the scores
        others += [mask.shape for mask in node.inputs[3:ROWS] if mask is not None]
    scores = broadcast_shapes((*query[:-1], 1), *others)
    if scores and node.attrs["packed_queries"]:  # the masks have the sizes of the padded batch
        scores[0] = scores[-2] = None
    return Fact(node.inputs[0].dtype, scores and [*scores[:-1], value[-1]])


@operator("Attention", domain=INTERNAL, facts=_attention_facts)
def fused_attention(
    query: Value,
    transposed_key: Value,
    value: Value,
    mask: Value | None = None,
    second_mask: Value | None = None,
    third_mask: Value | None = None,
    offsets: Value | None = None,
    lengths: Value | None = None,
    sinks: Value | None = None,
    rows: Value | None = None,
    *sizes: Value,
    views: Any = (),
    mask_rules: Any = (),
    scale: float = 1.0,
    scales_by_depth: int = 0,
    softcap: float = 0.0,
    left: int = -1,
    right: int = -1,
    grouped: int = 0,
    short_masks: int = 0,
    zeroed_rows: str = "none",
    packed_queries: int = 0,
    balanced: int = 0,
    precision: str = "float32",
) -> Recipe:
    return kernels.Attention(
        *(views, mask_rules, scale, bool(scales_by_depth), softcap, left, right),
        *(bool(grouped), bool(short_masks), zeroed_rows, precision == "int16"),
        packed_queries=bool(packed_queries),
        balanced=bool(balanced),
    )


def _rotary_facts(node: Node) -> Fact:
    x, cos, sin = node.inputs[:3]
    if node.attrs["views"] or None in (x.shape, cos.shape, sin.shape):
        return Fact(x.dtype)
    return Fact(x.dtype, broadcast_shapes(x.shape, (*cos.shape[:-1], 1), (*sin.shape[:-1], 1)))


@operator("Rotary", domain=INTERNAL, facts=_rotary_facts)
def rotary(
    x: Value,
    cos: Value,
    sin: Value,
    *sizes: Value,
    views: Any = (),
    width: int = 0,
    interleaved: int = 0,
    doubled: int = 0,
) -> Recipe:
    return kernels.Rotary(views[0] if views else (), width, bool(interleaved), bool(doubled))


def split_heads(g: Builder, x: Value, heads: int | None) -> Value:
    """[batch, sequence, hidden] as [batch, sequence, heads, size]."""
    if heads is None or heads <= 0:
        raise InvalidGraph(f"inputs of rank 3 need a positive number of heads, not {heads}")
    if x.rank not in (None, 3):
        raise InvalidGraph(f"expected an input of rank 3, but one has rank {x.rank}")
    if x.shape and isinstance(hidden := x.shape[2], int):
        if hidden % heads:
            raise InvalidGraph(f"a hidden size of {hidden} does not divide into {heads} heads")
        return g.Reshape(x, [0, 0, heads, hidden // heads])
    return g.Reshape(x, [0, 0, heads, -1])


def join_heads(g: Builder, x: Value) -> Value:
    """[batch, sequence, heads, size] as [batch, sequence, hidden]."""
    sizes = [dim for dim in (x.shape or ())[2:] if isinstance(dim, int)]
    return g.Reshape(x, [0, 0, math.prod(sizes) if len(sizes) == 2 else -1])


def swap_heads(g: Builder, x: Value) -> Value:
    return g.Transpose(x, perm=SWAP_HEADS)


def per_sequence(g: Builder, x: Value) -> Value:
    return g.Reshape(x, [-1, 1, 1, 1])


def attend(
    g: Builder,
    heads: Sequence[Value],
    scoring: Scoring,
    scores_at: int | None = None,
    precision: int | None = None,
) -> list[Value]:
    """The output for a query, key and value of [batch, heads, sequence, size], then the scores."""
    query, key, value = heads
    rounds_weights = precision in HALVES and precision != query.dtype
    if scores_at is not None or rounds_weights or FLOAT64 in (query.dtype, value.dtype):
        from ortpy.compiler.ops.attention.plain import attend_plainly

        return attend_plainly(g, heads, scoring, scores_at or PRODUCT, precision)
    if value.dtype != query.dtype:
        query, key, value = (g.Cast(x, to=FLOAT32) for x in heads)
    masks = [mask.value for mask in scoring.masks]
    output = g.op(
        *(ATTENTION, query, g.Transpose(key, perm=[0, 1, 3, 2]), value),
        *masks,
        *[None] * (MASK_LIMIT - len(masks)),
        *(scoring.offsets, scoring.lengths, scoring.sinks),
        mask_rules=[mask[1:] for mask in scoring.masks],
        scale=1.0 if scoring.scale is None else scoring.scale,
        scales_by_depth=scoring.scale is None,
        softcap=max(scoring.softcap, 0.0),
        left=scoring.left,
        right=scoring.right,
        grouped=1,
        short_masks=scoring.short_masks,
        zeroed_rows="hidden",
    )
    return [output if query is heads[0] else g.Cast(output, to=heads[0].dtype)]


def wants(node: Node, index: int) -> bool:
    return index < len(node.outputs) and bool(node.outputs[index].uses)


@composite(since=23)
def attention(
    g: Builder,
    Q: Value,
    K: Value,
    V: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    node: Node,
) -> list[Value]:
    if (past_key is None) != (past_value is None):
        raise InvalidGraph("past_key and past_value must be given together")
    if min(left_window_size, right_window_size) < -1:
        raise InvalidGraph("a window size must be -1 or more")
    if not PRODUCT <= qk_matmul_output_mode <= WEIGHTS:
        raise InvalidGraph(f"qk_matmul_output_mode is {qk_matmul_output_mode}, not 0 to 3")
    is_flat = rank_of(Q, (3, 4)) == 3 if q_num_heads else Q.rank == 3
    if is_flat:
        Q = swap_heads(g, split_heads(g, Q, q_num_heads))
        K, V = (swap_heads(g, split_heads(g, x, kv_num_heads)) for x in (K, V))
    offsets = lengths = None
    if nonpad_kv_seqlen is not None:
        lengths = per_sequence(g, nonpad_kv_seqlen)
        offsets = g.Sub(lengths, length_of(g, node.inputs[0], 1 if is_flat else 2))
    if past_key is not None:
        offsets = length_of(g, past_key, 2)
        K, V = g.Concat(past_key, K, axis=2), g.Concat(past_value, V, axis=2)
    if attn_mask is not None and attn_mask.dtype not in (BOOL, Q.dtype):
        attn_mask = g.Cast(attn_mask, to=Q.dtype)
    right = 0 if is_causal else right_window_size
    scoring = Scoring(
        scale,
        softcap,
        masks=[] if attn_mask is None else [Mask(attn_mask)],
        short_masks=node.version >= 24,
        offsets=offsets if max(left_window_size, right) >= 0 else None,
        left=left_window_size,
        right=right,
        lengths=lengths,
    )
    scores_at = qk_matmul_output_mode if wants(node, 3) else None
    output, *scores = attend(g, (Q, K, V), scoring, scores_at, softmax_precision)
    return [join_heads(g, swap_heads(g, output)) if is_flat else output, K, V, *scores]


def rotate(
    g: Builder, x: Value, tables: Sequence[Value], heads_axis: int, width: int, interleaved: int
) -> Value:
    """Rotates x of rank 4 by cosines and sines of [batch, sequence, pairs]."""
    cos, sin = (g.Unsqueeze(table, [heads_axis]) for table in tables)
    return g.op(ROTARY, x, cos, sin, width=width, interleaved=interleaved)


@composite(since=23)
def rotary_embedding(
    g: Builder,
    X: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Value:
    if rotary_embedding_dim < 0:
        raise InvalidGraph(f"rotary_embedding_dim is {rotary_embedding_dim}")
    tables = [cos_cache, sin_cache]
    if position_ids is not None:
        tables = [g.Gather(table, position_ids) for table in tables]
    if (X.rank is None and not num_heads) or rank_of(X, (3, 4)) == 4:
        return rotate(g, X, tables, 1, rotary_embedding_dim, interleaved)
    x = split_heads(g, X, num_heads)
    return join_heads(g, rotate(g, x, tables, 2, rotary_embedding_dim, interleaved))
