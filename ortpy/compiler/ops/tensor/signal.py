"""Fourier transforms, windows and mel filters."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, numpy_type
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def _bins(length: Dim | None, onesided: int) -> Dim | None:
    if not onesided:
        return length
    return length // 2 + 1 if isinstance(length, int) else None


def _whole(value: Value | None) -> int | None:
    number = None if value is None else value.scalar()
    return number if isinstance(number, int) else None


def _dft_facts(node: Node) -> Fact:
    x, given_length, given_axis = node.inputs[0], node.input(1), node.input(2)
    axis = -2 if given_axis is None else _whole(given_axis)
    if not x.shape or axis is None:
        return Fact(x.dtype, x.shape and [None] * len(x.shape))
    shape: list[Dim | None] = list(x.shape)
    axis, length = axis % len(shape), _whole(given_length)
    if node.attrs["inverse"] and node.attrs["onesided"]:
        shape[axis], shape[-1] = length, 1
    else:
        shape[axis] = _bins(length if given_length else shape[axis], node.attrs["onesided"])
        shape[-1] = 2
    return Fact(x.dtype, shape)


@operator("DFT", since=20, facts=_dft_facts)
def dft(
    input: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Recipe:
    return kernels.Dft(inverse, onesided)


@composite("DFT", until=19)
def dft_17(
    g: Builder,
    input: Value,
    dft_length: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    return g.DFT(input, dft_length, np.int64(axis), inverse=inverse, onesided=onesided)


def _stft_facts(node: Node) -> Fact:
    x, window, given_length = node.inputs[0], node.input(2), node.input(3)
    length: Dim | None = _whole(given_length)
    if window and window.shape:
        length = window.shape[0]
    batch, samples = x.shape[:2] if x.rank in (2, 3) else (None, None)
    step, frames = _whole(node.inputs[1]), None
    if isinstance(samples, int) and isinstance(length, int) and step:
        frames = (samples - length) // step + 1
    return Fact(x.dtype, [batch, frames, _bins(length, node.attrs["onesided"]), 2])


@operator("STFT", facts=_stft_facts)
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Recipe:
    return kernels.Stft(False, onesided)


def _window_facts(node: Node) -> Fact:
    return Fact(node.attrs["output_datatype"], [node.inputs[0].scalar()])


def _cosine_window(coefficients: tuple[float, ...], periodic: int, dtype: int) -> Recipe:
    def compute(size: Array) -> Array:
        if (count := size.item()) < 0:
            raise InvalidArgument(f"size must not be negative, but is {count}")
        angles = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
        terms = [weight * np.cos(index * angles) for index, weight in enumerate(coefficients)]
        return np.asarray(sum(terms)).astype(numpy_type(dtype))

    return kernels.NumpyKernel(compute)


@operator(facts=_window_facts, keeps_halves=True)
def hann_window(size: Value, *, output_datatype: int = FLOAT32, periodic: int = 1) -> Recipe:
    return _cosine_window((0.5, -0.5), periodic, output_datatype)


@operator(facts=_window_facts, keeps_halves=True)
def blackman_window(size: Value, *, output_datatype: int = FLOAT32, periodic: int = 1) -> Recipe:
    return _cosine_window((0.42, -0.5, 0.08), periodic, output_datatype)


@operator(since=29, facts=_window_facts, keeps_halves=True)
def hamming_window(
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = FLOAT32,
    periodic: int = 1,
) -> Recipe:
    return _cosine_window((alpha, -beta), periodic, output_datatype)


@composite("HammingWindow", until=28)
def hamming_window_17(
    g: Builder, size: Value, *, output_datatype: int = FLOAT32, periodic: int = 1
) -> Value:
    return g.HammingWindow(
        size, alpha=25 / 46, beta=21 / 46, output_datatype=output_datatype, periodic=periodic
    )


def _mel_filters(filters: int, length: int, rate: int, lowest: float, highest: float) -> Array:
    if min(filters, length, lowest) < 0 or rate <= 0 or not lowest <= highest:
        raise InvalidArgument("sizes and frequencies must be positive, and the edges in order")
    low, high = np.log1p(lowest / 700), np.log1p(highest / 700)
    hertz = 700 * np.expm1(low + np.arange(filters + 2) * (high - low) / (filters + 2))
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    if corners[-1] > len(bins):
        raise InvalidArgument(f"an upper edge of {highest} Hz is too high for a rate of {rate} Hz")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1.0, np.maximum(slopes, 0))


@operator(facts=lambda node: Fact(node.attrs["output_datatype"], [None, None]), keeps_halves=True)
def mel_weight_matrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = FLOAT32,
) -> Recipe:
    def compute(*scalars: Array) -> Array:
        filters = _mel_filters(*(scalar.item() for scalar in scalars))
        return filters.astype(numpy_type(output_datatype))

    return kernels.NumpyKernel(compute)
