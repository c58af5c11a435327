"""Image operators that few models use, mostly in numpy."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from ortpy import errors
from ortpy._kernels.conv.window import Window
from ortpy._kernels.dtypes import FLOAT32, UINT8
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.facts import same_rank
from ortpy.compiler.opdef.registry import operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

IMAGE_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
CHANNEL_COUNTS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


@operator(facts=same_rank)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints = (),
    pads: Ints = (),
) -> Recipe:
    window = Window(len(kernel_shape), kernel_shape, strides, pads=pads, transposed=True)

    def unpool(x: Array, indices: Array, output_shape: Array | None = None) -> Array:
        if x.ndim != window.rank + 2 or indices.shape != x.shape:
            raise InvalidArgument(
                f"values and indices must share a shape of rank {window.rank + 2}"
            )
        if output_shape is None:
            shape = [*x.shape[:2], *map(window.output_size, range(window.rank), x.shape[2:])]
        elif len(shape := output_shape.ravel().tolist()) != x.ndim or min(shape) < 0:
            raise InvalidArgument(f"output_shape must be {x.ndim} lengths, but is {shape}")
        y = np.zeros(math.prod(shape), x.dtype)
        if indices.size and not 0 <= indices.min() <= indices.max() < y.size:
            outside = (indices < 0) | (indices >= y.size)
            raise InvalidArgument(f"index {indices[outside][0]} is outside an output of {shape}")
        y[indices.ravel()] = x.ravel()
        return y.reshape(shape)

    return kernels.NumpyKernel(unpool)


def _bins(start: int, end: int, count: int, length: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * np.float32(max(end - start + 1, 1) / count)
    firsts, lasts = (np.clip(f(edges) + start, 0, length).astype(int) for f in (np.floor, np.ceil))
    return list(map(slice, firsts[:-1].tolist(), lasts[1:].tolist()))


def _pooled_regions(node: Node) -> Fact:
    x, rois = node.inputs
    count, channels = rois.shape[0] if rois.rank == 2 else None, x.shape[1] if x.rank == 4 else None
    return Fact(x.dtype, [count, channels, *node.attrs["pooled_shape"]])


@operator(facts=_pooled_regions)
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0
) -> Recipe:
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise InvalidGraph(f"pooled_shape must be 2 positive lengths, not {list(pooled_shape)}")

    def pool(x: Array, rois: Array) -> Array:
        if x.ndim != 4 or rois.shape[1:] != (5,) or not (abs(rois) < 2**31).all():
            raise InvalidArgument("the input must have rank 4, and each region 5 finite numbers")
        scaled = rois[:, 1:] * spatial_scale
        corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64).tolist()
        y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
        for roi, (left, top, right, bottom) in enumerate(corners):
            if not 0 <= (image := int(rois[roi, 0])) < len(x):
                raise InvalidArgument(f"region {roi} is in image {image}, but there are {len(x)}")
            across = _bins(left, right, pooled_shape[1], x.shape[3])
            for i, rows in enumerate(_bins(top, bottom, pooled_shape[0], x.shape[2])):
                for j, columns in enumerate(across):
                    if (cell := x[image, :, rows, columns]).size:
                        y[roi, :, i, j] = cell.max((1, 2))
        return y

    return kernels.NumpyKernel(pool)


def _folded(node: Node) -> Fact:
    x, image, block = node.inputs
    if image.items is None:
        return Fact(x.dtype)
    batch, rows = x.shape[:2] if x.rank == 3 else (None, None)
    taps = math.prod(block.integers() or [0])
    channels = rows // taps if isinstance(rows, int) and taps > 0 else None
    return Fact(x.dtype, [batch, channels, *image.items])


@operator("Col2Im", facts=_folded)
def col2im(
    input: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Recipe:
    lengths = image_shape.shape or block_shape.shape or (None,)
    if input.dtype == FLOAT32 and len(lengths) == 1 and isinstance(lengths[0], int):
        return kernels.Col2Im(kernels.Window(lengths[0], (), strides, dilations, pads))

    def fold(x: Array, image_shape: Array, block_shape: Array) -> Array:
        image, block = image_shape.ravel().tolist(), block_shape.ravel().tolist()
        rank, taps = len(image), math.prod(block)
        if len(block) != rank or min(image, default=-1) < 0 or min(block) < 1:
            raise InvalidArgument(f"blocks of {block} cannot tile an image of {image}")
        window = Window(rank, block, strides, dilations, pads)
        counts = list(map(window.output_size, range(rank), image))
        if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != math.prod(counts):
            raise InvalidArgument(
                f"the input must be [batch, channels * {taps}, {math.prod(counts)}], "
                f"but is {list(x.shape)}"
            )
        x = x.reshape(len(x), x.shape[1] // taps, *block, *counts)
        y: Any = np.full((*x.shape[:2], *image), "" if x.dtype == object else 0, x.dtype)
        for tap in np.ndindex(*block) if x.size else ():
            targets, sources = [], []
            for axis, k in enumerate(tap):
                stride = strides[axis] if strides else 1
                start = k * (dilations[axis] if dilations else 1) - (pads[axis] if pads else 0)
                first = max(-(start // stride), 0)
                last = max(min(-((start - image[axis]) // stride), counts[axis]), first)
                targets.append(slice(start + first * stride, start + last * stride, stride))
                sources.append(slice(first, last))
            y[..., *targets] += x[:, :, *tap, *sources]
        return y

    return kernels.NumpyKernel(fold)


def _decoded(node: Node) -> Fact:
    return Fact(UINT8, [None, None, CHANNEL_COUNTS.get(node.attrs["pixel_format"])])


@operator(facts=_decoded)
def image_decoder(encoded_stream: Value, *, pixel_format: str = "RGB") -> Recipe:
    if pixel_format not in CHANNEL_COUNTS:
        raise InvalidGraph(f"{pixel_format!r} is not one of {', '.join(CHANNEL_COUNTS)}")
    try:
        from PIL import Image
    except ImportError:
        raise errors.NotImplemented("decoding images needs Pillow: pip install pillow") from None

    def decode(stream: Array) -> Array:
        try:
            with Image.open(io.BytesIO(stream.tobytes()), formats=IMAGE_FORMATS) as image:
                pixels = np.asarray(image.convert("L" if pixel_format == "Grayscale" else "RGB"))
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError):
            # The specification's answer to any stream that cannot be decoded.
            return np.empty((0, 0, CHANNEL_COUNTS[pixel_format]), np.uint8)
        return pixels[..., ::-1] if pixel_format == "BGR" else np.atleast_3d(pixels)

    return kernels.NumpyKernel(decode)
