"""Chooses the precision of each product, convolution and attention, when float32 is not demanded.

A layer takes the wanted precision if it is large enough to gain from it, and otherwise the wider
one, or float32. Only shapes are looked at here: `ScaledWeights` may still widen a layer whose
weights would round badly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate

from ortpy._kernels.dtypes import FLOAT32, FLOATS
from ortpy._kernels.runtime.core import TARGET
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.attention.standard import ATTENTION
from ortpy.compiler.ops.nn.conv import is_small_grouped, winograd_outlook
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite
from ortpy.runtime.settings import Tuning

LINEAR, CONV, CONV_TRANSPOSE = "ortpy.Linear", "ortpy.Conv", "ortpy.ConvTranspose"

# The least depth and columns at which rounding a row costs less than its products save.
LEAST_SIZES = {"int16": (24, 24), "int8": (128, 48)}
LEAST_BFLOAT16_CHANNELS = 16
RAW_CHANNELS = 4  # of pixels or sound, whose faint parts matter
BFLOAT16_GAIN = 1.8  # over a direct float32 convolution, after the cost of rounding the input
WORTHWHILE_GAIN = 1.15  # of int16 over float32, by Winograd's cost model
# Early layers lie within this share of the weights, and no later than this many products.
EARLY_SHARE, EARLY_PRODUCTS = 1 / 6, 2

ONLY_READ_SHAPES = frozenset(
    {"Shape", "Size", "RandomNormalLike", "RandomUniformLike", "ortpy.FindLiveRows"}  # and masks
)
RANKINGS = frozenset({"TopK", "NonMaxSuppression"})  # a rounding reorders only near ties


def lower_precision(graph: Graph, tuning: Tuning) -> None:
    exact = _vocoder_latents(graph)
    _mark_sources(graph, exact)
    layers = []
    for node in graph.walk():
        if node.op == ATTENTION and node.output not in exact:
            node.attrs["precision"] = tuning.wider_precision
        elif node.op in (LINEAR, CONV, CONV_TRANSPOSE) and node.output not in exact:
            node.attrs["precision"] = _choose(node, tuning)
            layers += [node] * (node.attrs["precision"] != "float32")
    for layer in _early(layers):
        layer.attrs["precision"] = _wider(layer, tuning)
    if tuning.precision == "bfloat16":
        rewrite(graph, rules)


def _early(layers: list[Node]) -> Iterator[Node]:
    """The layers whose errors the rest of a deep network magnifies most."""
    sizes = [layer.inputs[1].constant.size for layer in layers]
    products, limit = 0, EARLY_SHARE * sum(sizes)
    for layer, so_far in zip(layers, accumulate(sizes), strict=True):
        products += layer.op == LINEAR
        if so_far > limit or products > EARLY_PRODUCTS:
            return
        yield layer


def _vocoder_latents(graph: Graph) -> set[Value]:
    """What enters a series of upsamplings along one axis.

    Such a decoder draws a waveform from it, whose phase moves far with the slightest change.
    """
    latents: set[Value] = set()
    upsampled_from: dict[Value, Value] = {}
    for node in graph.walk():
        source = next(filter(None, map(upsampled_from.get, filter(None, node.inputs))), None)
        if node.op == CONV_TRANSPOSE and node.attrs["rank"] == 1:
            latents.update([source] if source else [])
            source = source or node.inputs[0]
        if source is not None:
            upsampled_from.update(dict.fromkeys(node.outputs, source))
    return latents


def _choose(layer: Node, tuning: Tuning) -> str:
    x, weights = layer.inputs[0], layer.inputs[1].constant
    if weights is None or weights.dtype != FLOAT32 or x.dtype != FLOAT32:
        return "float32"
    if layer.op != LINEAR and (
        len(weights.shape) != layer.attrs["rank"] + 2 or layer.attrs["group"] < 1
    ):
        return "float32"  # lowering will report it
    if layer.op == CONV and is_small_grouped(layer):
        return "float32"
    wider = _wider(layer, tuning)
    if tuning.precision == "int8" and _suits_integers(layer, "int8"):
        return "int8"
    # Neighbouring pixels are alike, so a filter's terms mostly cancel and magnify bfloat16's
    # rounding. int16 is as fast, and precise enough for Winograd.
    if tuning.precision == "bfloat16" and (layer.op == LINEAR or wider == "float32"):
        return "bfloat16" if _suits_bfloat16(layer) else wider
    return wider


def _wider(layer: Node, tuning: Tuning) -> str:
    return tuning.wider_precision if _suits_integers(layer, "int16") else "float32"


def _depth_and_columns(layer: Node) -> tuple[int, ...]:
    """Of one group's matrix."""
    shape = layer.inputs[1].constant.shape
    if layer.op == LINEAR:
        return tuple(shape)
    taps, group = math.prod(shape[2:]), layer.attrs["group"]
    if layer.op == CONV:
        return shape[1] * taps, shape[0] // group
    phases = max(math.prod(layer.attrs["strides"]), 1)
    return shape[0] // group * -(-taps // phases), shape[1] * phases


def _suits_integers(layer: Node, precision: str) -> bool:
    sizes = zip(_depth_and_columns(layer), LEAST_SIZES[precision], strict=True)
    if any(size < least for size, least in sizes):
        return False
    if precision == "int8" and layer.op != LINEAR and not TARGET.has_byte_dot:
        return False  # bytes then give up part of their range, and gain a convolution little
    if layer.op != CONV:
        return True
    if precision == "int8":  # too coarse for a raw signal, and for Winograd, which saves more
        is_raw = layer.inputs[1].constant.shape[1] <= RAW_CHANNELS
        return not is_raw and winograd_outlook(layer, in_int16=True).form is None
    in_floats = winograd_outlook(layer)
    gain = winograd_outlook(layer, in_int16=True).gain / in_floats.gain
    return in_floats.form is None or gain >= WORTHWHILE_GAIN


def _suits_bfloat16(layer: Node) -> bool:
    channels = layer.inputs[1].constant.shape[0 if layer.op == LINEAR else 1]
    if channels % 2 or channels < LEAST_BFLOAT16_CHANNELS or layer.op == CONV_TRANSPOSE:
        return False
    if layer.op == LINEAR:
        return True
    return layer.attrs["input_slope"] == 1 and winograd_outlook(layer).gain <= BFLOAT16_GAIN


rules = Rules()


@rules.on(LINEAR, CONV)
def round_input(g: Builder, node: Node) -> Results:
    x = node.inputs[0]
    if node.attrs["precision"] != "bfloat16" or x.dtype != FLOAT32:
        return None
    return g.copy(node, g.op("ortpy.ToBfloat16", x), *node.inputs[1:])


def _mark_sources(graph: Graph, exact: set[Value]) -> None:
    """Adds the floats behind those in `exact`, and those that decide a shape, index or branch.

    Integers that only leave the graph, such as a predicted class, decide nothing.
    """
    for node in reversed(graph.nodes):
        decides = any(
            value in exact or (value.dtype not in FLOATS and value.uses.keys() - {graph.sink})
            for value in node.outputs
        )
        for body in node.graphs:
            exact.update(value for value in body.outputs if decides or value.dtype not in FLOATS)
            _mark_sources(body, exact)
            decides = decides or not exact.isdisjoint(body.inputs)
        if decides and node.op not in ONLY_READ_SHAPES | RANKINGS:
            exact.update(value for value in node.inputs if value and value.dtype in FLOATS)
        elif node.op == "Resize":
            exact.update(filter(None, node.inputs[1:]))
