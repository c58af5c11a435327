"""Reading the scales and zero points of QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT8, UINT8, numpy_type
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.quantised.quantise import BYTES, Grid

# Within these, ratios of scales neither overflow nor vanish.
LEAST_SCALE, GREATEST_SCALE = 1e-15, 1e15


def grid_of(node: Node | None) -> Grid | None:
    """For a conversion between float32 and 8 bits with one constant scale and zero point."""
    if node is None:
        return None
    real, levels = node.inputs[0], node.output
    if node.op == "DequantizeLinear":
        real, levels = levels, real
    scale, zero = node.inputs[1], node.input(2)
    if levels.dtype not in BYTES or (zero and zero.dtype != levels.dtype):
        return None
    if not real.dtype == scale.dtype == (node.attrs.get("precision") or FLOAT32) == FLOAT32:
        return None
    step, origin = scale.scalar(), zero.scalar() if zero else 0
    if step is None or origin is None or not LEAST_SCALE <= step <= GREATEST_SCALE:
        return None
    low = -128 if levels.dtype == INT8 else 0
    return Grid(levels.dtype, step, origin, low, low + 255)


def dequantised(value: Value | None) -> tuple[Any, Grid] | None:
    """The 8-bit tensor that a value is made from, and its grid."""
    node = value.made_by("DequantizeLinear") if value else None
    return (node.inputs[0], grid) if node and (grid := grid_of(node)) else None


def with_other_sign(grid: Grid) -> Grid:
    """The same real numbers, as uint8 in place of int8 or the reverse."""
    dtype, shift = (UINT8, 128) if grid.dtype == INT8 else (INT8, -128)
    return Grid(dtype, grid.scale, grid.zero + shift, grid.low + shift, grid.high + shift)


def factors(grid: Grid) -> tuple[Any, Any]:
    return np.float32(grid.scale), np.array(grid.zero, numpy_type(grid.dtype))


def dequantise(g: Builder, levels: Value, grid: Grid) -> Value:
    return g.DequantizeLinear(levels, *factors(grid))


def quantise(g: Builder, x: Value, grid: Grid) -> Value:
    if grid.high - grid.low < 255:
        x = g.Clip(x, *((level - grid.zero) * grid.scale for level in (grid.low, grid.high)))
    return g.QuantizeLinear(x, *factors(grid))
