"""Constant folding, by the kernels that would otherwise run the node on every call."""

from __future__ import annotations

import math
import sys
from functools import partial
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOATS, HALVES, numpy_type
from ortpy._kernels.runtime.program import StepFailure
from ortpy.compiler.graph.ir import Graph, Node, Value
from ortpy.compiler.lower import lower
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.passes.rewrite import ANY, Results, Rules
from ortpy.errors import Fail
from ortpy.runtime.build import build
from ortpy.runtime.constant import KEPT_ELEMENTS, Constant
from ortpy.runtime.labels import explain

# A folded result may be this much larger than its inputs; a larger one is computed on each call.
MAX_GROWTH_ELEMENTS = 1 << 20
# Inputs count together, as for a Concat, only up to here. Without a limit, a few nodes that each
# double a constant could fill the memory.
MAX_JOINED_ELEMENTS = 1 << 26

# Folding these would turn quantised weights into floats before the quantisation pass sees them.
# What that pass leaves is folded afterwards, by `quantiser_rules`.
QUANTISERS = frozenset({"DequantizeLinear", "QuantizeLinear"})

rules = Rules()
quantiser_rules = Rules()


@rules.on(ANY)
def fold_unless_quantiser(g: Builder, node: Node) -> Results:
    return None if node.op in QUANTISERS else fold(g, node)


@quantiser_rules.on(ANY)
def fold(g: Builder, node: Node) -> Results:
    output = node.outputs[0]
    if output.items is not None and all(isinstance(item, int) for item in output.items):
        array = np.array(output.items).astype(numpy_type(output.dtype))
        return g.constant(array.reshape(-1 if output.rank else ()))
    for value in node.inputs:
        if value is not None and value.constant is None:
            return None
    operator = operator_of(node)
    if node.graphs or operator.random or any(value.container for value in node.outputs):
        return None
    if not operator.keeps_halves and any(v and v.dtype in HALVES for v in node.inputs):
        return None  # its kernel takes float32: it is folded after `widen_halves`

    constants = [value and value.constant for value in node.inputs]
    largest = max((constant.size for constant in constants if constant), default=0)
    together = sum(constant.size for constant in set(constants) if constant)
    allowed = max(largest, min(together, MAX_JOINED_ELEMENTS)) + MAX_GROWTH_ELEMENTS
    shape: Any = output.shape
    is_large = False
    if shape is not None and all(isinstance(dim, int) for dim in shape):
        if math.prod(shape) > allowed:
            return None
        is_large = min(largest, math.prod(shape)) > KEPT_ELEMENTS
    try:
        if is_large and output.dtype and len(node.outputs) == 1:
            # Put off until it is packed, so that large weights are not all in memory at once.
            compute = partial(_compute, node, constants)
            if g.in_body and not _cannot_fail(node):
                compute()  # a failure while packing would refuse the whole model
            sources = filter(None, constants)
            return g.constant(Constant.deferred(output.dtype, shape, compute, *sources))
        results = _evaluate(node, constants, memory_limit=16 * allowed)
    except Fail:  # an error only if the node ever runs: it may be in a branch that is never taken
        return None
    if not all(isinstance(result, np.ndarray) and result.size <= allowed for result in results):
        return None
    return [g.constant(result) for result in results]


def _cannot_fail(node: Node) -> bool:
    """For what exporters commonly do to weights, which are then read only once."""
    x = node.inputs[0]
    if node.op == "Transpose":
        return sorted(node.attrs["perm"] or range(x.rank)) == list(range(x.rank))
    return node.op == "Cast" and {x.dtype, node.output.dtype} <= FLOATS


def _compute(node: Node, constants: list[Any]) -> Any:
    if node.op == "Transpose":  # a strided view, which packing reads without a copy
        return constants[0].array().transpose(node.attrs["perm"] or None)
    return _evaluate(node, constants)[0]


def _evaluate(node: Node, constants: list[Any], memory_limit: int = sys.maxsize) -> list[Any]:
    # Lowering caches what it derives on a Constant. Copies let that be freed straight away.
    inputs = [c and Value.of(Constant(c.dtype, c.shape, c.array)) for c in constants]
    outputs = [Value(value.name, value.dtype, value.shape) for value in node.outputs]
    alone = Node(node.op, inputs, outputs, node.attrs, node.origins, node.version)
    try:
        return build(lower(Graph([], [alone], outputs))).run([], memory_limit=memory_limit)
    except StepFailure as failure:
        raise explain(failure) from None
    finally:
        alone.detach()  # breaks the cycle that would hold the weights until a collection
