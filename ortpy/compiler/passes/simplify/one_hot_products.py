"""A one-hot matrix times a table picks rows, which a Gather does without arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT32, INT64
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.graph.pattern import constants, op, variables
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.passes.rewrite import Results, Rules

rules = Rules()

(indices,) = variables("indices")
classes, depth, values, table = constants("classes depth values table")


@rules.pattern(op.MatMul(op.Cast(op.Equal(indices, classes), to=FLOAT32), table))
def compared_with_each_class(g: Builder, indices: Value, classes: Value, table: Value) -> Results:
    if not indices.shape or indices.shape[-1] != 1 or indices.dtype not in (INT32, INT64):
        return None
    if not classes.shape or len(classes.shape) > len(indices.shape):
        return None
    count = classes.shape[-1]
    if not isinstance(count, int) or classes.integers() != list(range(count)):
        return None
    return _rows(g, table, count, g.Squeeze(indices, [-1]))


@rules.pattern(op.MatMul(getattr(op, "ortpy.OneHot")(indices, depth, values).named("node"), table))
def one_hot(
    g: Builder, indices: Value, depth: Value, values: Value, table: Value, node: Node
) -> Results:
    levels: Any = values.array()
    if node.attrs["axis"] not in (-1, indices.rank) or not np.array_equal(levels, [0, 1]):
        return None
    count = depth.scalar()
    if not isinstance(count, int):
        return None
    return _rows(g, table, count, g.Where(g.Less(indices, 0), g.Add(indices, count), indices))


def _rows(g: Builder, table: Value, count: int, indices: Value) -> Value | None:
    """An index outside the table must give zeros, as a one-hot row of all zeros does.

    So a row of zeros is appended, and indices are clipped to -1 or `count`, which both name it.
    """
    if table.dtype != FLOAT32 or table.rank != 2 or table.constant is None:
        return None
    rows = table.constant.array()
    if len(rows) != count or not np.isfinite(rows).all():  # 0 times infinity is not 0
        return None
    padded = table.constant.derive(
        lambda w: np.pad(w, [(0, 1), (0, 0)]), (count + 1, rows.shape[1])
    )
    return g.Gather(padded, g.Clip(indices, -1, count))
