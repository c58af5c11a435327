"""Pooling over windows, and local response normalisation."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.conv.window import Window
from ortpy._kernels.dtypes import FLOAT64, INT64
from ortpy.compiler.graph.ir import NEWEST, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.nn.window import channels_first, channels_last, output_shape
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

WINDOW_ATTRIBUTES = ("kernel_shape", "strides", "dilations", "pads", "auto_pad", "ceil_mode")


def _pool_channels_last(g: Builder, node: Node, output_count: int = 1, **more: Any) -> list[Value]:
    rank = len(node.attrs["kernel_shape"])
    x = channels_last(g, node.inputs[0], rank)
    results = g.several(f"{INTERNAL}.{node.op}", output_count, x, **node.attrs, **more)
    return [channels_first(g, result, rank) for result in results]


@composite()
def max_pool(
    g: Builder,
    x: Value,
    *,
    node: Node,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Value]:
    return _pool_channels_last(g, node, min(len(node.outputs), 2))


@composite()
def average_pool(
    g: Builder,
    x: Value,
    *,
    node: Node,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> list[Value]:
    # onnxruntime counts as padding the part of a window that overhangs its axis: before opset 19,
    # and in QLinearAveragePool, whose expansion has the version NEWEST.
    is_padded = count_include_pad and not ceil_mode and not 19 <= node.version < NEWEST
    return _pool_channels_last(g, node, overhang="padded" if is_padded else "cut off")


@composite()
def lp_pool(
    g: Builder,
    x: Value,
    *,
    node: Node,
    kernel_shape: Ints,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: float = 2,
) -> list[Value]:
    return _pool_channels_last(g, node)


def _window(attrs: dict[str, Any], make: Any = kernels.Window) -> Any:
    given = {name: attrs[name] for name in WINDOW_ATTRIBUTES if name in attrs}
    return make(len(attrs["kernel_shape"]), overhang=attrs.get("overhang", "cut off"), **given)


def _pooled(node: Node) -> list[Fact]:
    x = node.inputs[0]
    try:
        shape = output_shape(_window(node.attrs, Window), x)
    except (InvalidGraph, LookupError, ValueError):  # lowering or the kernel says what is wrong
        shape = None
    return [Fact(x.dtype, shape), Fact(INT64, shape)]


@operator("MaxPool", domain=INTERNAL, facts=_pooled)
def max_pool_channels_last(x: Value, *, storage_order: int = 0, **window: Any) -> Recipe:
    """Indices are laid out like the maxima, but count positions with the channels first."""
    return kernels.MaxPool(_window(window), storage_order)


@operator("AveragePool", domain=INTERNAL, facts=_pooled)
def average_pool_channels_last(x: Value, *, count_include_pad: int = 0, **window: Any) -> Recipe:
    return kernels.AveragePool(_window(window), count_include_pad)


@operator("LpPool", domain=INTERNAL, facts=_pooled)
def lp_pool_channels_last(x: Value, *, p: float = 2, **window: Any) -> Recipe:
    return kernels.LpPool(_window(window), p)


@composite("LRN")
def lrn(
    g: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    def normalised(x: Value, rank: int) -> Value:
        x = channels_last(g, x, rank)
        y = g.op("ortpy.LRN", x, size=size, alpha=alpha, beta=beta, bias=bias)
        return channels_first(g, y, rank)

    if x.rank is None:
        return g.Reshape(normalised(g.Reshape(x, [0, 0, -1]), 1), g.Shape(x))
    return normalised(x, max(x.rank - 2, 0))


@operator("LRN", domain=INTERNAL, facts=like_input)
def lrn_channels_last(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Recipe:
    def in_double(x: Array) -> Array:
        squares, sums = x * x, x * x
        for distance in range(1, min(size // 2 + 1, x.shape[-1])):
            sums[..., :-distance] += squares[..., distance:]
            if 2 * distance < size:
                sums[..., distance:] += squares[..., :-distance]
        return np.asarray(x / (bias + alpha / size * sums) ** beta)

    kernel = kernels.LRN(size, alpha, beta, bias)
    return kernels.NumpyKernel(in_double) if x.dtype == FLOAT64 else kernel
