"""CausalConvWithState, whose function body in the standard serves only fixed weight shapes."""

from __future__ import annotations

from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import composite
from ortpy.errors import InvalidGraph

TO_THE_END = (1 << 63) - 1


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
) -> list[Value]:
    if activation not in ("none", "silu", "swish") or dilation < 1:
        raise InvalidGraph("activation must be none, silu or swish, and dilation at least 1")
    length, taps = g.Shape(input, start=2), g.Shape(weight, start=2)
    history = g.Mul(g.Sub(taps, 1), dilation)
    if past_state is None:
        padded = g.Pad(input, g.Concat([0, 0], history, [0, 0, 0], axis=0))
    else:
        state_shape = g.Concat(g.Shape(input, end=2), history, axis=0)
        checked = g.Reshape(past_state, state_shape, allowzero=1)
        padded = g.Concat(checked, input, axis=2)

    if weight.shape and isinstance(channels := weight.shape[0], int) and channels:
        # One position too many, since a convolution cannot give none.
        y = g.Conv(padded, weight, bias, group=channels, dilations=[dilation], pads=[0, 1])
        y = g.Slice(y, [0], [-1], [2])
    else:
        starts, offsets = (g.Range(g.Mul(n, 0), n, 1) for n in map(g.Squeeze, (length, taps)))
        positions = g.Add(g.Unsqueeze(starts, [1]), g.Mul(offsets, dilation))
        y = g.ReduceSum(g.Mul(g.Gather(padded, positions, axis=2), weight), [3], keepdims=0)
        y = y if bias is None else g.Add(y, g.Unsqueeze(bias, [1]))
    y = y if activation == "none" else g.Swish(y)
    return [y, g.Slice(padded, length, [TO_THE_END], [2])]
