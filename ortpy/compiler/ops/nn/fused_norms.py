"""The normalisations that onnxruntime's transformer optimiser writes.

They expand to plain steps, which the passes fuse again: the sum joins the product before it.
"""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import INT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import MICROSOFT, composite
from ortpy.compiler.ops.nn.norm import normalise_layers, wants_any
from ortpy.errors import InvalidGraph


def _normalise_sum(
    g: Builder, op: str, node: Node, bias: Value | None, beta: Value | None
) -> list[Value]:
    x, skip, gamma = node.inputs[:3]
    total = g.Add(g.Add(x, bias) if bias else x, skip)
    wanted, epsilon = wants_any(node.outputs[1:3]), node.attrs["epsilon"]
    y, *statistics = normalise_layers(g, op, (total, gamma, beta), -1, epsilon, statistics=wanted)
    return [y, *(statistics or (y, y)), total]  # nothing reads the stand-ins


@composite(domain=MICROSOFT)
def skip_layer_normalization(
    g: Builder,
    input: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Value]:
    return _normalise_sum(g, "LayerNorm", node, bias, beta)


@composite(domain=MICROSOFT)
def skip_simplified_layer_normalization(
    g: Builder,
    input: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Value]:
    return _normalise_sum(g, "RMSNorm", node, bias, None)


@composite("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    g: Builder,
    X: Value,
    scale: Value,
    gate: Value,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """Each group of as many entries as `scale` has is normalised on its own."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise InvalidGraph(f"activation must be silu, swish or sigmoid, not {activation!r}")
    width = g.Shape(scale)
    count = g.Div(g.Shape(X, start=-1), width)
    groups = g.Reshape(X, g.Concat(g.Shape(X, end=-1), count, width, axis=0), allowzero=1)
    y = normalise_layers(g, "RMSNorm", (groups, scale, None), -1, epsilon)[0]
    opened = g.Sigmoid(gate) if activation == "sigmoid" else g.Swish(gate)
    return g.Mul(g.Reshape(y, g.Shape(X), allowzero=1), opened)


@composite(domain=MICROSOFT)
def embed_layer_normalization(
    g: Builder,
    input_ids: Value,
    segment_ids: Value | None = None,
    word_embedding: Value | None = None,
    position_embedding: Value | None = None,
    segment_embedding: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int | None = None,
) -> list[Value]:
    if word_embedding is None or position_embedding is None or gamma is None:
        raise InvalidGraph("it needs word_embedding, position_embedding and gamma")
    if position_ids is None:
        length = g.Gather(g.Shape(input_ids), np.int64(1))
        position_ids = g.Range(0, length, 1)
    total = g.Add(g.Gather(word_embedding, input_ids), g.Gather(position_embedding, position_ids))
    if segment_ids is not None:
        total = g.Add(total, g.Gather(segment_embedding, segment_ids))
    if mask is None:
        lengths = g.Expand(np.int32(0), g.Shape(input_ids, end=1))
    else:
        lengths = g.ReduceSum(g.Cast(g.Equal(mask, 1), to=INT32), [1], keepdims=0)
    return [normalise_layers(g, "LayerNorm", (total, gamma, beta), -1, epsilon)[0], lengths, total]
