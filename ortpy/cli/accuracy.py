"""What a faster precision does to an output, measured against the float32 answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ortpy.runtime.constant import Array

MAX_RANK_OF_SCORES = 3  # [batch, position, class]


class Accuracy(NamedTuple):
    """Errors and cosines are those of the worst sample. None stands for "does not apply"."""

    relative_error: float  # in the L2 norm; for labels, the share that differ
    cosine: float | None
    agreement: float | None  # the share of all rows whose top class, or label, is the same


def accuracy(got: Sequence[Any], expected: Sequence[Any]) -> Accuracy:
    """Each holds one output's value for every sample."""
    errors, cosines, matches = [0.0], [], []
    for values in zip(got, expected, strict=True):
        parts, wanted = map(_tensors, values)
        if [x.shape for x in parts] != [x.shape for x in wanted]:
            return Accuracy(math.inf, None, None)
        for a, b in zip(parts, wanted, strict=True):
            if not a.size:
                continue
            if "float" not in b.dtype.name and b.dtype.kind != "c":
                matches.append(np.ravel(a == b))
                errors.append(1 - float(matches[-1].mean()))
                continue
            a, b = (x.astype(np.complex128 if b.dtype.kind == "c" else np.float64) for x in (a, b))
            error, cosine = _error_and_cosine(a.ravel(), b.ravel())
            errors.append(error)
            cosines.append(cosine)
            if (classes := _class_count(b)) > 1:
                tops = [x.reshape(-1, classes).argmax(axis=1) for x in (a, b)]
                matches.append(tops[0] == tops[1])
    agreement = float(np.concatenate(matches).mean()) if matches else None
    return Accuracy(max(errors), min(cosines, default=None), agreement)


def _tensors(value: Any) -> list[Array]:
    """A sequence of maps, as classifiers give, becomes a row for each map."""
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)], ndmin=2)]
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [] if value is None else [np.asarray(value)]


def _error_and_cosine(got: Array, expected: Array) -> tuple[float, float]:
    """A NaN or an infinity is right where float32 has the same, and otherwise all wrong."""
    finite = np.isfinite(got) & np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf, 0.0
    got, expected = got[finite], expected[finite]
    if np.array_equal(got, expected):
        return 0.0, 1.0
    size, wanted, gap = (float(np.linalg.norm(x)) for x in (got, expected, got - expected))
    cosine = float(np.vdot(got, expected).real) / size / wanted if size and wanted else 0.0
    return gap / wanted if wanted else math.inf, min(cosine, 1.0)


def _class_count(scores: Array) -> int:
    """The length of the last axis, if this can be a classifier's output. Pooled ones end in 1s."""
    shape = list(scores.shape)
    while len(shape) > 2 and shape[-1] == 1:
        shape.pop()
    fits = 1 <= len(shape) <= MAX_RANK_OF_SCORES and scores.dtype.kind == "f"
    return shape[-1] if fits else 0
