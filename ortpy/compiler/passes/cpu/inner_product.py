"""Chooses the layers that multiply by Winograd's inner product (kernels/gemm/inner_product.pyx)."""

from __future__ import annotations

import math

from ortpy._kernels.dtypes import FLOAT32
from ortpy._kernels.runtime.core import TARGET
from ortpy.compiler.graph.ir import Graph, Node
from ortpy.runtime.constant import Constant

# Balancing a row costs as much as about ten columns do, and starting a tile as ten steps of depth.
MIN_DEPTH, MIN_COLUMNS, MIN_WEIGHTS, MIN_ROWS = 96, 96, 128 * 128, 20
MIN_WINOGRAD_CHANNELS, MIN_WINOGRAD_PIXELS = 256, 400
ZEN_5 = 0x1A
PRODUCTS = ("ortpy.Linear", "ortpy.JoinedLinear", "ortpy.Conv")


def has_spare_adders() -> bool:
    """Told by the CPU's model, never by timing, so that answers repeat. The tile needs AVX-512."""
    return bool(TARGET.vendor == "amd" and TARGET.family >= ZEN_5 and TARGET.lanes == 16)


def use_spare_adders(graph: Graph) -> None:
    for node in graph.walk():
        if node.op == "ortpy.Attention":  # its kernel decides from each call's sizes
            node.attrs["balanced"] = 1
        if node.op not in PRODUCTS or node.attrs["precision"] != "float32":
            continue
        weights = node.inputs[0 if node.op == "ortpy.JoinedLinear" else 1].constant
        if weights is None or weights.dtype != FLOAT32 or len(weights.shape) < 2:
            continue
        if _pays_in_conv(node, weights) if node.op == "ortpy.Conv" else _pays(node, *weights.shape):
            node.attrs["balanced"] = 1


def _pays(node: Node, depth: int, columns: int) -> bool:
    is_large = depth >= MIN_DEPTH and columns >= MIN_COLUMNS and depth * columns >= MIN_WEIGHTS
    return is_large and _rows(node) >= MIN_ROWS


def _pays_in_conv(conv: Node, weights: Constant) -> bool:
    from ortpy._kernels.conv.winograd_balanced import MAX_CHANNELS
    from ortpy.compiler.ops.nn.conv import is_direct

    outputs, inputs = weights.shape[:2]
    if conv.attrs["group"] != 1:
        return False
    if is_direct(conv):
        return _pays(conv, math.prod(weights.shape[1:]), outputs)
    is_wide = min(inputs, outputs) >= MIN_WINOGRAD_CHANNELS and inputs <= MAX_CHANNELS
    return is_wide and _rows(conv) >= MIN_WINOGRAD_PIXELS


def _rows(node: Node) -> float:
    """A size that is not known may be large."""
    shape = node.output.shape or (None, None)
    return math.prod(size if isinstance(size, int) else MIN_WINOGRAD_PIXELS for size in shape[:-1])
