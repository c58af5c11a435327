"""The experimental operators that ONNX dropped at opset 9 or 10, and early zoo models still use."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import numpy_type
from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import composite
from ortpy.compiler.opdef.signature import Floats, Ints
from ortpy.errors import InvalidGraph


@composite()
def affine(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return g.Add(g.Mul(x, alpha), beta)


@composite()
def scale(g: Builder, input: Value, *, scale: float = 1.0) -> Value:
    return g.Mul(input, scale)


@composite()
def image_scaler(g: Builder, input: Value, *, scale: float = 1.0, bias: Floats = ()) -> Value:
    by_channel = np.array(bias or [0], numpy_type(input.dtype)).reshape(-1, 1, 1)
    return g.Add(g.Mul(input, scale), by_channel)


@composite()
def scaled_tanh(g: Builder, input: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return g.Mul(g.Tanh(g.Mul(input, beta)), alpha)


@composite()
def parametric_softplus(g: Builder, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return g.Mul(g.Softplus(g.Mul(x, beta)), alpha)


@composite()
def crop(g: Builder, input: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`scale` is the height and width to keep, whatever the right and bottom borders are."""
    if len(border) != 4 or len(scale) not in (0, 2) or min(border) < 0 or min((*scale, 1)) < 1:
        raise InvalidGraph(
            f"border must be 4 sizes and scale 2, but they are {list(border)} and {list(scale)}"
        )
    left, top, right, bottom = border
    if not scale:
        return g.Pad(input, [0, 0, -top, -left, 0, 0, -bottom, -right])
    kept = g.Slice(input, [top, left], [top + scale[0], left + scale[1]], [2, 3])
    return g.Reshape(kept, [0, 0, *scale])  # fails if the image is too small, as Slice does not


@composite()
def dynamic_slice(
    g: Builder, data: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    return g.Slice(data, starts, ends, axes)


@composite("MeanVarianceNormalization", until=8)
def mean_variance_normalization_1(
    g: Builder, input: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    axes = [0, 1, 2, 3] if across_channels else [0, 2, 3]
    if normalize_variance:
        return g.MeanVarianceNormalization(input, axes=axes)
    return g.Sub(input, g.ReduceMean(input, axes))
