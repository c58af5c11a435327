"""Folds what stands next to a product or a convolution into it: scales, shifts and padding."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.nn.conv import winograd_outlook
from ortpy.compiler.ops.tensor.matmul import TYPED_PRODUCTS, is_weight_matrix, swap_last_axes
from ortpy.compiler.passes.rewrite import Results, Rules
from ortpy.runtime.constant import Array, Constant

CONVOLUTIONS = ("ortpy.Conv", "ortpy.ConvTranspose")
MAX_TERM = 1 << 20
# Larger weights are not read just to learn that a moderate factor keeps them in range.
MAX_CHECKED_WEIGHTS = 1 << 16
LEAST_NORMAL = 2.0**-126
FEW_COLUMNS = 8

rules = Rules()


def allow_winograd(graph: Graph) -> None:
    for node in graph.walk():
        if node.op == "ortpy.Conv":
            node.attrs["winograd"] = 1


@rules.on("MatMul")
def choose_product(g: Builder, node: Node) -> Results:
    a, b = node.inputs
    if a.dtype != FLOAT32 and a.dtype not in TYPED_PRODUCTS:
        return None
    if is_weight_matrix(b):
        return g.op("ortpy.Linear", a, b)
    if (
        b.constant is not None
        and b.dtype == FLOAT32
        and b.shape
        and 2 < len(b.shape) <= (a.rank or 0)
    ):
        shape = b.constant.shape
        if all(size == 1 for size in shape[:-2]):
            return g.op(
                "ortpy.Linear", a, b.constant.derive(lambda w: w.reshape(shape[-2:]), shape[-2:])
            )
    if flipped := _before_swap(b):
        return g.op("ortpy.MatMulTransposed", a, flipped)
    flipped = _before_swap(a)
    if flipped and flipped.rank == b.rank and _is_narrow(b) and not _is_narrow(flipped):
        # (A^T B)^T is B^T A: only narrow matrices are transposed, and A is read in place.
        return swap_last_axes(g, g.MatMul(swap_last_axes(g, b), flipped))
    return None


def _is_narrow(matrix: Value) -> bool:
    columns = matrix.shape[-1] if matrix.shape else None
    return isinstance(columns, int) and columns <= FEW_COLUMNS


def _before_swap(value: Value) -> Value | None:
    """The input of the Transpose that makes the value, if that only swaps the last two axes."""
    transpose = value.made_by("Transpose")
    perm = (transpose and transpose.attrs["perm"]) or ()
    swaps = len(perm) > 1 and perm == (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2)
    return transpose.inputs[0] if transpose and swaps else None


def _output_channels(layer: Node) -> int:
    shape = layer.inputs[1].constant.shape
    if layer.op == "ortpy.ConvTranspose":
        return int(shape[1] * layer.attrs["group"])
    return int(shape[0 if layer.op == "ortpy.Conv" else 1])


def is_moderate(terms: Array) -> bool:
    """Whether scales or shifts may be merged with others.

    A huge shift may be meant to round: (x + 2^23) - 2^23 is a whole number.
    """
    return bool((np.abs(terms) <= MAX_TERM).all())


def stays_in_range(values: Array, factors: Array) -> bool:
    """Whether the float32 products neither overflow nor underflow, so that they can be stored."""
    with np.errstate(all="ignore"):
        before, after = np.abs(values), np.abs(values * factors)
    vanishes = (after < LEAST_NORMAL) & (before > 0) & (factors != 0)
    return not (vanishes | (np.isinf(after) & np.isfinite(before))).any()


def _layer_and_terms(node: Node, side: int) -> tuple[Node, Array, Array | None] | None:
    """For `layer(...) op constant`: the layer, the constant's value for each channel, the bias."""
    y, other = node.inputs[side], node.inputs[1 - side]
    layer = y.producer
    if layer is None or layer.op not in (*CONVOLUTIONS, "ortpy.Linear") or y.sole_use is not node:
        return None
    bias = layer.input(2)
    operands = [other, layer.inputs[1], *([bias] if bias else [])]
    if any(value.constant is None or value.dtype != FLOAT32 for value in operands):
        return None
    if layer.op in CONVOLUTIONS and layer.inputs[1].rank != layer.attrs["rank"] + 2:
        return None
    channels, shape = _output_channels(layer), other.constant.shape
    if len(shape) > (y.rank or 1) or any(size != 1 for size in shape[:-1]):
        return None
    if other.constant.size not in (1, channels) or (bias and bias.shape != (channels,)):
        return None
    terms = np.broadcast_to(other.array().ravel(), channels)
    return (layer, terms, bias and bias.array()) if is_moderate(terms) else None


@rules.on("Add", "Sub")
def fold_shift(g: Builder, node: Node) -> Results:
    found = _layer_and_terms(node, 0) or (_layer_and_terms(node, 1) if node.op == "Add" else None)
    if found is None:
        return None
    layer, terms, bias = found
    shift = terms if node.op == "Add" else -terms
    return g.copy(layer, *layer.inputs[:2], np.array(shift if bias is None else bias + shift))


@rules.on("Mul", "Div")
def fold_scale(g: Builder, node: Node) -> Results:
    found = _layer_and_terms(node, 0) or (_layer_and_terms(node, 1) if node.op == "Mul" else None)
    # A MatMul's scale is left to its epilogue: once scaled, its weights would not fit 16 bits.
    if found is None or found[0].op not in CONVOLUTIONS:
        return None
    layer, terms, bias = found
    if not terms.all() or (node.op == "Div" and (np.abs(terms) < 1 / MAX_TERM).any()):
        return None
    scale = terms if node.op == "Mul" else 1 / terms
    weights: Constant = layer.inputs[1].constant
    groups, transposed = layer.attrs["group"], layer.op == "ortpy.ConvTranspose"
    if groups < 1 or weights.shape[0] % groups or not weights.size:
        return None

    grouped = groups, weights.shape[0] // groups, weights.shape[1], -1
    factors = scale.reshape((groups, 1, -1, 1) if transposed else (groups, -1, 1, 1))
    is_checked = weights.size <= MAX_CHECKED_WEIGHTS or (np.abs(scale) < 1 / MAX_TERM).any()
    if is_checked and not stays_in_range(weights.array().reshape(grouped), factors):
        return None

    def scaled(values: Array) -> Array:
        return (values.reshape(grouped) * factors).reshape(values.shape)

    return g.copy(
        layer, layer.inputs[0], weights.derive(scaled), None if bias is None else bias * scale
    )


@rules.on("ortpy.Conv")
def fold_padding(g: Builder, node: Node) -> Results:
    pad, rank = node.inputs[0].made_by("Pad"), node.attrs["rank"]
    if pad is None or pad.attrs["mode"] != "constant":
        return None
    if node.attrs["auto_pad"] != "NOTSET" and (
        node.attrs["auto_pad"] != "VALID" or node.attrs["pads"]
    ):
        return None
    fill, given = pad.input(2), pad.input(3)
    amounts, axes = pad.inputs[1].integers(), given.integers() if given else list(range(rank + 2))
    if (fill and fill.scalar() != 0) or not amounts or not axes or len(amounts) != 2 * len(axes):
        return None
    pads = list(node.attrs["pads"] or [0] * 2 * rank)
    if len(pads) != 2 * rank or min(amounts) < 0 or pad.inputs[0].rank != rank + 2:
        return None
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        spatial = (axis + rank + 2 if axis < 0 else axis) - 1
        if 0 <= spatial < rank:
            pads[spatial] += before
            pads[rank + spatial] += after
        elif before or after:
            return None
    return g.copy(node, pad.inputs[0], *node.inputs[1:], pads=pads, auto_pad="NOTSET")


@rules.on("ortpy.Conv")
def absorb_leaky_input(g: Builder, node: Node) -> Results:
    """Moves a leaky ReLU into Winograd's input transform, where it is free.

    This matters only if its input has other readers. Otherwise it becomes its producer's epilogue.
    """
    x: Value = node.inputs[0]
    leaky = x.made_by("LeakyRelu")
    if leaky is None or not 0 < leaky.attrs["alpha"] < 1 or x.dtype != FLOAT32:
        return None
    if (
        node.attrs["input_slope"] != 1
        or len(leaky.inputs[0].uses) == 1
        or winograd_outlook(node).form is None
    ):
        return None
    return g.copy(node, leaky.inputs[0], *node.inputs[1:], input_slope=leaky.attrs["alpha"])
