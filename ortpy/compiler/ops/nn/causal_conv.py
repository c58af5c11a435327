"""CausalConvWithState: a short depthwise convolution that keeps its last inputs as a state."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, composite, operator
from ortpy.errors import InvalidGraph
from ortpy.errors import NotImplemented as Unsupported
from ortpy.runtime.plan import Recipe

SWAP = (0, 2, 1)


def _facts(node: Node) -> list[Fact]:
    x, weights = node.inputs[:2]
    batch, _, channels = x.shape if x.rank == 3 else (None,) * 3
    taps = weights.shape[0] if weights.shape else None
    history = (taps - 1) * node.attrs["dilation"] if isinstance(taps, int) and taps else None
    return [Fact(x.dtype, x.shape), Fact(x.dtype, [batch, channels, history])]


@operator(domain=INTERNAL, facts=_facts)
def causal_conv(
    x: Value, weights: Value, bias: Value | None = None, past: Value | None = None, *, dilation: int
) -> Recipe:
    """x is channels-last, so the transposes that a model puts around the operator cancel."""
    return kernels.CausalConv(dilation)


def _convolve(
    g: Builder, x: Value, node: Node, past: Value | None, activation: str, dilation: int
) -> list[Value]:
    if activation not in ("none", "silu", "swish") or dilation < 1:
        raise InvalidGraph("activation must be none, silu or swish, and dilation at least 1")
    by_tap = g.Transpose(g.Squeeze(node.inputs[1], [1]), perm=[1, 0])
    operands = x, by_tap, node.input(2), past
    y, present = g.several(f"{INTERNAL}.CausalConv", 2, *operands, dilation=dilation)
    return [y if activation == "none" else g.Swish(y), present]


@composite(since=27)
def causal_conv_with_state(
    g: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    node: Node,
) -> list[Value]:
    y, present = _convolve(g, g.Transpose(input, perm=SWAP), node, past_state, activation, dilation)
    return [g.Transpose(y, perm=SWAP), present]


@composite("CausalConvWithState", domain=MICROSOFT)
def contrib_causal_conv_with_state(
    g: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_channels_last: int = -1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
    node: Node,
) -> list[Value]:
    for_gpus = "input_channel_offset input_channels state_length state_update_capacity state_window"
    used = [name for name in for_gpus.split() if node.attrs[name]]
    used += ["ndim"] * (ndim != 1) + ["state_channels_last"] * (state_channels_last != -1)
    if used:
        raise Unsupported(f"ortpy supports only the default {' and '.join(used)}")
    if not channels_last:
        return causal_conv_with_state(
            g,
            input,
            weight,
            activation=activation,
            dilation=dilation,
            past_state=past_state,
            node=node,
        )
    has_one_channel_axis = rank_of(input, (3, 4, 5)) == 3

    def flat(x: Value) -> Value:
        if has_one_channel_axis:
            return x
        return g.Reshape(x, g.Concat([0, 0], g.Shape(weight, end=1), axis=0))

    past = past_state and g.Transpose(flat(past_state), perm=SWAP)
    y, present = _convolve(g, flat(input), node, past, activation, dilation)
    results = [y, g.Transpose(present, perm=SWAP)]
    if has_one_channel_axis:
        return results
    return [g.Reshape(x, g.Concat([0, 0], g.Shape(input, start=2), axis=0)) for x in results]
