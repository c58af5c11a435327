"""A product reads one-hot encoded columns by picking rows of its weights, and never builds them.

scikit-learn joins the encoders' outputs and the numeric columns into one wide matrix. With two
encoders of 3 and 2 categories and one number, `[0 1 0 | 1 0 | x] @ W` is `W[1] + W[3] + x W[5]`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.classical.scores import class_labels
from ortpy.compiler.passes.rewrite import Results, Rules
from ortpy.runtime.constant import Constant

ENCODER = "ai.onnx.ml.OneHotEncoder"
MAX_DEPTH = 6  # of the Concats and Reshapes between an encoder and the product

rules = Rules()


@rules.on("MatMul")
def pick_rows(g: Builder, node: Node) -> Results:
    x, weights = node.inputs
    if x.rank != 2 or weights.rank != 2 or weights.constant is None or weights.dtype != FLOAT32:
        return None
    parts = x.producer.inputs if _joins_columns(x) else [x]
    found = [_category_counts(part) for part in parts]
    counts = [count for each in found for count in each or ()]
    widths: list[Any] = [part.shape[-1] if part.rank == 2 else None for part in parts]
    depth, columns = weights.shape
    if not all(isinstance(width, int) for width in widths) or sum(widths) != depth:
        return None
    if sum(counts) <= len(counts) + columns or not np.isfinite(table := weights.array()).all():
        return None  # it would gain nothing; and 0 times infinity is not 0

    is_encoded = np.repeat([each is not None for each in found], widths)
    ends = np.cumsum(counts)
    padded = np.insert(table[is_encoded], ends, 0, 0)  # a row of zeros for each unknown category
    starts = (ends - counts + np.arange(len(counts))).astype(np.int32)
    encoded = [_positions(g, part) for part, each in zip(parts, found, strict=True) if each]
    picked = g.Gather(padded, g.Add(g.Concat(*encoded, axis=1), starts))
    sums = g.ReduceSum(picked, [1], keepdims=0)
    if is_encoded.all():
        return sums
    # Joined, not added, so that columns of unequal lengths are still refused.
    rest = g.Concat(
        sums, *(part for part, each in zip(parts, found, strict=True) if not each), axis=1
    )
    return g.MatMul(rest, np.concatenate([np.eye(columns, dtype=np.float32), table[~is_encoded]]))


def _joins_columns(value: Value) -> bool:
    node = value.made_by("Concat")
    if node is None or not value.sole_use or not value.rank:
        return False
    return node.attrs["axis"] in (-1, value.rank - 1)


def _category_counts(value: Value, depth: int = 0) -> list[int] | None:
    """Those of the encoders that lie side by side in its last axis, if it holds nothing else."""
    node, width = value.producer, (value.shape or (None,))[-1]
    if node is None or not value.sole_use or depth > MAX_DEPTH or not isinstance(width, int):
        return None
    if node.op == ENCODER:
        return [width] if width else None
    if node.op == "Reshape" and value.rank == 2 and (node.inputs[0].shape or ())[-1:] == (width,):
        return _category_counts(node.inputs[0], depth + 1)
    if not _joins_columns(value) or len(set(node.inputs)) < len(node.inputs):
        return None
    parts = [_category_counts(part, depth + 1) for part in node.inputs]
    return [count for part in parts for count in part or ()] if all(parts) else None


def _positions(g: Builder, value: Value) -> Value:
    """As the value, but with each encoder's category number in place of its columns."""
    node = value.producer
    assert node is not None
    if node.op == "Concat":
        return g.Concat(*(_positions(g, part) for part in node.inputs), axis=-1)
    if node.op == "Reshape":
        encoders = len(_category_counts(value) or ())
        return g.Reshape(_positions(g, node.inputs[0]), [-1, encoders])
    keys = Constant.of(class_labels(node.attrs["cats_int64s"], node.attrs["cats_strings"]))
    traits = {"keys": keys, "truncates": 1, "allows_unknown": node.attrs["zeros"]}
    return g.Unsqueeze(g.op("ortpy.FindCategory", node.inputs[0], **traits), [-1])
