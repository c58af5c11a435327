"""Has products and convolutions with constant weights multiply in bfloat16, summing in float32."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from ortpy._kernels.dtypes import FLOAT32, FLOATS
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.nn.conv import winograd_gain
from ortpy.compiler.passes.rewrite import Results, Rules, rewrite
from ortpy.runtime.constant import Array, Constant

MIN_CHANNELS = 16  # below this, rounding the input costs more than the products save
GAIN = 1.8  # over a direct float32 convolution, after the cost of rounding the input
ONLY_READ_SHAPES = frozenset({"Shape", "Size", "RandomNormalLike", "RandomUniformLike"})


def multiply_in_bfloat16(graph: Graph) -> None:
    exact: set[Value] = set()
    _mark_sources_of_integers(graph, exact)
    rules = Rules()

    @rules.on("ortpy.Linear", "ortpy.Conv")
    def to_bfloat16(g: Builder, node: Node) -> Results:
        x, weights = node.inputs[0], node.inputs[1].constant
        if node.attrs["bfloat16"] or node.output in exact or weights is None or x.dtype != FLOAT32:
            return None
        axis = 0 if node.op == "ortpy.Linear" else 1
        channels = weights.shape[axis] if len(weights.shape) > 1 else 0
        if weights.dtype != FLOAT32 or channels % 2 or channels < MIN_CHANNELS:
            return None
        if axis and (node.attrs["input_slope"] != 1 or winograd_gain(node) > GAIN):
            return None
        bfloat16 = weights.shared("bfloat16", lambda: _rounded(weights, axis))
        return g.copy(node, g.op("ortpy.ToBfloat16", x), bfloat16, node.input(2), bfloat16=1)

    rewrite(graph, rules)


def _rounded(weights: Constant, axis: int) -> Constant:
    def pair(values: Array) -> Array:
        rounded = np.moveaxis(values, axis, -1).astype(ml_dtypes.bfloat16, order="C")
        return np.moveaxis(rounded.view(np.float32), -1, axis)

    shape = [size // 2 if at == axis else size for at, size in enumerate(weights.shape)]
    return weights.derive(pair, shape)


def _mark_sources_of_integers(graph: Graph, exact: set[Value]) -> None:
    """Adds the floats that decide a shape, an index or a branch, which a rounding could change.

    Integers that only leave the graph, such as a predicted class, decide nothing.
    """
    for node in reversed(graph.nodes):
        decides = any(
            value in exact or (value.dtype not in FLOATS and value.uses.keys() - {graph.sink})
            for value in node.outputs
        )
        for body in node.graphs:
            exact.update(value for value in body.outputs if decides or value.dtype not in FLOATS)
            _mark_sources_of_integers(body, exact)
            decides = decides or not exact.isdisjoint(body.inputs)
        if decides and node.op not in ONLY_READ_SHAPES:
            exact.update(value for value in node.inputs if value and value.dtype in FLOATS)
        elif node.op == "Resize":
            exact.update(filter(None, node.inputs[1:]))
