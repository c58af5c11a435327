"""Casts to and from strings and the types narrower than 16 bits."""

from __future__ import annotations

import math

import numpy as np

from ortpy._kernels import dtypes
from ortpy._kernels.dtypes import code_of, numpy_type
from ortpy.errors import InvalidArgument
from ortpy.runtime.constant import Array

LARGEST_FLOAT8 = {
    dtypes.FLOAT8E4M3FN: 448.0,
    dtypes.FLOAT8E4M3FNUZ: 240.0,
    dtypes.FLOAT8E5M2: 57344.0,
    dtypes.FLOAT8E5M2FNUZ: 57344.0,
}
SMALL_INTEGERS = {
    dtypes.INT4: (-8, 7),
    dtypes.UINT4: (0, 15),
    dtypes.INT2: (-2, 1),
    dtypes.UINT2: (0, 3),
}
WHOLE = dtypes.INTEGERS.union(SMALL_INTEGERS)
E8M0_BIAS, E8M0_NAN = 127, 255


def convert(x: Array, to: int, saturate: bool, round_mode: str) -> Array:
    source = code_of(x.dtype)
    if source == to:
        return x
    if source == dtypes.STRING:
        x = _parse(x, whole=to in WHOLE)
    elif source > dtypes.UINT64:  # ml_dtypes casts to numpy's types, but not among all its own
        x = x.astype(np.int8 if source in SMALL_INTEGERS else np.float32)

    if to == dtypes.STRING:
        numbers = (x.view(np.uint8) if x.dtype == bool else x).ravel().tolist()
        texts = map(_spell if x.dtype.kind == "f" else str, numbers)
        return np.fromiter(texts, object, x.size).reshape(x.shape)
    if to == dtypes.FLOAT8E8M0:
        return _powers_of_two(x.astype(np.float64), saturate, round_mode)
    if to in SMALL_INTEGERS:
        if x.dtype.kind == "f":  # out of range is undefined, and zero as in ml_dtypes
            low, high = SMALL_INTEGERS[to]
            x = np.where((x > low - 1) & (x < high + 1), x, 0)
        x = x.astype(np.int64)
    elif to in LARGEST_FLOAT8 and saturate:
        x = np.clip(x.astype(np.float64), -LARGEST_FLOAT8[to], LARGEST_FLOAT8[to])
    return np.asarray(x).astype(numpy_type(to))


def _parse(strings: Array, whole: bool) -> Array:
    def number(text: str) -> float:
        try:
            if not whole:
                return float(text)
            exact = text.strip().lstrip("+-").isdigit()
            return (int(text) if exact else int(float(text))) % 2**64
        except (ValueError, OverflowError):
            raise InvalidArgument(f"cannot read {text!r} as a number of that type") from None

    numbers = list(map(number, strings.ravel().tolist()))
    return np.array(numbers, np.uint64 if whole else np.float64).reshape(strings.shape)


def _spell(item: float) -> str:
    if math.isfinite(item):
        return f"{item:.8g}"  # as onnxruntime, since later steps may look the text up
    return "NaN" if math.isnan(item) else "INF" if item > 0 else "-INF"


def _powers_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    size = np.abs(x)
    smallest, largest = 2.0**-E8M0_BIAS, 2.0**E8M0_BIAS
    fraction, exponent = np.frexp(np.clip(size, smallest, largest))  # the fraction is 0.5 or more
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    invalid = np.isnan(size) if saturate else ~((size >= smallest) & (size <= largest))
    bits = np.where(invalid, E8M0_NAN, exponent - 1 + E8M0_BIAS + rounds_up)
    return bits.astype(np.uint8).view(numpy_type(dtypes.FLOAT8E8M0))
