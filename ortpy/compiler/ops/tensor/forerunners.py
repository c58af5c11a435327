"""onnxruntime's own operators that standard ones can spell. Most are older than those."""

from __future__ import annotations

from typing import Any

from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import MICROSOFT, composite
from ortpy.compiler.opdef.signature import Ints
from ortpy.compiler.ops.nn.window import channels_first, channels_last


@composite(domain=MICROSOFT)
def expand_dims(g: Builder, x: Value, axis: Value) -> Value:
    return g.Unsqueeze(x, g.Reshape(g.Cast(axis, to=INT64), [1]))


@composite("GatherND", domain=MICROSOFT)
def gather_nd(g: Builder, data: Value, indices: Value) -> Value:
    return g.GatherND(data, g.Cast(indices, to=INT64))


@composite(domain=MICROSOFT)
def grid_sample(
    g: Builder,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    return g.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@composite(domain=MICROSOFT)
def nhwc_max_pool(g: Builder, x: Value, *, kernel_shape: Ints, **window: Any) -> Value:
    rank = len(kernel_shape)
    pooled = g.MaxPool(channels_first(g, x, rank), kernel_shape=kernel_shape, **window)
    return channels_last(g, pooled, rank)


@composite(domain=MICROSOFT)
def pad(
    g: Builder, data: Value, pads: Value, value: Value | None = None, *, mode: str = "constant"
) -> Value:
    """`pads` may be a matrix of one row."""
    return g.Pad(data, g.Reshape(pads, [-1]), value and g.Reshape(value, []), mode=mode)


@composite("Range", domain=MICROSOFT)
def range_(g: Builder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    """The operands may be vectors of one element."""
    return g.Range(*(g.Reshape(value, []) if value else 1 for value in (start, limit, delta)))


@composite(domain=MICROSOFT)
def transpose_mat_mul(
    g: Builder, a: Value, b: Value, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    return g.op(f"{MICROSOFT}.FusedMatMul", a, b, alpha=alpha, transA=transA, transB=transB)


@composite(domain=MICROSOFT)
def trilu(g: Builder, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return g.Trilu(x, k, upper=upper)


@composite(domain=MICROSOFT)
def unique(g: Builder, x: Value) -> list[Value]:
    """The values in the order of their appearance, each element's index among them, and counts."""
    values, _, indices, counts = g.several("Unique", 4, x, sorted=0)
    return [values, indices, counts]


@composite("MemcpyFromHost")
@composite("MemcpyToHost")
def memcpy(g: Builder, x: Value) -> Value:
    """In files that onnxruntime has saved from a session on a GPU."""
    return g.Identity(x)
