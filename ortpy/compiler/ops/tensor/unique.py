"""Unique."""

from __future__ import annotations

import math

import numpy as np

from ortpy._kernels.dtypes import INT64
from ortpy.compiler.graph.ir import Dim, Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.registry import operator
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def _facts(node: Node) -> list[Fact]:
    x, axis = node.inputs[0], node.attrs["axis"]
    shape: list[Dim | None] | None = [None] if axis is None else None
    if axis is not None and x.shape:
        shape = list(x.shape)
        shape[axis % len(shape)] = None
    return [Fact(x.dtype, shape), *[Fact(INT64, [None])] * 3]


@operator(facts=_facts)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> Recipe:
    def compute(x: Array) -> tuple[Array, ...]:
        # Ranks stand in for the values, because numpy cannot compare rows of strings.
        keys = np.unique(x.ravel(), return_inverse=True)[1]
        if axis is not None:
            slices = np.moveaxis(keys.reshape(x.shape), axis, 0)
            # numpy takes a step for each column, even of no rows, and is slow on empty rows.
            width = math.prod(slices.shape[1:])
            keys = slices.reshape(-1, width) if x.size else np.zeros(len(slices), np.int8)
        _, first, inverse, counts = np.unique(keys, True, True, True, axis=0)
        inverse = inverse.ravel()
        if not sorted:
            order = np.argsort(first)
            first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
        return (np.take(x, first, axis), *(v.astype(np.int64) for v in (first, inverse, counts)))

    return kernels.NumpyKernel(compute)
