"""Operators that read images at computed positions, and the selection of boxes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import BOOL, FLOAT64, INT64, INTEGERS
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.nn.window import channels_first, channels_last, spatial_rank_of
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def _dim(x: Value, axis: int) -> Dim | None:
    return x.shape[axis] if x.shape and axis < len(x.shape) else None


@composite(since=20)
def grid_sample(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    rank, dtype, mode = spatial_rank_of(x, grid), x.dtype, mode.removeprefix("bi")
    widens = mode != "nearest" and (dtype in INTEGERS or dtype == BOOL)
    x = channels_last(g, g.Cast(x, to=FLOAT64) if widens else x, rank)
    y = g.op("ortpy.GridSample", x, grid, mode=mode, padding=padding_mode, aligned=align_corners)
    return channels_first(g, g.Cast(y, to=dtype) if widens else y, rank)


@composite("GridSample", until=19)
def grid_sample_planar(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    return g.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


def _sampled(node: Node) -> Fact:
    x, grid = node.inputs
    return Fact(x.dtype, None if grid.shape is None else [*grid.shape[:-1], _dim(x, -1)])


@operator("GridSample", domain=INTERNAL, facts=_sampled)
def grid_sample_channels_last(
    x: Value, grid: Value, *, mode: str, padding: str, aligned: int
) -> Recipe:
    return kernels.GridSample(mode, padding, aligned)


@composite()
def affine_grid(g: Builder, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    points = g.CastLike(g.op("ortpy.GridPoints", size, aligned=align_corners), theta)
    # The points are the columns of the product, because its vectors run along those.
    columns = g.MatMul(theta, g.Transpose(g.Flatten(points, axis=-1), perm=(1, 0)))
    moved = g.Transpose(columns, perm=(0, 2, 1))
    shape = g.Concat(
        g.Shape(theta, end=1), g.Shape(points, end=-1), g.Shape(moved, start=2), axis=0
    )
    return g.Reshape(moved, shape, allowzero=1)


def _points(node: Node) -> Fact:
    size = node.inputs[0]
    if not isinstance(count := _dim(size, 0), int) or count not in (4, 5):
        return Fact(FLOAT64)
    return Fact(FLOAT64, [*(size.items or [None] * count)[2:], count - 1])


@operator(domain=INTERNAL, facts=_points)
def grid_points(size: Value, *, aligned: int) -> Recipe:
    """The homogeneous coordinates (x, y, 1) or (x, y, z, 1) of each pixel, from -1 to 1."""

    def compute(size: Array) -> Array:
        if size.shape not in ((4,), (5,)) or size.min() < 0:
            raise InvalidArgument(
                f"size must be the shape of 2-D or 3-D images, not {size.tolist()}"
            )
        lengths = size[2:].tolist()
        points = np.ones((*lengths, len(lengths) + 1))
        for axis, n in enumerate(reversed(lengths)):
            line = np.linspace(-1, 1, n) * (1 if aligned else 1 - 1 / max(n, 1))
            points[..., axis] = line.reshape(n, *[1] * axis)
        return points

    return kernels.NumpyKernel(compute)


@composite(since=16)
def roi_align(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    node: Node,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Value:
    y = g.op("ortpy.RoiAlign", channels_last(g, x, 2), rois, batch_indices, **node.attrs)
    return channels_first(g, y, 2)


@composite("RoiAlign", until=15)
def roi_align_unshifted(
    g: Builder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    node: Node,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    shift = {"coordinate_transformation_mode": "output_half_pixel"}
    return g.RoiAlign(x, rois, batch_indices, **node.attrs, **shift)


def _aligned(node: Node) -> Fact:
    x, rois, _ = node.inputs
    bins = node.attrs["output_height"], node.attrs["output_width"]
    return Fact(x.dtype, [_dim(rois, 0), *bins, _dim(x, -1)])


@operator("RoiAlign", domain=INTERNAL, facts=_aligned)
def roi_align_channels_last(x: Value, rois: Value, batch_indices: Value, **attrs: Any) -> Recipe:
    mode, shift = attrs["mode"].lower(), attrs["coordinate_transformation_mode"]
    if mode not in ("avg", "max") or shift not in ("half_pixel", "output_half_pixel"):
        raise InvalidGraph(f"mode {mode!r} with coordinates {shift!r} is not valid")
    return kernels.RoiAlign(
        attrs["output_height"],
        attrs["output_width"],
        attrs["sampling_ratio"],
        attrs["spatial_scale"],
        half_pixel=shift == "half_pixel",
        takes_maximum=mode == "max",
    )


@composite()
def deform_conv(
    g: Builder,
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    node: Node,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    """A pointwise convolution over the sampled patches."""
    rank = len(kernel_shape) or spatial_rank_of(
        w, x, offset, strides=strides, dilations=dilations, pads=pads
    )
    x, offset = channels_last(g, x, rank), channels_last(g, offset, rank)
    mask = mask and channels_last(g, mask, rank)
    patches = g.op("ortpy.DeformedPatches", x, w, offset, mask, rank=rank, **node.attrs)
    weights = g.Reshape(channels_last(g, w, rank), [0, -1, *[1] * rank])
    return g.Conv(
        channels_first(g, patches, rank), weights, b, group=group, kernel_shape=[1] * rank
    )


def _patches(node: Node) -> Fact:
    x, w, offset = node.inputs[:3]
    sizes = [size for size in (w.shape or ())[1:] if isinstance(size, int)]
    width = node.attrs["group"] * math.prod(sizes) if len(sizes) + 1 == w.rank else None
    return Fact(x.dtype, None if offset.shape is None else [*offset.shape[:-1], width])


@operator(domain=INTERNAL, facts=_patches)
def deformed_patches(
    x: Value, w: Value, offset: Value, mask: Value | None = None, **attrs: Any
) -> Recipe:
    window = kernels.Window(attrs["rank"], (), attrs["strides"], attrs["dilations"], attrs["pads"])
    return kernels.DeformedPatches(window, attrs["group"], attrs["offset_group"])


@operator(facts=lambda node: Fact(INT64, [None, 3]))
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Recipe:
    return kernels.NonMaxSuppression(center_point_box)
