"""Einsum, as transposes, sums and matrix products."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ortpy._kernels.dtypes import INT32, INTEGERS
from ortpy.compiler.graph.ir import Dim, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.registry import INTERNAL, composite, operator
from ortpy.compiler.ops.tensor.matmul import TYPED_PRODUCTS
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe

ELLIPSIS = "..."
TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class Term(NamedTuple):
    """A value, and a one-character label for each of its axes."""

    value: Value
    labels: str

    def dim(self, label: str) -> Dim | None:
        return None if self.value.shape is None else self.value.shape[self.labels.index(label)]


@operator("Einsum", domain=INTERNAL)
def einsum_in_numpy(*inputs: Value, equation: str) -> Recipe:
    """For an ellipsis over an operand of unknown rank."""

    def compute(*operands: Array) -> Array:
        return np.asarray(np.einsum(equation, *operands), operands[0].dtype)

    return kernels.NumpyKernel(compute)


@composite()
def einsum(g: Builder, *inputs: Value, equation: str) -> Value:
    sources, target = _parse(equation, len(inputs))
    given = list(zip(inputs, sources, strict=True))
    if any(x.rank is None and ELLIPSIS in s for x, s in given):
        return g.op(f"{INTERNAL}.Einsum", *inputs, equation=equation.replace(" ", ""))
    if (dtype := inputs[0].dtype) in INTEGERS and dtype not in TYPED_PRODUCTS:
        wide = [g.Cast(x, to=INT32) for x in inputs]  # whose low bits wrap alike
        return g.Cast(g.Einsum(*wide, equation=equation), to=dtype)
    terms = [_label(g, x, source) for x, source in given]
    unnamed = {label for term in terms for label in term.labels if not label.isascii()}
    target = target.replace(ELLIPSIS, "".join(sorted(unnamed, reverse=True)))

    result, *rest = (_take_diagonals(g, term) for term in terms)
    while rest:
        # A term that shares no axis would make an outer product, which can be vast.
        other = max(rest, key=lambda term: any(label in result.labels for label in term.labels))
        rest = [term for term in rest if term is not other]
        result = _multiply(g, result, other, target + "".join(term.labels for term in rest))
    return _arrange(g, _sum_all_but(g, result, target), target)


def _parse(equation: str, count: int) -> tuple[list[str], str]:
    left, arrow, target = equation.replace(" ", "").partition("->")
    sources = left.split(",")
    if not arrow:
        target = ELLIPSIS + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    well_formed = all(re.fullmatch(TERM, term) for term in (*sources, target))
    if not well_formed or any(c not in left or target.count(c) > 1 for c in target if c != "."):
        raise InvalidGraph(f"the equation {equation!r} is malformed")
    if len(sources) != count:
        raise InvalidGraph(f"the equation {equation!r} has {len(sources)} operands, not {count}")
    return sources, target


def _label(g: Builder, x: Value, source: str) -> Term:
    """The axes under an ellipsis get Greek letters, counted from the right as they broadcast."""
    named = len(source.replace(ELLIPSIS, ""))
    if x.rank is None:
        x = g.Transpose(x, perm=tuple(range(named)))  # checks the rank
    rank = named if x.rank is None else x.rank
    if rank < named or (rank > named and ELLIPSIS not in source):
        raise InvalidGraph(f"the term {source!r} does not fit an operand of rank {rank}")
    unnamed = "".join(chr(0x3B1 + index) for index in reversed(range(rank - named)))
    return Term(x, source.replace(ELLIPSIS, unnamed))


def _size(g: Builder, term: Term, labels: str) -> Value:
    """The product of these axes' lengths, as a vector of one."""
    sizes = [
        g.Shape(term.value, start=axis, end=axis + 1) for axis in map(term.labels.index, labels)
    ]
    return functools.reduce(g.Mul, sizes) if sizes else g.constant([1])


def _reshape(g: Builder, x: Value, sizes: Sequence[Value]) -> Value:
    return g.Reshape(x, g.Concat(*sizes, axis=0) if sizes else [], allowzero=1)


def _transpose(g: Builder, x: Value, perm: list[int]) -> Value:
    return x if perm == sorted(perm) else g.Transpose(x, perm=perm)


def _arrange(g: Builder, term: Term, order: str) -> Value:
    """The term with its axes in this order, and one of length 1 for each label that it lacks."""
    x = _transpose(g, term.value, [term.labels.index(c) for c in order if c in term.labels])
    missing = [axis for axis, label in enumerate(order) if label not in term.labels]
    return g.Unsqueeze(x, missing) if missing else x


def _take_diagonals(g: Builder, term: Term) -> Term:
    while twice := next((c for c in term.labels if term.labels.count(c) > 1), None):
        pair = [term.labels.index(twice), term.labels.rindex(twice)]
        others = [axis for axis in range(len(term.labels)) if axis not in pair]
        x, size = _transpose(g, term.value, others + pair), _size(g, term, twice)
        flat = _reshape(g, x, [g.Shape(x, end=-2), g.Mul(size, size)])
        labels = "".join(term.labels[axis] for axis in others) + twice
        term = Term(g.Slice(flat, [0], [1 << 62], [-1], g.Add(size, 1)), labels)
    return term


def _sum_all_but(g: Builder, term: Term, needed: Collection[str]) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    value = g.ReduceSum(term.value, axes, keepdims=0) if axes else term.value
    return Term(value, "".join(label for label in term.labels if label in needed))


def _group(g: Builder, term: Term, groups: list[str]) -> Value:
    """The term with one axis for each group of labels."""
    if all(len(group) <= 1 for group in groups):
        return _arrange(g, term, "".join(group or "1" for group in groups))
    sizes = [_size(g, term, group) for group in groups]
    return _reshape(g, _arrange(g, term, "".join(groups)), sizes)


def _stretch(g: Builder, term: Term, other: Term, labels: str) -> Term:
    """Broadcasts these axes to the lengths that they have in `other`."""
    sizes = [_size(g, other, c if c in labels else "") for c in term.labels]
    return Term(g.Expand(term.value, g.Concat(*sizes, axis=0)), term.labels)


def _multiply(g: Builder, a: Term, b: Term, needed: str) -> Term:
    a, b = _sum_all_but(g, a, needed + b.labels), _sum_all_but(g, b, needed + a.labels)
    summed = "".join(c for c in a.labels if c not in needed)
    if not summed:
        order = "".join(c for c in dict.fromkeys(needed) if c in a.labels + b.labels)
        return Term(g.Mul(_arrange(g, a, order), _arrange(g, b, order)), order)
    if a.value.constant and not b.value.constant:
        a, b = b, a  # weights are packed only on the right
    if unequal := "".join(c for c in summed if _may_broadcast(a.dim(c), b.dim(c))):
        a, b = _stretch(g, a, b, unequal), _stretch(g, b, a, unequal)
    batch = "".join(c for c in a.labels if c in b.labels and c in needed)
    rows = "".join(c for c in a.labels if c not in b.labels)
    columns = "".join(c for c in b.labels if c not in a.labels)
    row_groups = [rows] if batch or not rows else list(rows)
    y = g.MatMul(
        _group(g, a, [*batch, *row_groups, summed]), _group(g, b, [*batch, summed, columns])
    )
    if len(row_groups[0]) != 1 or len(columns) != 1:
        sizes = [_size(g, term, c) for term, labels in ((a, rows), (b, columns)) for c in labels]
        y = _reshape(g, y, [g.Shape(y, end=len(batch)), *sizes] if batch else sizes)
    return Term(y, batch + rows + columns)


def _may_broadcast(a: Dim | None, b: Dim | None) -> bool:
    return a is None or (a != b and any(dim == 1 or not isinstance(dim, int) for dim in (a, b)))
