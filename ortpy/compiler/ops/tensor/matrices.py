"""Determinants, inverses and pairwise distances."""

from __future__ import annotations

import numpy as np

from ortpy.compiler.graph.ir import Fact, Node, Value
from ortpy.compiler.opdef import kernels
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.facts import like_input
from ortpy.compiler.opdef.registry import MICROSOFT, composite, operator
from ortpy.errors import InvalidGraph
from ortpy.runtime.constant import Array
from ortpy.runtime.plan import Recipe


def _det_facts(node: Node) -> Fact:
    x = node.inputs[0]
    return Fact(x.dtype, x.shape and x.shape[:-2])


@operator(facts=_det_facts)
def det(x: Value) -> Recipe:
    return kernels.NumpyKernel(lambda matrices: np.asarray(np.linalg.det(matrices), matrices.dtype))


@operator(domain=MICROSOFT, facts=like_input)
def inverse(x: Value) -> Recipe:
    """A singular matrix gives NaN, and leaves the others of its batch alone."""

    def invert(matrices: Array) -> Array:
        is_regular = np.linalg.slogdet(matrices)[0] != 0
        inverses = np.full_like(matrices, np.nan)
        inverses[is_regular] = np.linalg.inv(matrices[is_regular])
        return inverses

    return kernels.NumpyKernel(invert)


@composite("CDist", domain=MICROSOFT)
def cdist(g: Builder, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    if metric not in ("euclidean", "sqeuclidean"):
        raise InvalidGraph(f"metric is {metric!r}, not euclidean or sqeuclidean")
    products = g.MatMul(a, g.Mul(g.Transpose(b, perm=(1, 0)), -2))
    squares = g.Add(products, g.ReduceSumSquare(b, [1], keepdims=0))
    squares = g.Relu(g.Add(squares, g.ReduceSumSquare(a, [1])))  # rounding may go below zero
    return g.Sqrt(squares) if metric == "euclidean" else squares
