"""Avoids copying a concatenation of channels that only feeds a pointwise convolution."""

from __future__ import annotations

import math

import numpy as np

from ortpy._kernels.dtypes import FLOAT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.passes.rewrite import Results, Rules

MIN_PIECE = 16  # channels; with shorter runs, the copy is the lesser cost

rules = Rules()


def _parts(value: Value) -> list[Value] | None:
    concat = value.made_by("Concat")
    if concat is None or not value.rank or concat.attrs["axis"] not in (-1, value.rank - 1):
        return None
    return concat.inputs if value.sole_use and value.dtype == FLOAT32 else None


@rules.on("ortpy.MaxPool")
def pool_before_joining(g: Builder, node: Node) -> Results:
    if len(node.outputs) > 1 or not (parts := _parts(node.inputs[0])):
        return None
    if any(part.shape is None or not _are_alike(part, parts[0]) for part in parts):
        return None
    return g.Concat(*(g.copy(node, part) for part in parts), axis=-1)


def _are_alike(a: Value, b: Value) -> bool:
    """Pooling could hide a difference in size that the concatenation has to report."""
    return a.shape is not None and b.shape is not None and a.shape[:-1] == b.shape[:-1]


@rules.on("ortpy.Conv")
def read_parts_in_place(g: Builder, node: Node) -> Results:
    parts, weights, attrs = _parts(node.inputs[0]), node.inputs[1].constant, node.attrs
    if not parts or weights is None or weights.dtype != FLOAT32:
        return None
    if weights.shape[2:] != (1,) * attrs["rank"] or node.inputs[0].rank != attrs["rank"] + 2:
        return None
    if attrs["group"] != 1 or any(attrs["pads"]) or any(stride != 1 for stride in attrs["strides"]):
        return None
    widths = [p.shape[-1] for p in parts if p.shape and isinstance(p.shape[-1], int)]
    outputs, inputs = weights.shape[:2]
    if len(widths) < len(parts) or sum(widths) != inputs or math.gcd(*widths) < MIN_PIECE:
        return None
    matrix = weights.derive(lambda values: values.reshape(outputs, inputs).T, (inputs, outputs))
    bias = node.input(2) or np.zeros(outputs, np.float32)
    settings = {"piece": math.gcd(*widths), "precision": attrs["precision"]}
    return g.op("ortpy.JoinedLinear", matrix, bias, *parts, **settings)
