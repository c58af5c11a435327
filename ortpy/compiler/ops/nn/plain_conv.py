"""Channels-last convolution in numpy, for types other than float32 and for very sparse filters."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.conv.window import Window
from ortpy.compiler.opdef import kernels
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def plain_conv(window: Window, groups: int) -> Recipe:
    def convolve(x: Array, weights: Array, bias: Array | None = None) -> Array:
        if not x.ndim == weights.ndim == window.rank + 2:
            raise ValueError(f"the input and the weights must have rank {window.rank + 2}")
        axes = window.axes_for(x.shape[1:-1], weights.shape[2:])
        filters = weights.reshape(groups, len(weights) // groups, *weights.shape[1:])
        if not window.transposed:
            filters = filters.swapaxes(1, 2)  # both are now [group, input, output, *taps]
        x = x.reshape(*x.shape[:-1], groups, filters.shape[1])
        y = np.zeros((len(x), *(a["output"] for a in axes), groups, filters.shape[2]), x.dtype)
        for tap in np.ndindex(weights.shape[2:]):
            pairs = [_pairs(axis, k, window.transposed) for axis, k in zip(axes, tap, strict=True)]
            sources, targets = (np.ix_(*positions) for positions in zip(*pairs, strict=True))
            y[:, *targets] += np.einsum("...gi,gio->...go", x[:, *sources], filters[..., *tap])
        y = y.reshape(*y.shape[:-2], groups * filters.shape[2])
        return y if bias is None else y + bias

    return kernels.NumpyKernel(convolve)


def _pairs(axis: dict[str, int], tap: int, transposed: bool) -> tuple[Array, Array]:
    """The input positions that one tap reads, and the output positions that it adds to."""
    dense, strided = ("input", "output") if transposed else ("output", "input")
    steps = np.arange(axis[dense])
    reached = steps * axis["stride"] + tap * axis["dilation"] - axis["pad_before"]
    inside = (reached >= 0) & (reached < axis[strided])
    return (steps[inside], reached[inside]) if transposed else (reached[inside], steps[inside])
