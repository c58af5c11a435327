"""Chooses the layers that multiply by Winograd's inner product (kernels/gemm/inner_product.pyx)."""

from __future__ import annotations

import math

from ortpy._kernels.dtypes import FLOAT32
from ortpy._kernels.runtime.core import TARGET
from ortpy.compiler.graph.ir import Graph, Node

# Balancing a row costs as much as about ten columns do, and starting a tile as ten steps of depth.
MIN_DEPTH, MIN_COLUMNS, MIN_ROWS = 96, 96, 20
ZEN_5 = 0x1A


def has_spare_adders() -> bool:
    """Told by the CPU's model, never by timing, so that answers repeat. The tile needs AVX-512."""
    return bool(TARGET.vendor == "amd" and TARGET.family >= ZEN_5 and TARGET.lanes == 16)


def use_spare_adders(graph: Graph) -> None:
    for node in graph.walk():
        if (sizes := _depth_and_columns(node)) and node.attrs["precision"] == "float32":
            depth, columns = sizes
            if depth >= MIN_DEPTH and columns >= MIN_COLUMNS and not _has_few_rows(node):
                node.attrs["balanced"] = 1
        elif node.op == "ortpy.Attention":  # its kernel decides from each call's sizes
            node.attrs["balanced"] = 1


def _depth_and_columns(node: Node) -> tuple[int, ...] | None:
    if node.op not in ("ortpy.Linear", "ortpy.JoinedLinear", "ortpy.Conv"):
        return None
    weights = node.inputs[0 if node.op == "ortpy.JoinedLinear" else 1].constant
    if weights is None or weights.dtype != FLOAT32 or len(weights.shape) < 2:
        return None
    if node.op != "ortpy.Conv":
        return tuple(weights.shape)
    # A filter with several taps and no stride saves more by Winograd's convolution.
    is_direct = math.prod(weights.shape[2:]) == 1 or max(node.attrs["strides"], default=1) > 1
    if node.attrs["group"] != 1 or not is_direct:
        return None
    return math.prod(weights.shape[1:]), weights.shape[0]


def _has_few_rows(node: Node) -> bool:
    shape = node.output.shape
    if not shape or not all(isinstance(size, int) for size in shape[:-1]):
        return False
    return math.prod(shape[:-1]) < MIN_ROWS
