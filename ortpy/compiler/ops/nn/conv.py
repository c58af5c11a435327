"""Convolution and transposed convolution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ortpy._kernels.conv.depthwise import LARGEST_GROUP, MAX_OUTER_TAPS
from ortpy._kernels.conv.filters import Filter
from ortpy._kernels.conv.window import Window
from ortpy._kernels.conv.winograd import winograd_form
from ortpy._kernels.dtypes import FLOAT32, UNKNOWN
from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, MICROSOFT, Lowered, composite, operator
from ortpy.compiler.opdef.signature import Floats, Ints
from ortpy.compiler.opdef.sizes import product
from ortpy.compiler.ops.nn.window import (
    channels_first,
    channels_last,
    output_shape,
    spatial_rank_of,
)
from ortpy.compiler.ops.tensor.matmul import float_weights, result_type
from ortpy.errors import InvalidArgument, InvalidGraph
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.plan import Recipe

MAX_FILTER_GROWTH = 64
# Where sizes are free, a filter is taken to meet a large plane.
MAX_GUESSED_WEIGHTS, GUESSED_PIXELS = 128 * 128 * 9, 4096
WINDOW_ATTRIBUTES = ("strides", "dilations", "pads", "auto_pad", "output_padding", "output_shape")


def window_of(node: Node, make: Any = Window) -> Any:
    """Of a channels-last node, or its recipe. Its taps are right only if the weights' are known."""
    settings = {name: node.attrs[name] for name in WINDOW_ATTRIBUTES if name in node.attrs}
    transposed = "output_padding" in node.attrs
    return make(node.attrs["rank"], _taps(node.inputs[1]), transposed=transposed, **settings)


def _taps(weights: Value) -> Any:
    taps = weights.shape[2:] if weights.shape else ()
    return taps if all(isinstance(size, int) for size in taps) else ()


def conv_facts(node: Node) -> Fact:
    x, weights = node.inputs[:2]
    if not _taps(weights):
        return Fact(result_type(node), [None] * (node.attrs["rank"] + 2))
    channels = weights.shape[0]
    if "output_padding" in node.attrs:
        channels = product([weights.shape[1], node.attrs["group"]])
    *sizes, _ = output_shape(window_of(node), x)
    return Fact(result_type(node), [*sizes, channels])


def _wrapped(g: Builder, op: str, x: Value, w: Value, b: Value | None, **attrs: Any) -> Value:
    attrs = {name: value for name, value in attrs.items() if value is not None}
    kernel_shape = attrs.pop("kernel_shape", ())
    if kernel_shape and _taps(w) and kernel_shape != _taps(w):
        raise InvalidGraph(f"kernel_shape is {list(kernel_shape)}, but the weights are {w.shape}")
    rank = spatial_rank_of(w, x, kernel_shape=kernel_shape, **attrs)
    if rank < 1:
        raise InvalidGraph("the input and the weights need a rank of at least 3")
    y = g.op(op, channels_last(g, x, rank), w, b, rank=rank, **attrs)
    return channels_first(g, y, rank)


@composite()
def conv(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    return _wrapped(
        g, "ortpy.Conv", x, w, b, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip


@composite()
def conv_transpose(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    return _wrapped(
        g, "ortpy.ConvTranspose", x, w, b, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, output_padding=output_padding, output_shape=output_shape,
        pads=pads, strides=strides,
    )  # fmt: skip


@composite(domain=MICROSOFT)
def fused_conv(
    g: Builder,
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    **attrs: Any,
) -> Value:
    y = g.Conv(x, w, b, **attrs)
    y = y if z is None else g.Add(y, z)
    if activation == "Clip":
        return g.Clip(y, *activation_params)
    settings = dict(zip(("alpha", "beta"), activation_params, strict=False))
    return g.op(activation, y, **settings) if activation else y


def is_depthwise(weights: Value, group: int, largest: int = 1) -> bool:
    """Whether no group has more than `largest` input or output channels."""
    taps = _taps(weights)
    if not taps or weights.shape is None or math.prod(taps[:-1]) > MAX_OUTER_TAPS:
        return False
    outputs, inputs = weights.shape[:2]
    if group < 1 or not isinstance(outputs, int) or not isinstance(inputs, int):
        return False
    return 0 < inputs <= largest and group <= outputs <= largest * group


def is_small_grouped(conv: Node) -> bool:
    """Whether the depthwise kernel, which lays groups side by side in a vector, suits it."""
    weights, group = conv.inputs[1], conv.attrs["group"]
    if group == 1:  # with a stride, one channel would take up a whole vector there too
        return is_depthwise(weights, 1) and conv.attrs["strides"][-1:] in ((), (1,))
    return is_depthwise(weights, group, LARGEST_GROUP)


@operator("Conv", domain=INTERNAL, facts=conv_facts, takes_epilogue=True)
def conv_channels_last(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    rank: int,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
    winograd: int = 0,
    input_slope: float = 1.0,
    precision: str = "float32",
    balanced: int = 0,
    node: Node,
) -> Recipe | Lowered:
    """Weights keep ONNX's layout. An `input_slope` applies a leaky ReLU to the input.

    In bfloat16, x must be of that type.
    """
    if result_type(node) not in (FLOAT32, UNKNOWN):
        return _in_numpy(node)
    if is_small_grouped(node) and input_slope == 1:
        return _filter(node, kernels.Depthwise, _pack_by_tap)
    pack = partial(pack_as_matrices, node)
    return _filter(node, partial(kernels.Conv, input_slope=input_slope), pack)


@operator("ConvTranspose", domain=INTERNAL, facts=conv_facts, takes_epilogue=True)
def conv_transpose_channels_last(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    rank: int,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    precision: str = "float32",
    node: Node,
) -> Recipe | Lowered:
    if x.dtype not in (FLOAT32, UNKNOWN):
        return _in_numpy(node)
    if group > 1 and is_depthwise(weights, group) and dilations[-1:] in ((), (1,)):
        return _filter(node, kernels.Depthwise, _pack_by_tap)
    if _is_mostly_gaps(node):
        return _in_numpy(node)
    return _filter(node, kernels.ConvTranspose, partial(_pack_by_phase, node))


def _pack_by_phase(node: Node, weights: Constant) -> list[Recipe]:
    from ortpy._kernels.conv.conv_transpose import phase_matrices, phase_matrices_shape

    window, group = window_of(node), node.attrs["group"]
    shape = phase_matrices_shape(window, group, weights.shape)
    key = "by phase", group, node.attrs["strides"], node.attrs["dilations"]
    matrices = weights.shared(
        key, lambda: weights.derive(partial(phase_matrices, window, group), shape)
    )
    return [float_weights(matrices, node.attrs["precision"])]


def _is_mostly_gaps(node: Node) -> bool:
    """ConvTranspose fills in the gaps that a wide stride or dilation leaves between the taps."""
    window_of(node)  # validates the attributes
    rank, growth = node.attrs["rank"], 1.0
    given = _taps(node.inputs[1]), node.attrs["strides"], node.attrs["dilations"]
    for taps, stride, dilation in zip(*(values or [1] * rank for values in given), strict=True):
        growth *= ((taps - 1) * dilation // stride + 1) * stride / taps
    return bool(_taps(node.inputs[1])) and growth > MAX_FILTER_GROWTH


def _in_numpy(node: Node) -> Recipe:
    from ortpy.compiler.ops.nn.plain_conv import plain_conv

    return plain_conv(window_of(node), node.attrs["group"])


def _filter(
    node: Node, kernel: Callable[..., Recipe], pack: Callable[[Constant], list[Recipe]]
) -> Lowered:
    x, weights, bias = node.inputs[0], node.inputs[1], node.input(2)
    window, group = window_of(node, kernels.Window), node.attrs["group"]
    if weights.constant is None or weights.dtype != FLOAT32:
        return Lowered(kernel(window, group), [x, bias, weights])
    Filter(window_of(node), group, weights.shape)  # refuses a shape that the packers could not take
    return Lowered(kernel(window, group, weights.shape, *pack(weights.constant)), [x, bias])


def _pack_by_tap(weights: Constant) -> list[Recipe]:
    shape = *weights.shape[:2], math.prod(weights.shape[2:])
    return [kernels.Packed(weights.derive(lambda array: array.reshape(shape).T, shape[::-1]))]


def is_direct(conv: Node) -> bool:
    """Whether no call can gain from Winograd's convolution."""
    if math.prod(_taps(conv.inputs[1])) == 1 or max(conv.attrs["strides"], default=1) > 1:
        return True
    shape = conv.inputs[0].shape
    is_one_image = shape and shape[0] == 1 and all(isinstance(size, int) for size in shape)
    return bool(is_one_image) and winograd_outlook(conv).form is None


def pack_as_matrices(node: Node, weights: Constant) -> list[Recipe]:
    groups, taps, precision = (
        node.attrs["group"],
        math.prod(weights.shape[2:]),
        node.attrs["precision"],
    )
    outputs, depth = weights.shape[0] // groups, weights.shape[1] * taps

    def by_group(array: Array) -> Array:
        return array.reshape(groups, outputs, depth).transpose(0, 2, 1)

    matrices = weights.shared(
        ("by group", groups), lambda: weights.rearranged(by_group, (groups, depth, outputs))
    )
    if node.attrs["balanced"] and is_direct(node):
        return [float_weights(matrices, balanced=1, taps=taps)]
    may_transform = bool(node.attrs["winograd"]) and taps > 1 and precision in ("float32", "int16")
    direct = float_weights(matrices, precision, taps=taps, may_narrow=not may_transform)
    if not may_transform:
        return [direct]
    kernel, transformed = kernels.Winograd, kernels.WinogradWeights
    if precision == "int16":
        kernel, transformed = kernels.Int16Winograd, kernels.Int16WinogradWeights
    elif node.attrs["balanced"]:
        kernel, transformed = kernels.BalancedWinograd, kernels.BalancedWinogradWeights
    form = winograd_outlook(node, in_int16=precision == "int16").form
    # Large filters are not transformed on a guess: they often meet planes too small to pay.
    is_guess = not all(isinstance(size, int) for size in _spatial_sizes(node))
    if form is None or (is_guess and weights.size > MAX_GUESSED_WEIGHTS):
        return [direct, kernel(direct, taps)]
    return [direct, kernel(direct, taps, transformed(direct, taps, form))]


class Outlook(NamedTuple):
    form: int | None = None  # of Winograd's convolution, if one pays
    gain: float = 1.0  # the expected speed over a direct convolution in float32


def _spatial_sizes(conv: Node) -> Sequence[Any]:
    shape = conv.inputs[0].shape
    return shape[1:-1] if shape else (None,) * conv.attrs["rank"]


def winograd_outlook(conv: Node, in_int16: bool = False) -> Outlook:
    """Asks the kernel, which alone knows what suits Winograd, for the form and its gain."""
    weights, group, sizes = conv.inputs[1].constant, conv.attrs["group"], _spatial_sizes(conv)
    if not conv.attrs["winograd"] or weights is None or len(weights.shape) < 3 or group < 1:
        return Outlook()
    if unknown := sum(not isinstance(size, int) for size in sizes):
        guess = round(GUESSED_PIXELS ** (1 / unknown))
        sizes = [size if isinstance(size, int) else guess for size in sizes]
    try:
        channels = weights.shape[1], weights.shape[0] // group
        return Outlook(*winograd_form(window_of(conv), sizes, *channels, in_int16))
    except InvalidArgument:  # a call will say so
        return Outlook()
