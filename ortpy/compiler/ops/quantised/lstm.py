"""onnxruntime's LSTM with 8-bit weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder, rank_of
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, Lowered, composite, operator
from ortpy.compiler.ops.nn.recurrent import (
    DIRECTIONS,
    USUAL_ACTIVATIONS,
    cell_settings,
    recurrent_facts,
)
from ortpy.compiler.ops.quantised.quantise import BYTES
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

GATES = 4


class Quantised(NamedTuple):
    """[directions, inputs, gates], with factors for each direction or for each of its gates."""

    quantised: Value
    scale: Value
    zero: Value

    def real(self, g: Builder) -> Value:
        """In the layout of the standard LSTM."""
        scale, zero = (g.Unsqueeze(x, [1, 2] if rank_of(x, (1, 2)) == 1 else [1]) for x in self[1:])
        centred = g.Sub(g.Cast(self.quantised, to=FLOAT32), g.Cast(zero, to=FLOAT32))
        return g.Transpose(g.Mul(centred, scale), perm=[0, 2, 1])

    def can_pack(self, directions: int, width: int) -> bool:
        quantised, scale, zero = self
        if not all(x.constant and x.constant.size for x in self) or not quantised.shape:
            return False
        return (
            (quantised.rank, *quantised.shape[::2]) == (3, directions, width)
            and quantised.dtype in BYTES
            and (scale.dtype, zero.dtype) == (FLOAT32, quantised.dtype)
            and {scale.shape, zero.shape} <= {(directions,), (directions, width)}
        )

    def arrays(self) -> list[Array]:
        """The quantised values, then the scales and zero points as [directions, gates]."""
        quantised, *factors = (np.asarray(x.array()) for x in self)
        shape = quantised.shape[::2]
        return [quantised, *(np.broadcast_to(x.reshape(len(x), -1), shape) for x in factors)]


@composite("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    g: Builder, X: Value, W: Value, R: Value, *rest: Value | None, node: Node, **attrs: Any
) -> list[Value]:
    factors = [value for value in rest[5:] if value]
    if len(rest) != 9 or len(factors) != 4:
        raise InvalidGraph("the weights need scales and zero points")
    bias, *state = rest[:5]
    w, r = Quantised(W, *factors[:2]), Quantised(R, *factors[2:])
    directions = DIRECTIONS.get(attrs.get("direction", "forward"), 0)
    hidden = attrs.get("hidden_size") or 0
    width, count = GATES * hidden, len(node.outputs)
    fits = w.can_pack(directions, width) and r.can_pack(directions, width)
    if bias and (bias.constant is None or bias.shape != (directions, 2 * width)):
        fits = False
    if not fits or R.shape != (directions, hidden, width):
        return g.several("LSTM", count, X, w.real(g), r.real(g), bias, *state, **attrs)

    quantised, scales, zeros = w.arrays()
    x, x_scale, x_zero = g.several("DynamicQuantizeLinear", 3, X)
    shift = bias and np.asarray(bias.array()).reshape(directions, 2, width).sum(1).ravel()
    gates = g.op(
        "ortpy.IntegerProduct",
        *(
            x,
            np.concatenate(quantised, axis=1),
            x_zero,
            zeros.ravel(),
            x_scale,
            scales.ravel(),
            shift,
        ),
    )
    defaults = dict.fromkeys(("activation_alpha", "activation_beta", "activations", "clip"))
    attrs = {**defaults, "direction": "forward", "layout": 0, **attrs}
    return g.several("ortpy.ByteLSTM", count, gates, r.scale, R, r.zero, *state, **attrs)


@operator("ByteLSTM", domain=INTERNAL, facts=recurrent_facts)
def byte_lstm(
    gates: Value, scale: Value, R: Value, zero: Value, *state: Value | None, **attrs: Any
) -> Lowered:
    """`gates` is the input after W and both biases. `state` is what follows B in an LSTM."""
    activations, options = cell_settings(attrs, USUAL_ACTIVATIONS)
    packed = tuple(map(_pack, *Quantised(R, scale, zero).arrays()))
    kernel = kernels.Recurrent(
        GATES, attrs["hidden_size"], activations, packed=packed, **options._asdict()
    )
    return Lowered(kernel, [gates, None, None, None, *state])


def _pack(quantised: Array, scales: Array, zeros: Array) -> Recipe:
    weights = kernels.IntegerWeights(kernels.IntegerFormat(), quantised.T, zeros, 1, True, True)
    return kernels.ByteProduct(kernels.IntegerGemm(weights, None, scales), *quantised.shape)
