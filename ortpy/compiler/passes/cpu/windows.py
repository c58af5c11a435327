"""Cheaper forms of convolutions and pools whose shapes do not suit the usual kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Node
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.nn.conv import WINDOW_ATTRIBUTES, window_of
from ortpy.compiler.ops.nn.window import channels_first_perm
from ortpy.compiler.passes.rewrite import Results, Rules
from ortpy.compiler.passes.simplify.fold import fold
from ortpy.compiler.passes.simplify.shapes import merge_transposes
from ortpy.errors import InvalidArgument
from ortpy.runtime.labels import Origin

FEW_CHANNELS = 4  # a quarter of the widest vector
SHALLOW_FILTER = 32  # weights for each output, whose products cost less than transposing it
LEAST_PIXELS = 16
# These bound the planes that the planar kernel fills.
MOST_PHASES, LONGEST_REACH = 64, 64
MOST_PRODUCTS = 1 << 21  # of an image, that wait to be folded

rules = Rules()
# These tidy up after the rules below.
rules.on("Slice")(fold)
rules.on("Transpose")(merge_transposes)


def _sizes(node: Node, index: int) -> list[int] | None:
    """The shape of an input, if all of it is known."""
    shape = node.inputs[index].shape or [None]
    sizes = [size for size in shape if isinstance(size, int) and size > 0]
    return sizes if len(sizes) == len(shape) == node.attrs["rank"] + 2 else None


def _axes(node: Node, taps: list[int]) -> list[dict[str, int]] | None:
    """The window's geometry, if the input's spatial sizes are known."""
    sizes = (node.inputs[0].shape or ())[1:-1]
    if len(sizes) != len(taps) or not all(isinstance(size, int) and size for size in sizes):
        return None
    try:
        axes: list[dict[str, int]] = window_of(node).axes_for(sizes, taps)
    except InvalidArgument:  # a call will say so
        return None
    return axes


@rules.on("ortpy.Conv")
def drop_taps_in_the_padding(g: Builder, node: Node) -> Results:
    """A wide dilation over a small plane leaves the outer taps nothing but zeros to read."""
    x, weights, shape = node.inputs[0], node.inputs[1], _sizes(node, 1)
    if not shape or not (axes := _axes(node, shape[2:])):
        return None
    starts, ends, before, after = [], [], [], []
    for axis in axes:
        step, travel = axis["dilation"], (axis["output"] - 1) * axis["stride"]
        first = min(max(-((travel - axis["pad_before"]) // step), 0), axis["pad_before"] // step)
        reached = (axis["pad_before"] + axis["input"] - 1) // step + 1
        dropped = min(max(axis["taps"] - reached, 0), axis["pad_after"] // step)
        starts.append(first)
        ends.append(axis["taps"] - dropped)
        before.append(axis["pad_before"] - first * step)
        after.append(axis["pad_after"] - dropped * step)
    kept = [end - start for start, end in zip(starts, ends, strict=True)]
    if min(kept) < 1 or kept == shape[2:]:
        return None
    inner = g.Slice(weights, starts, ends, list(range(2, len(shape))))
    return g.copy(node, x, inner, node.input(2), pads=before + after, auto_pad="NOTSET")


@rules.on("ortpy.ConvTranspose")
def multiply_then_fold(g: Builder, node: Node) -> Results:
    """Each input pixel times all taps wastes no product on the margins or on a dilation's gaps."""
    x, weights, bias, shape = node.inputs[0], node.inputs[1], node.input(2), _sizes(node, 1)
    if not shape or not weights.constant or not x.dtype == weights.dtype == FLOAT32:
        return None
    inputs, outputs, *taps = shape
    if node.attrs["group"] != 1 or x.shape is None or x.shape[-1] != inputs:
        return None
    if (bias and bias.shape != (outputs,)) or not (axes := _axes(node, taps)):
        return None
    if not _folding_pays(axes, inputs, outputs):
        return None
    columns = outputs * math.prod(taps)
    matrix = weights.constant.derive(
        lambda w: w.reshape(inputs, outputs, -1).swapaxes(1, 2).reshape(inputs, columns),
        (inputs, columns),
    )
    y = g.op(
        "ortpy.FoldTaps",
        g.op("ortpy.Linear", x, matrix),
        taps=taps,
        result_shape=node.output.shape,
        **{k: v for k, v in node.attrs.items() if k in (*WINDOW_ATTRIBUTES, "rank")},
    )
    return g.Add(y, bias) if bias else y


def _folding_pays(axes: list[dict[str, int]], inputs: int, outputs: int) -> bool:
    """Compares the costs of one image, counted in multiply-adds."""
    pixels, taps = (math.prod(axis[name] for axis in axes) for name in ("input", "taps"))
    reaches = [(axis["taps"] - 1) * axis["dilation"] // axis["stride"] for axis in axes]
    cells = math.prod(axis["input"] + reach for axis, reach in zip(axes, reaches, strict=True))
    if outputs <= FEW_CHANNELS:
        otherwise = cells * inputs * (1.5 * taps * max(outputs, 2) + 10)
    else:
        columns = outputs * math.prod(axis["stride"] for axis in axes)
        otherwise = cells * inputs * math.prod(reach + 1 for reach in reaches) * max(columns, 16)
    addition = 50 if outputs < 8 else 25
    folding = pixels * (inputs * max(taps * outputs, 16) + addition * taps * outputs)
    return pixels * taps * outputs <= MOST_PRODUCTS and folding < 0.75 * otherwise


@rules.on("ortpy.Conv", "ortpy.ConvTranspose")
def vectorise_over_pixels(g: Builder, node: Node) -> Results:
    x, weights, shape, rank = node.inputs[0], node.inputs[1], _sizes(node, 1), node.attrs["rank"]
    if not shape or not x.dtype == weights.dtype == FLOAT32 or not _fills_planes(node, shape[2:]):
        return None
    to_channels_last = (0, *range(2, rank + 2), 1)
    transpose = x.made_by("Transpose")
    is_planar = transpose is not None and transpose.attrs["perm"] == to_channels_last
    if not _wastes_lanes(node, shape, is_planar):
        return None
    if transpose and is_planar:
        x, g.origins = transpose.inputs[0], tuple(Origin(*origin) for origin in g.origins)
    if (slope := node.attrs.get("input_slope", 1)) != 1:
        x = g.LeakyRelu(x, alpha=slope)
    batch, *sizes, channels = node.output.shape or [None] * (rank + 2)
    kept = {k: v for k, v in node.attrs.items() if k in (*WINDOW_ATTRIBUTES, "rank", "group")}
    y = g.op(
        "ortpy.PlanarConv",
        *(x, weights, node.input(2)),
        channels_last=int(not is_planar),
        result_shape=[batch, channels, *sizes],
        **kept,
    )
    return g.Transpose(y, perm=to_channels_last)


def _fills_planes(node: Node, taps: list[int]) -> bool:
    strides, dilations = (node.attrs[name] or [1] * len(taps) for name in ("strides", "dilations"))
    reach = max((count - 1) * step for count, step in zip(taps, dilations, strict=False))
    sizes = (node.output.shape or (None,) * 3)[1:-1]
    pixels = math.prod(size if isinstance(size, int) else LEAST_PIXELS for size in sizes)
    return math.prod(strides) <= MOST_PHASES and reach <= LONGEST_REACH and pixels >= LEAST_PIXELS


def _wastes_lanes(node: Node, shape: list[int], is_planar: bool) -> bool:
    """Whether vectors over the pixels beat those over the output channels."""
    group, taps = node.attrs["group"], math.prod(shape[2:])
    outputs, inputs = shape[:2]
    stays_planar = all(
        use.op == "Transpose" and channels_first_perm(use.output) for use in node.output.uses
    )
    if node.op == "ortpy.ConvTranspose":
        outputs, inputs = inputs * group, outputs
        if group > 1 and outputs > FEW_CHANNELS:  # a kernel of its own takes one channel a group
            return inputs + outputs > 2 * group and outputs <= 2 * FEW_CHANNELS * group
    elif group != 1:  # the depthwise kernel fills its vectors with neighbouring pixels
        return is_planar and stays_planar and taps == inputs == 1
    if outputs <= FEW_CHANNELS:
        # With many inputs, a product of few columns fills its vectors along the depth instead.
        is_deep = inputs > 4 * FEW_CHANNELS
        return not is_deep or (is_planar if taps == 1 else node.op == "ortpy.ConvTranspose")
    is_light = inputs * taps <= SHALLOW_FILTER or outputs <= 2 * FEW_CHANNELS
    return (is_planar or inputs == 1) and stays_planar and is_light


@rules.on("ortpy.MaxPool")
def pool_axis_by_axis(g: Builder, node: Node) -> Results:
    """The largest value in a 9 x 9 window takes 18 comparisons this way, not 81."""
    taps, attrs = node.attrs["kernel_shape"], node.attrs
    rank = len(taps)
    strides, dilations = (attrs.get(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = attrs.get("pads") or (0,) * 2 * rank
    if len(node.outputs) > 1 or not len(strides) == len(dilations) == len(pads) / 2 == rank:
        return None
    if min((*taps, *strides), default=0) < 1:  # the kernel refuses these, and they split for ever
        return None
    if math.prod(taps) < 2 * sum(n * math.prod(strides[i + 1 :]) for i, n in enumerate(taps)):
        return None
    y = node.inputs[0]
    for axis in range(rank):
        y = g.copy(
            node,
            y,
            kernel_shape=_only(taps, axis, rank, 1),
            strides=_only(strides, axis, rank, 1),
            dilations=_only(dilations, axis, rank, 1),
            pads=_only(pads, axis, rank, 0),
        )
    return y


def _only(values: Sequence[int], axis: int, rank: int, otherwise: int) -> list[int]:
    return [value if i % rank == axis else otherwise for i, value in enumerate(values)]
