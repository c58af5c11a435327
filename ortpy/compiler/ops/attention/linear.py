"""Linear attention and the gated delta rule, which keep one matrix a head, not a cache."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT64
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, composite, operator
from ortpy.compiler.ops.attention.scoring import length_of
from ortpy.compiler.ops.attention.standard import join_heads, split_heads, wants
from ortpy.errors import InvalidGraph
from ortpy.runtime.plan import Recipe

RECURRENCE = f"{INTERNAL}.LinearAttention"
# Whether each rule takes a decay, and a beta.
RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
MAX_RECORDED = 8


def _facts(node: Node) -> list[Fact]:
    query, value = (x.shape if x.rank == 4 else (None,) * 4 for x in node.inputs[0:3:2])
    heads = max(query[2], value[2]) if type(query[2]) is type(value[2]) is int else None
    sizes = (value[3], query[3]) if node.attrs["by_value"] else (query[3], value[3])
    state = [None if node.input(6) else value[0], value[2], *sizes]
    shapes = (
        [*value[:2], heads, value[3]],
        state,
        [None] * (4 + (node.attrs["records"] == "states")),
    )
    return [Fact(FLOAT32, shape) for shape in shapes[: len(node.outputs)]]


@operator("LinearAttention", domain=INTERNAL, facts=_facts)
def recurrence(
    query: Value,
    key: Value,
    value: Value,
    state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    cu_seqlens: Value | None = None,
    *,
    scale: float,
    by_value: int = 0,
    records: str = "",
    kept: int = -1,
) -> Recipe:
    return kernels.LinearAttention(scale, bool(by_value), records, kept)


def _cast(g: Builder, x: Value, dtype: int = FLOAT32) -> Value:
    return x if x.dtype == dtype else g.Cast(x, to=dtype)


def _check_rule(rule: str, decay: Value | None, beta: Value | None) -> None:
    if rule not in RULES:
        raise InvalidGraph(f"update_rule must be one of {', '.join(RULES)}, not {rule!r}")
    for name, is_needed, given in zip(("decay", "beta"), RULES[rule], (decay, beta), strict=True):
        if is_needed != (given is not None):
            raise InvalidGraph(f"the rule {rule} {'needs' if is_needed else 'takes no'} {name}")


def _heads_of_size(g: Builder, x: Value, heads: int, like: Value) -> Value:
    """[batch, tokens, hidden] in heads as wide as those of `like`; at most `heads` of them."""
    hidden, size = x.shape and x.shape[-1], like.shape and like.shape[-1]
    if isinstance(hidden, int) and isinstance(size, int) and size:
        return split_heads(g, x, min(hidden // size, heads))
    width = length_of(g, like, 3)
    return g.Reshape(x, g.Concat([0, 0], g.Div(length_of(g, x, 2), width), width, axis=0))


def _split(g: Builder, x: Value, heads: int) -> Value:
    """As `split_heads`, for sequences that may be empty too."""
    if heads <= 0 or (x.shape and isinstance(x.shape[-1], int)):
        return split_heads(g, _cast(g, x), heads)
    size = g.Div(length_of(g, x, 2), heads)
    return g.Reshape(_cast(g, x), g.Concat([0, 0, heads], size, axis=0))


def _attend_flat(
    g: Builder, node: Node, operands: list[Value | None], heads: int, kept: int | None
) -> list[Value]:
    """For operands whose heads lie side by side. With `kept`, the last states are an output."""
    query, key, value = node.inputs[:3]
    past, decay, beta = (x and _cast(g, x) for x in operands)
    query = _split(g, query, node.attrs["q_num_heads"])
    y, *states = g.several(
        *(RECURRENCE, 2 + (kept is not None), query),
        *(_heads_of_size(g, _cast(g, key), heads, query), _split(g, value, heads), past),
        *(decay and _split(g, g.Exp(decay), heads), beta),
        scale=node.attrs["scale"],
        records="" if kept is None else "states",
        kept=kept or -1,
    )
    if y.shape and all(isinstance(size, int) for size in y.shape[2:]):
        y = join_heads(g, y)
    else:
        y = g.Reshape(y, g.Concat([0, 0], g.ReduceProd(g.Shape(y, start=2)), axis=0))
    dtype = node.inputs[0].dtype
    return [
        _cast(g, y, dtype),
        *(_cast(g, x, (operands[0] or node.inputs[0]).dtype) for x in states),
    ]


@composite(since=27)
def linear_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    node: Node,
) -> list[Value]:
    _check_rule(update_rule, decay, beta)
    kept = -1 if wants(node, 2) else None
    return _attend_flat(g, node, [past_state, decay, beta], v_num_heads or kv_num_heads, kept)


@composite("LinearAttention", domain=MICROSOFT)
def contrib_linear_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
    node: Node,
) -> list[Value]:
    # onnxruntime passes over a gate that the rule does not use.
    takes_decay, takes_beta = RULES.get(update_rule, (False, False))
    decay, beta = decay if takes_decay else None, beta if takes_beta else None
    _check_rule(update_rule, decay, beta)
    if not 0 <= state_window <= MAX_RECORDED:
        raise InvalidGraph(f"state_window must be 0 to {MAX_RECORDED}, not {state_window}")
    if not state_window:
        return _attend_flat(g, node, [past_state, decay, beta], kv_num_heads, None)
    past = past_state and g.Gather(past_state, np.int64(state_window - 1))
    y, _, states = _attend_flat(g, node, [past, decay, beta], kv_num_heads, state_window)
    return [y, g.Transpose(states, perm=[1, 0, 2, 3, 4])]


@composite(domain=MICROSOFT)
def linear_attention_gate(
    g: Builder, a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> list[Value]:
    decay = _cast(g, g.Mul(g.Softplus(g.Add(_cast(g, a), dt_bias)), decay_scale), a.dtype)
    return [decay] if b is None else [decay, g.Sigmoid(b)]


def _unpack(g: Builder, packed: Value, state: Value) -> list[Value]:
    """Query, key and value as [batch, tokens, heads, size]. The state tells their sizes."""
    heads, value_size, size = (length_of(g, state, axis) for axis in (1, 2, 3))
    value_width = g.Mul(heads, value_size)
    width = g.Div(g.Sub(length_of(g, packed, 2), value_width), 2)
    parts = g.several("Split", 3, packed, g.Concat(width, width, value_width, axis=0), axis=2)
    sizes = size, size, value_size
    return [
        g.Reshape(x, g.Concat([0, 0, -1], n, axis=0)) for x, n in zip(parts, sizes, strict=True)
    ]


def _activate_decay(g: Builder, decay: Value, node: Node) -> Value:
    """The logarithms of the factors, as [batch, tokens, heads, 1 or size]."""
    activation, a_log, dt_bias = node.attrs["gate_activation"], node.input(7), node.input(8)
    if activation == "none":
        return decay
    if activation not in ("softplus", "qwen", "sigmoid", "kda") or not a_log or not dt_bias:
        raise InvalidGraph(
            "gate_activation must be none, or softplus or sigmoid with a_log and dt_bias"
        )
    speed = g.Unsqueeze(g.Exp(a_log), [1])
    shifted = g.Add(decay, g.Reshape(dt_bias, g.Concat(g.Shape(a_log), [-1], axis=0)))
    if activation in ("softplus", "qwen"):
        return g.Mul(g.Softplus(shifted), g.Neg(speed))
    return g.Mul(g.Sigmoid(g.Mul(shifted, speed)), node.attrs["gate_lower_bound"])


def _captured(g: Builder, node: Node, factors: list[Value], bounds: Value | None) -> Value:
    """The decays, keys and updates of as many of each sequence's first tokens as it asks for."""
    capacity, counts, is_active = node.attrs["state_update_capacity"], node.input(9), node.input(10)
    if counts is None:
        raise InvalidGraph("state_update_capacity needs capture_count")
    counts = g.Cast(
        counts if is_active is None else g.Mul(counts, g.Abs(g.Sign(is_active))), to=INT64
    )
    total = g.ReduceProd(g.Shape(factors[1], end=2))
    if bounds is None:
        step = g.Squeeze(length_of(g, factors[1], 1))
        bounds = g.Range(g.constant(0, INT64), g.Add(g.Squeeze(total), 1), step)
    starts, ends = g.Slice(bounds, [0], [-1]), g.Slice(bounds, [1], g.Shape(bounds))
    tokens = g.Add(g.Unsqueeze(starts, [1]), np.arange(capacity, dtype=np.int64))
    is_real = g.Less(tokens, g.Unsqueeze(g.Min(g.Add(starts, counts), ends), [1]))
    rows = g.Where(is_real, tokens, total)
    padded = (g.Pad(g.Flatten(x, axis=2), [0, 0, 1, 0]) for x in factors)
    return g.Concat(*(g.Flatten(g.Gather(x, rows)) for x in padded), axis=1)


@composite(domain=MICROSOFT)
def gated_delta_net(
    g: Builder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    initial_state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    capture_count: Value | None = None,
    state_update_active: Value | None = None,
    *,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    update_rule: str = "gated_delta",
    node: Node,
) -> list[Value]:
    _check_rule(update_rule, decay, beta)
    if beta_activation not in ("none", "sigmoid") or not 0 <= state_update_capacity <= MAX_RECORDED:
        raise InvalidGraph("beta_activation or state_update_capacity is out of range")
    is_packed = key is None
    token_axes = rank_of(query, (3, 2) if is_packed else (4, 3)) - (1 if is_packed else 2)
    has_decay_for_each_entry = decay is not None and rank_of(decay, (2, 3, 4)) == token_axes + 2

    def batched(x: Value) -> Value:
        if token_axes == 2:
            return _cast(g, x)
        if cu_seqlens is None and initial_state is None:
            raise InvalidGraph("tokens without a batch axis need cu_seqlens or initial_state")
        batch = [1] if cu_seqlens or not initial_state else length_of(g, initial_state, 0)
        return g.Reshape(_cast(g, x), g.Concat(batch, [-1], g.Shape(x, start=1), axis=0))

    if key is not None and value is not None:
        q, k, v = map(batched, (query, key, value))
    elif initial_state is not None and key is value:
        q, k, v = _unpack(g, batched(query), initial_state)
    else:
        raise InvalidGraph("it needs key and value, or else initial_state to unpack the query")
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in ("sigmoid", "kda") else 1e-12
        q, k = (g.Div(x, g.Sqrt(g.Add(g.ReduceSumSquare(x, [3]), epsilon))) for x in (q, k))
    if decay is not None:
        decay = batched(decay) if has_decay_for_each_entry else g.Unsqueeze(batched(decay), [3])
        decay = g.Exp(_activate_decay(g, decay, node))
    if beta is not None:
        beta = g.Sigmoid(batched(beta)) if beta_activation == "sigmoid" else batched(beta)
    bounds = cu_seqlens and g.Cast(cu_seqlens, to=INT64)
    captures = bool(state_update_capacity) and wants(node, 2)
    y, state, *updates = g.several(
        *(RECURRENCE, 2 + captures, q, k, v, initial_state, decay, beta, bounds),
        scale=scale,
        by_value=1,
        records="updates" if captures else "",
    )
    if token_axes == 1:
        y = g.Reshape(y, g.Concat([-1], g.Shape(y, start=2), axis=0))
    if captures:
        decay = decay or g.Expand(np.float32(1), g.Shape(v, end=3))
        captured = _captured(g, node, [decay, k, *updates], bounds)
    else:
        captured = g.ConstantOfShape(g.Concat(length_of(g, state, 0), [0], axis=0))
    return [_cast(g, y, query.dtype), state, captured]
