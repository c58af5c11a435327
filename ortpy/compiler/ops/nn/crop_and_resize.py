"""TensorFlow's CropAndResize, which converted detectors use in place of RoiAlign."""

from __future__ import annotations

from typing import NamedTuple

from ortpy._kernels.dtypes import FLOAT32, FLOAT64, INT64
from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import MICROSOFT, composite
from ortpy.errors import InvalidGraph


class Samples(NamedTuple):
    """Where each box is sampled along one axis. Each field is [boxes, samples]."""

    before: Value  # the pixel at or before the sample
    after: Value
    fraction: Value  # of the way from one to the other
    is_inside: Value


@composite(domain=MICROSOFT)
def crop_and_resize(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Value:
    """A box is (top, left, bottom, right), from 0 at the first pixel to 1 at the last."""
    if mode.lower() not in ("bilinear", "nearest"):
        raise InvalidGraph(f"mode is {mode!r}, not bilinear or nearest")
    is_nearest, real = mode.lower() == "nearest", FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    top, left, bottom, right = g.several("Split", 4, g.Cast(rois, to=real), [1] * 4, axis=1)
    height, width = (g.Gather(g.Shape(x), axis) for axis in (2, 3))
    counts = [g.Gather(g.Cast(crop_size, to=real), g.constant(axis, INT64)) for axis in (0, 1)]
    down = _samples(g, top, bottom, height, counts[0], is_nearest=is_nearest)
    across = _samples(g, left, right, width, counts[1], is_nearest=is_nearest)
    # All that follows broadcasts to [boxes, rows, columns], and then over the channels.
    rows = Samples(*(g.Unsqueeze(field, [2]) for field in down))
    columns = Samples(*(g.Unsqueeze(field, [1]) for field in across))
    pixels = g.Flatten(g.Transpose(x, perm=(0, 2, 3, 1)), axis=3)
    first_row = g.Mul(g.Unsqueeze(g.Cast(batch_indices, to=INT64), [1, 2]), height)

    def at(row: Value, column: Value) -> Value:
        return g.Gather(pixels, g.Add(g.Mul(g.Add(first_row, row), width), column))

    def between(a: Value, b: Value, fraction: Value) -> Value:
        return g.Add(a, g.Mul(g.Sub(b, a), g.Cast(g.Unsqueeze(fraction, [3]), to=x.dtype)))

    if is_nearest:
        y = at(rows.before, columns.before)
    else:
        upper, lower = (
            between(at(row, columns.before), at(row, columns.after), columns.fraction)
            for row in (rows.before, rows.after)
        )
        y = between(upper, lower, rows.fraction)
    is_inside = g.Unsqueeze(g.And(rows.is_inside, columns.is_inside), [3])
    y = g.Where(is_inside, y, g.constant(extrapolation_value, x.dtype))
    return g.Transpose(y, perm=(0, 3, 1, 2))


def _samples(
    g: Builder, start: Value, end: Value, pixels: Value, count: Value, *, is_nearest: bool
) -> Samples:
    last_pixel, gaps = g.Cast(g.Sub(pixels, 1), to=start.dtype), g.Sub(count, 1)
    index, stride = (
        g.Range(0, count, 1),
        g.Div(g.Mul(g.Sub(end, start), last_pixel), g.Max(gaps, 1)),
    )
    position = g.Add(g.Mul(start, last_pixel), g.Mul(index, stride))
    # The last sample is placed by itself, or rounding could push it out of the image.
    end = g.Where(g.Equal(gaps, 0), g.Mul(g.Add(start, end), 0.5), end)
    position = g.Where(g.Equal(index, gaps), g.Mul(end, last_pixel), position)
    is_inside = g.And(g.GreaterOrEqual(position, 0), g.LessOrEqual(position, last_pixel))
    position = g.Where(is_inside, position, g.constant(0, start.dtype))
    before = g.Floor(g.Add(position, 0.5) if is_nearest else position)
    after = g.Cast(g.Ceil(position), to=INT64)
    return Samples(g.Cast(before, to=INT64), after, g.Sub(position, before), is_inside)
