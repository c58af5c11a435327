"""Merges each QuantizeLinear with what comes before it, so that values stay in 8 bits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, numpy_type
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder, as_list
from ortpy.compiler.opdef.infer import operator_of
from ortpy.compiler.ops.quantised.quantise import QuantParams
from ortpy.compiler.passes.quantised.integer_products import RESIDUAL, operands, private_product
from ortpy.compiler.passes.quantised.parameters import dequantise, dequantised, params_of, quantise
from ortpy.compiler.passes.rewrite import Results, Rules
from ortpy.compiler.passes.simplify.fold import fold

MAX_TABULATED_NODES = 16
REARRANGEMENTS = frozenset({"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})

rules = Rules()


@rules.on("QuantizeLinear")
def merge_quantiser(g: Builder, node: Node) -> Results:
    if not (params := params_of(node)):
        return None
    x = node.inputs[0]
    if (source := dequantised(x)) and source[1] == params:
        quantised: Value = source[0]
        return quantised
    if (result := _tabulated(g, node) or _hoisted(g, x, params)) is not None:
        return result
    x, params = _without_clamps(x, params)
    if product := private_product(x, FLOAT32):
        return g.copy(product, *product.inputs, output=params)
    return _added(g, x.producer, params) if x.made_by("Add") and x.sole_use else None


def _without_clamps(x: Any, params: QuantParams) -> tuple[Any, QuantParams]:
    """Quantising is monotonic, so a clamp before it is a narrower range of quantised values."""
    while x.sole_use and (node := x.made_by("Relu") or x.made_by("Clip")):
        low, high = (0, math.inf) if node.op == "Relu" else _limits(node)
        if low is None or high is None or not low <= high:
            break
        with np.errstate(over="ignore"):
            quantised = (
                np.rint(np.array([low, high], np.float32) / np.float32(params.scale)) + params.zero
            )
        least, greatest = quantised.clip(params.low, params.high).astype(int).tolist()
        x, params = node.inputs[0], params._replace(low=least, high=greatest)
    return x, params


def _limits(clip: Node) -> list[Any]:
    given = clip.input(1), clip.input(2)
    if any(x and x.rank != 0 and (x.rank or 2) > (clip.inputs[0].rank or 0) for x in given):
        return [None, None]
    return [x.scalar() if x else end for x, end in zip(given, (-math.inf, math.inf), strict=True)]


def _hoisted(g: Builder, x: Value, params: QuantParams) -> Value | None:
    """Moves the quantiser up past a Concat, a reshape or a MaxPool, if it can merge up there."""
    node = x.producer
    if node is None or not x.sole_use or len(node.outputs) > 1:
        return None
    if node.op == "Concat":
        if any(dequantised(part) or private_product(part, FLOAT32) for part in node.inputs):
            return g.copy(node, *(quantise(g, part, params) for part in node.inputs))
    elif node.op in REARRANGEMENTS or node.op == "ortpy.MaxPool":
        source = node.inputs[0]
        if source.sole_use and private_product(_without_clamps(source, params)[0], FLOAT32):
            return g.copy(node, quantise(g, source, params), *node.inputs[1:])
    return None


def _added(g: Builder, add: Node, params: QuantParams) -> Results:
    first, second = map(dequantised, add.inputs)
    if not first or not second or _differ(first[0], second[0]):
        return None
    if not (product := _open_product(add.inputs[0])) and (product := _open_product(add.inputs[1])):
        first, second = second, first
    (a, a_params), (b, b_params) = first, second

    def separately(g: Builder, a: Value, b: Value) -> Value:
        return quantise(g, g.Add(dequantise(g, a, a_params), dequantise(g, b, b_params)), params)

    if not product or a is b:
        fused = g.op(
            "ortpy.QuantisedAdd", a, b, a_params=a_params, b_params=b_params, output=params
        )
        return g.guard(fused, separately)

    def unfused(g: Builder, *inputs: Value) -> Value:
        return separately(g, g.copy(product, *inputs[:RESIDUAL]), inputs[RESIDUAL])

    fused = g.copy(product, *operands(product, {RESIDUAL: b}), addition=(b_params, params))
    return g.guard(fused, unfused)


def _open_product(term: Value) -> Node | None:
    """The integer product behind one term of an Add, if it can take the other as its residual."""
    if not term.sole_use or not (source := dequantised(term)):
        return None
    product = private_product(source[0], source[1].dtype)
    if not product or product.attrs["addition"] or product.attrs["output"][:3] != source[1][:3]:
        return None
    return product


def _differ(a: Value, b: Value) -> bool:
    """Whether the shapes are known to be different."""
    if a.shape is None or b.shape is None:
        return False
    return a.rank != b.rank or any(
        m != n and (1 in (m, n) or (isinstance(m, int) and isinstance(n, int)))
        for m, n in zip(a.shape, b.shape, strict=True)
    )


def _tabulated(g: Builder, quantiser: Node) -> Value | None:
    """Any elementwise function of one 8-bit tensor is a table of 256 entries."""
    nodes: dict[Node, None] = {}  # producers before their readers
    sources: set[Value] = set()
    ranks, budget = [0], MAX_TABULATED_NODES

    def trace(value: Value) -> bool:
        nonlocal budget
        if value.constant is not None:
            ranks.append(len(value.constant.shape))
            return value.constant.size == 1
        if (node := value.producer) in nodes:
            return True
        budget -= 1
        if node is None or budget < 0 or node.fallback or len(node.outputs) > 1:
            return False
        if source := dequantised(value):
            if lookup := source[0].made_by("ortpy.LookUpBytes"):
                nodes[lookup] = None
            sources.add(lookup.inputs[0] if lookup else source[0])
        elif not operator_of(node).elementwise or not all(map(trace, filter(None, node.inputs))):
            return False
        nodes[node] = None
        return len(sources) <= 1

    if not trace(quantiser.inputs[0]) or len(sources) != 1:
        return None
    (quantised,) = sources
    if max(ranks) > (quantised.rank or 0):
        return None
    every_byte = np.arange(256, dtype=np.uint8).view(numpy_type(quantised.dtype))
    tables = {quantised: g.constant(every_byte)}
    for node in (*nodes, quantiser):
        entries = g.copy(node, *(tables.get(value, value) for value in node.inputs))
        # It may fail, as by dividing by zero, for a byte that the real input never holds.
        if not (folded := entries.producer and fold(g, entries.producer)):
            return None
        (tables[node.output],) = as_list(folded)
    return g.op("ortpy.LookUpBytes", quantised, tables[quantiser.output])
