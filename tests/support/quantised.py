"""Random quantised tensors, and exact answers to hold the kernels against."""

import itertools

import numpy as np

BYTE_TYPES = (np.uint8, np.int8)
SIGNS = list(itertools.product(BYTE_TYPES, repeat=2))


def quantised(rng, dtype, *shape):
    """Random quantised values, a good share of them at the ends of the range."""
    info = np.iinfo(dtype)
    return np.asarray(
        rng.integers(info.min - 40, info.max + 41, shape).clip(info.min, info.max), dtype
    )


def quantise(x, scale, zero):
    info = np.iinfo(zero.dtype)
    return np.asarray((np.rint(x / scale) + zero).clip(info.min, info.max), zero.dtype)


def centred(x, zero):
    return x.astype(np.int64) - zero


def convolve(x, w, group=1, strides=None, dilations=None, pads=None):
    """Of int64 tensors with the channels first."""
    rank = x.ndim - 2
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    reach = (np.array(w.shape[2:]) - 1) * dilations + 1
    sizes = (x.shape[2:] - reach) // strides + 1
    x = x.reshape(len(x), group, x.shape[1] // group, *x.shape[2:])
    w = w.reshape(group, -1, *w.shape[1:])
    y = 0
    for tap in np.ndindex(w.shape[3:]):
        spans = zip(tap, dilations, sizes, strides, strict=True)
        seen = x[(..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, n, s in spans))]
        y = y + np.einsum("ngc...,gmc->ngm...", seen, w[(..., *tap)])
    return y.reshape(len(x), w.shape[0] * w.shape[1], *sizes)


def attributes(settings):
    listed = ", ".join(f"{name} = {value}" for name, value in settings.items())
    return f"<{listed}>" if listed else ""
