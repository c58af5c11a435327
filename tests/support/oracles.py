"""Plain numpy versions of operators."""

import itertools
import math

import numpy as np

from support import f32


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def normalize(x, axis=-1, eps=1e-5):
    x = x.astype(np.float64)
    return f32((x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps))


def conv(x, w, pads=(0, 0, 0, 0), stride=1, dilation=1, group=1):
    """2-D Conv; pads in ONNX order (top, left, bottom, right)."""
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads[0::2], pads[1::2]])
    span = [(k - 1) * dilation + 1 for k in w.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(x, span, axis=(2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    pairs = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return f32(np.concatenate([np.einsum("nchwij,mcij->nmhw", a, b) for a, b in pairs], 1))


def conv_transpose(x, w, stride):
    """2-D ConvTranspose before any padding is cropped."""
    rows, cols = ((n - 1) * stride + 1 for n in x.shape[2:])
    y = np.zeros((len(x), w.shape[1], rows + w.shape[2] - 1, cols + w.shape[3] - 1))
    for i, j in np.ndindex(w.shape[2:]):
        part = np.einsum("nchw,cm->nmhw", x, w[:, :, i, j])
        y[:, :, i : i + rows : stride, j : j + cols : stride] += part
    return f32(y)


def pool(x, reduce, kernel, stride, pads=(0, 0), ceil=False, count_pad=False):
    """Pooling with one kernel size, stride and (begin, end) padding for all spatial axes."""
    starts = []
    for n in x.shape[2:]:
        count = (math.ceil if ceil else math.floor)((n + sum(pads) - kernel) / stride) + 1
        starts.append([i * stride for i in range(count) if i * stride < n + pads[0]])
    shift = pads[0]
    if count_pad:
        x, shift = np.pad(x, [(0, 0), (0, 0)] + [pads] * len(starts)), 0
    cells = []
    for corner in itertools.product(*starts):
        window = x[(..., *(slice(max(s - shift, 0), s - shift + kernel) for s in corner))]
        cells.append(reduce(window.reshape(*x.shape[:2], -1), axis=-1))
    return np.stack(cells, -1).reshape(*x.shape[:2], *map(len, starts))


def interpolate(x, axis, positions):
    """Linear interpolation along one axis, clamped at the edges."""
    grid = np.arange(x.shape[axis])
    return f32(np.apply_along_axis(lambda row: np.interp(positions, grid, row), axis, x))


def quantize(x, scale, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(zero.dtype)
