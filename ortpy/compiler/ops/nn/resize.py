"""Resize, and the older operators that it replaced."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.image.resize_axes import scaled_length
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import composite, operator
from ortpy.compiler.opdef.signature import Floats, Ints
from ortpy.runtime.plan import Recipe


def _scaled(dim: Dim, scale: float) -> Dim | None:
    if isinstance(dim, int):
        return scaled_length(dim, scale)
    return dim if scale == 1 else None


def _resized(node: Node) -> Fact:
    x, scales, sizes = node.inputs[0], node.input(2), node.input(3)
    if x.shape is None:
        return Fact(x.dtype)
    shape: list[Dim | None] = list(x.shape)
    axes = node.attrs["axes"] or range(len(shape))
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        return Fact(x.dtype)
    lengths: list[Dim | None] = []
    if sizes is not None and sizes.items:
        if node.attrs["keep_aspect_ratio_policy"] == "stretch":
            lengths = list(sizes.items)
    elif (
        scales is not None and (factors := scales.array()) is not None and factors.dtype.kind == "f"
    ):
        lengths = list(map(_scaled, [x.shape[axis] for axis in axes], factors.ravel().tolist()))
    for index, axis in enumerate(axes):
        shape[axis] = lengths[index] if len(lengths) == len(axes) else None
    return Fact(x.dtype, shape)


@operator(since=11, facts=_resized)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    axes: Ints = (),
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    extrapolation_value: float = 0.0,
) -> Recipe:
    sampling = kernels.Sampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        keep_aspect_ratio_policy,
        axes,
        antialias,
        exclude_outside,
        cubic_coeff_a,
    )
    return kernels.Resize(sampling, extrapolation_value)


@composite("Upsample", since=9)
@composite("Resize", since=10, until=10)
def resize_from_corner(g: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    return g.Resize(
        x,
        None,
        scales,
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="by_direction",
    )


@composite("Upsample", since=7, until=8)
def upsample_by_attribute(g: Builder, x: Value, *, scales: Floats, mode: str = "nearest") -> Value:
    return g.Upsample(x, np.array(scales, np.float32), mode=mode)


@composite("Upsample", until=6)
def upsample_image(
    g: Builder, x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest"
) -> Value:
    return g.Upsample(x, np.array([1, 1, height_scale, width_scale], np.float32), mode=mode)
