"""What the models of ai.onnx.ml share: rows of features in, labels and transformed scores out."""

from __future__ import annotations

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, FLOAT64, INT64
from ortpy.compiler.graph.ir import Dim, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.signature import Ints, Strings
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_float(g: Builder, x: Value) -> Value:
    return x if x.dtype == FLOAT32 else g.Cast(x, to=FLOAT32)


def as_rows(g: Builder, x: Value) -> Value:
    """Float32 [rows, features]. A vector is one row."""
    return as_float(g, x if x.rank == 2 else g.Flatten(x, axis=-1))


def row_count(x: Value) -> Dim | None:
    return None if not x.shape else x.shape[0] if x.rank == 2 else 1


def class_labels(integers: Ints, strings: Strings) -> Array:
    if not (integers or strings):
        raise InvalidGraph("there are no class labels")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def transformed(g: Builder, scores: Value, post_transform: str) -> Value:
    match post_transform:
        case "NONE":
            return scores
        case "SOFTMAX":
            return g.Softmax(scores, axis=1)
        case "LOGISTIC":
            return g.Sigmoid(scores)
        case "SOFTMAX_ZERO":
            lowest = g.CastLike(np.float32(-np.inf), scores)
            return g.Softmax(g.Where(g.LessOrEqual(g.Abs(scores), 1e-7), lowest, scores), axis=1)
        case "PROBIT":
            return _probit(g, scores)
    raise InvalidGraph(
        f"post_transform is {post_transform!r}, not one of {', '.join(POST_TRANSFORMS)}"
    )


def regressed(g: Builder, scores: Value, targets: int, post_transform: str) -> Value:
    """The softmax of a single target is left out: it would always be 1."""
    if targets == 1 and post_transform in ("SOFTMAX", "SOFTMAX_ZERO"):
        return scores
    return transformed(g, scores, post_transform)


def classified(g: Builder, scores: Value, labels: Array, post_transform: str) -> list[Value]:
    best = g.ArgMax(scores, axis=1, keepdims=0)
    return [g.Gather(labels, best), transformed(g, scores, post_transform)]


def classified_by_one_score(
    g: Builder, score: Value, labels: Array, post_transform: str, *, is_probability: bool
) -> list[Value]:
    """For two classes, given [rows, 1]: the second class's probability, or its margin."""
    second_wins = g.Greater(score, 0.5 if is_probability else 0.0)
    label = g.Gather(labels, g.Cast(g.Reshape(second_wins, [-1]), to=INT64))
    first = g.Add(g.Neg(score), 1.0) if is_probability else g.Neg(score)
    return [label, transformed(g, g.Concat(first, score, axis=1), post_transform)]


def _probit(g: Builder, p: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, as in ONNX's own evaluator."""
    shape, centred = 0.147, g.Sub(g.Mul(g.Cast(p, to=FLOAT64), 2.0), 1.0)
    log = g.Log(g.Mul(g.Add(centred, 1.0), g.Add(g.Neg(centred), 1.0)))
    middle = g.Add(g.Mul(log, 0.5), 2 / (np.pi * shape))
    root = g.Sqrt(g.Sub(g.Mul(middle, middle), g.Div(log, shape)))
    size = g.Sqrt(g.Mul(g.Abs(g.Sub(root, middle)), 2.0))
    return g.CastLike(g.Mul(g.Sign(centred), size), p)
