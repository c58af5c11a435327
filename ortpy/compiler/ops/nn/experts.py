"""Mixtures of experts: each token goes through the k small networks that a router picks."""

from __future__ import annotations

import math
from typing import NamedTuple

from ortpy._kernels.dtypes import FLOAT32
from ortpy._kernels.gemm.n_bits_gemm import integer_block
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, composite
from ortpy.compiler.ops.nn.expert_products import Part, packed_block
from ortpy.compiler.ops.quantised.n_bits import INT8_ACCURACY
from ortpy.errors import InvalidGraph
from ortpy.errors import NotImplemented as Unsupported

ACTIVATIONS = ("relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu")
BEFORE_THE_FIRST = -(1 << 63)


class Layer(NamedTuple):
    """One matrix for each expert. `bits` is 0 for floats."""

    weights: Value
    bias: Value | None
    scales: Value | None = None
    zeros: Value | None = None
    bits: int = 0


def _wide(g: Builder, x: Value) -> Value:
    return x if x.dtype == FLOAT32 else g.Cast(x, to=FLOAT32)


def _last_size(x: Value) -> int:
    return size if x.shape and isinstance(size := x.shape[-1], int) else 0


def _choose(g: Builder, scores: Value, k: int) -> list[Value]:
    """The k best scores and their experts. As in onnxruntime, a tie goes to the later expert."""
    if k < 1:
        raise InvalidGraph(f"k must be at least 1, not {k}")
    backwards = g.Slice(scores, [-1], [BEFORE_THE_FIRST], [1], [-1])
    best, from_the_end = g.several("TopK", 2, backwards, [k], axis=1)
    return [best, g.Sub(g.Sub(g.Shape(scores, start=1), 1), from_the_end)]


def _normalised(g: Builder, weights: Value) -> Value:
    total = g.ReduceSum(weights, [1])
    return g.Div(weights, g.Where(g.Equal(total, 0), g.constant(1), total))


def _activate(g: Builder, node: Node, gate: Value, linear: Value | None) -> Value:
    kind, limit = node.attrs["activation_type"], node.attrs["swiglu_limit"]
    if kind == "swiglu" and linear is not None:
        clamps_after, is_limited = node.attrs["swiglu_limit_after_activation"], limit < math.inf
        gate = g.Min(gate, limit) if is_limited and not clamps_after else gate
        gate = g.Swish(gate, alpha=node.attrs["activation_alpha"])
        gate = g.Min(gate, limit) if is_limited and clamps_after else gate
        linear = g.Clip(linear, -limit, limit) if is_limited else linear
        return g.Mul(gate, g.Add(linear, node.attrs["activation_beta"]))
    if kind in ("gelu", "geglu"):
        gate = g.Gelu(gate, approximate="tanh")
    elif kind != "identity":
        gate = g.Swish(gate) if kind == "silu" else g.Relu(gate)
    gate = g.Mul(gate, gate) if kind == "relu2" else gate
    return gate if linear is None else g.Mul(gate, linear)


def _mixture(
    g: Builder, node: Node, choices: Value, weights: Value, layers: list[Layer], rounds_rows: bool
) -> Value:
    """`layers` are the first, the second, and perhaps a third that multiplies the first."""
    kind, fusion = node.attrs["activation_type"], node.attrs["swiglu_fusion"]
    if kind not in ACTIVATIONS or fusion not in (0, 1, 2):
        raise InvalidGraph(f"the activation {kind!r} with swiglu_fusion {fusion} is unknown")
    x, router = node.inputs[:2]
    tokens, experts, ends, rows = g.several(f"{INTERNAL}.GroupByExpert", 4, choices, router)

    def project(source: Value, depth: int, layer: Layer, part: Part) -> Value:
        block = 0
        if rounds_rows and layer.scales:
            block = packed_block(layer.weights, layer.scales, layer.zeros, layer.bits, depth)
        bits = 4 if layer.bits <= 4 else 8
        if block := block and integer_block(bits, block):
            source = g.op(
                f"{INTERNAL}.QuantiseForNBits", source, depth=depth, block=block, bits=bits
            )
        operands = source, ends, layer.weights, layer.scales, layer.zeros
        y = g.op(
            f"{INTERNAL}.ExpertProduct",
            *operands,
            part=part,
            depth=depth,
            bits=layer.bits,
            x_block=block,
        )
        bias = layer.bias
        if bias is None or (bias.constant and not bias.constant.array().any()):
            return y
        if part.ways > 1:
            split = g.Reshape(bias, [0, -1, 2] if part.is_interleaved else [0, 2, -1])
            index = g.constant(part.which, experts.dtype)
            bias = g.Gather(split, index, axis=2 if part.is_interleaved else 1)
        return g.Add(y, g.Gather(_wide(g, bias), experts))

    first, second, *third = layers
    hidden = _last_size(x) or _stated_width(second)
    flat = g.Reshape(
        _wide(g, x), g.Concat(g.Shape(router, end=1), g.Shape(x, start=-1), axis=0), allowzero=1
    )
    grouped = g.Gather(flat, tokens)
    linear: Value | None
    if kind in ("swiglu", "geglu") and not third:
        halves = [Part(index, 2, fusion != 2) for index in (0, 1)]
        gate, linear = (project(grouped, hidden, first, half) for half in halves)
    else:
        gate = project(grouped, hidden, first, Part())
        linear = project(grouped, hidden, third[0], Part()) if third else None
    results = project(_activate(g, node, gate, linear), _last_size(gate), second, Part())
    y = g.Reshape(g.op(f"{INTERNAL}.MixExperts", results, rows, weights), g.Shape(x), allowzero=1)
    return y if x.dtype == FLOAT32 else g.Cast(y, to=x.dtype)


def _stated_width(layer: Layer) -> int:
    shape = (layer.scales or layer.weights).shape or ()
    return shape[1] if len(shape) > 1 and isinstance(shape[1], int) else 0


@composite("MoE", domain=MICROSOFT)
def mixture_of_experts(
    g: Builder,
    input: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_experts_bias: Value | None = None,
    fc2_experts_weights: Value | None = None,
    fc2_experts_bias: Value | None = None,
    fc3_experts_weights: Value | None = None,
    fc3_experts_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    node: Node,
) -> Value:
    if fc2_experts_weights is None:
        raise InvalidGraph("it lacks its input 'fc2_experts_weights'")
    layers = [
        Layer(fc1_experts_weights, fc1_experts_bias),
        Layer(fc2_experts_weights, fc2_experts_bias),
    ]
    layers += [Layer(fc3_experts_weights, fc3_experts_bias)] if fc3_experts_weights else []
    weights, choices = _choose(g, g.Softmax(_wide(g, router_probs), axis=1), k)
    weights = _normalised(g, weights) if normalize_routing_weights else weights
    return _mixture(g, node, choices, weights, layers, False)


@composite("QMoE", domain=MICROSOFT)
def quantised_mixture_of_experts(
    g: Builder,
    input: Value,
    router_probs: Value,
    fc1_experts_weights: Value,
    fc1_scales: Value | None = None,
    fc1_experts_bias: Value | None = None,
    fc2_experts_weights: Value | None = None,
    fc2_scales: Value | None = None,
    fc2_experts_bias: Value | None = None,
    fc3_experts_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_experts_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    *floating_point_scales: Value | None,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
    node: Node,
) -> Value:
    """The scales' shapes tell the block size."""
    if quant_type != "int":
        raise Unsupported(f"ortpy runs experts of the quant_type 'int', not {quant_type!r}")
    if weights_prepacked == 1:
        raise Unsupported("the weights are laid out for a GPU (weights_prepacked)")
    layers = []
    for n in range(3 if fc3_experts_weights else 2):
        stack, scales, bias = (node.input(2 + 3 * n + i) for i in range(3))
        bits = node.attrs[f"fc{n + 1}_expert_weight_bits"] or expert_weight_bits
        if stack is None or scales is None or bits not in (2, 3, 4, 8):
            raise InvalidGraph(f"fc{n + 1} needs weights of 2, 3, 4 or 8 bits, and their scales")
        layers.append(Layer(stack, bias, scales, node.input(11 + n), bits))
    best, choices = _choose(g, _wide(g, router_probs), k)
    if router_weights is None:  # onnxruntime's CPU kernel normalises these, whatever it is told
        weights = g.Softmax(best, axis=1)
    else:
        weights = g.GatherElements(_wide(g, router_weights), choices, axis=1)
        weights = _normalised(g, weights) if normalize_routing_weights else weights
    return _mixture(g, node, choices, weights, layers, accuracy_level == INT8_ACCURACY)


@composite(domain=MICROSOFT)
def gated_add(
    g: Builder, X: Value, Y: Value, gate: Value, gate_weight: Value | None = None
) -> Value:
    """Adds a shared expert's result to the mixture's."""
    gate = gate if gate_weight is None else g.Sigmoid(g.MatMul(gate, gate_weight))
    return g.Add(X, g.Mul(Y, gate))
