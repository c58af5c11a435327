"""Folds the conversion, scales and bias that follow an integer product into it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortpy._kernels.dtypes import FLOAT32, INT32
from ortpy.compiler.graph.ir import Node, Value
from ortpy.compiler.opdef.builder import Builder
from ortpy.compiler.ops.quantised.integer import FED_PRODUCT, PRODUCT, scaled_fed_product
from ortpy.compiler.ops.quantised.quantise import is_single
from ortpy.compiler.passes.fuse.linear import is_moderate, stays_in_range
from ortpy.compiler.passes.rewrite import Results, Rules

X_SCALE, SCALES, BIAS, RESIDUAL = range(4, 8)  # among a product's inputs

rules = Rules()


def private_product(value: Value, dtype: int) -> Node | None:
    """The integer product behind a value of this type that has one reader."""
    return value.made_by(PRODUCT) if value.dtype == dtype and value.sole_use else None


def operands(product: Node, changed: dict[int, Any]) -> list[Any]:
    return [changed.get(index, product.input(index)) for index in range(RESIDUAL + 1)]


def _keeps_rank(value: Value, product: Node) -> bool:
    return value.rank is not None and value.rank <= (product.output.rank or 1)


def _per_column(value: Value, product: Node) -> Any:
    """The numbers in a float32 constant that varies along the product's last axis alone."""
    if value.constant is None or value.dtype != FLOAT32 or not _keeps_rank(value, product):
        return None
    columns = product.inputs[1].shape[0 if product.attrs["window"] else 1]
    if value.constant.size != 1 and not value.constant.size == value.constant.shape[-1] == columns:
        return None
    numbers = value.constant.array().ravel()
    return numbers if is_moderate(numbers) else None


def _run_time_scale(value: Value, product: Node) -> bool:
    return value.dtype == FLOAT32 and is_single(value) and _keeps_rank(value, product)


@rules.on("Cast")
def convert_sums(g: Builder, node: Node) -> Results:
    if node.attrs["to"] != FLOAT32:
        return None
    if product := private_product(node.inputs[0], INT32):
        return g.copy(product, *operands(product, {SCALES: np.ones(1, np.float32)}))
    fed = node.inputs[0].made_by(FED_PRODUCT)
    if fed and fed.output.dtype == INT32 and fed.output.sole_use and not fed.attrs["window"]:
        return None if fed.fallback else scaled_fed_product(g, fed.inputs, np.float32(1))
    return None


@rules.on("Mul")
def absorb_scales(g: Builder, node: Node) -> Results:
    for value, factor in (node.inputs, node.inputs[::-1]):
        if factor is value or not (product := private_product(value, FLOAT32)):
            continue
        scales, bias = product.inputs[SCALES].array().ravel(), product.input(BIAS)
        if (numbers := _per_column(factor, product)) is not None:
            if not stays_in_range(scales, numbers):
                return None
            shifts = None if bias is None else bias.array() * numbers
            return g.copy(product, *operands(product, {SCALES: scales * numbers, BIAS: shifts}))
        if bias or product.input(X_SCALE):
            continue
        parts = factor.producer.inputs if factor.made_by("Mul") else []
        for single, constant in (parts, parts[::-1]) if parts else ():
            numbers = _per_column(constant, product)
            fits = numbers is not None and stays_in_range(scales, numbers)
            if fits and _run_time_scale(single, product):
                changed = {X_SCALE: single, SCALES: scales * numbers}
                return g.copy(product, *operands(product, changed))
        if _run_time_scale(factor, product):
            return g.copy(product, *operands(product, {X_SCALE: factor}))
    return None


@rules.on("Add")
def absorb_bias(g: Builder, node: Node) -> Results:
    for value, term in (node.inputs, node.inputs[::-1]):
        product = private_product(value, FLOAT32)
        if product and (numbers := _per_column(term, product)) is not None:
            bias = product.input(BIAS)
            shifts = numbers + bias.array() if bias else numbers
            return g.copy(product, *operands(product, {BIAS: shifts}))
    return None
