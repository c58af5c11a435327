"""Arithmetic on dimensions, which may be numbers, symbols or unknown, for inferring shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ortpy._kernels.runtime.core import RANK_LIMIT
from ortpy.compiler.graph.ir import Dim, Fact, Node, Shape, Symbol, Value
from ortpy.compiler.opdef.facts import FactsRule
from ortpy.runtime.labels import MALFORMED, raise_if_strict

Dims = list[Dim | None]

_LARGEST_FACTOR = 1 << 24  # beyond it, a product might wrap around to a negative number


def shape_rule(rule: Callable[[Node], Dims | None]) -> FactsRule:
    """For an output of the first input's type.

    `rule` may use a shape or items without asking if they are None. Then only the type is known.
    """

    def facts(node: Node) -> Fact:
        try:
            return Fact(node.inputs[0].dtype, rule(node))
        except MALFORMED:
            pass
        except TypeError as error:
            if "NoneType" not in str(error):
                raise_if_strict(error)
        return Fact(node.inputs[0].dtype)

    return facts


def items_of(value: Value) -> Dims | None:
    """The elements of a short integer vector, if at least their number is known."""
    if value.items is not None:
        return list(value.items)
    count = product(value.shape) if value.shape is not None else None
    return [None] * count if isinstance(count, int) and count <= 2 * RANK_LIMIT else None


def numbers_of(value: Value) -> list[int] | None:
    if value.items is None:
        return value.integers()
    numbers = [item for item in value.items if isinstance(item, int)]
    return numbers if len(numbers) == len(value.items) else None


def known_axes(value: Value, rank: int | None) -> list[int] | None:
    """Counted from 0. None too for an axis that does not exist, which the kernel will report."""
    axes = numbers_of(value)
    if axes is None or rank is None or not all(-rank <= axis < rank for axis in axes):
        return None
    return [axis % rank for axis in axes]


def total(dims: Sequence[Dim | None]) -> Dim | None:
    numbers = sum(dim for dim in dims if isinstance(dim, int))
    others = [dim for dim in dims if not isinstance(dim, int)]
    return numbers if not others else others[0] if len(others) == 1 and numbers == 0 else None


class Product(Symbol):
    """A size that is known to be a multiple of others, so that a later division can cancel them."""

    __slots__ = ("number", "symbols")

    def __init__(self, number: int, symbols: list[Symbol]) -> None:
        self.number, self.symbols = number, sorted(symbols, key=id)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Product):
            return False
        return self.number == other.number and self.symbols == other.symbols

    def __hash__(self) -> int:
        return hash((self.number, *self.symbols))


def factorise(dims: Sequence[Dim]) -> tuple[int, list[Symbol]]:
    number, symbols = 1, []
    for dim in dims:
        if isinstance(dim, Product):
            number *= dim.number
            symbols += dim.symbols
        elif isinstance(dim, Symbol):
            symbols.append(dim)
        else:
            number *= dim
    return number, symbols


def product(dims: Sequence[Dim | None]) -> Dim | None:
    return 0 if 0 in dims else quotient(dims, ())


def quotient(above: Sequence[Any], below: Sequence[Any]) -> Dim | None:
    """One product of dimensions over another, if everything below cancels."""
    if None in above or None in below:
        return None
    (numerator, symbols), (denominator, cancelled) = factorise(above), factorise(below)
    for symbol in cancelled:
        if symbol not in symbols:
            return None
        symbols.remove(symbol)
    if denominator <= 0 or numerator % denominator:
        return None
    number = numerator // denominator
    if not symbols or number == 0:
        return number
    if not 0 < number <= _LARGEST_FACTOR or len(symbols) > RANK_LIMIT:
        return None
    if number == 1 and len(symbols) == 1:
        return symbols[0]
    return Product(number, symbols)


def same_size(a: Dim | None, b: Dim | None) -> bool:
    return a is not None and a == b


def same_shape(a: Shape | None, b: Shape | None) -> bool:
    return a is not None and b is not None and len(a) == len(b) and all(map(same_size, a, b))


def slice_bounds(node: Node) -> dict[int, Dims] | None:
    """The start, end and step on each axis that a Slice names, if known and well formed."""
    (data, starts, ends), listed, steps = node.inputs[:3], node.input(3), node.input(4)
    if (first := items_of(starts)) is None or (last := items_of(ends)) is None:
        return None
    axes = known_axes(listed, data.rank) if listed else range(len(first))
    strides = items_of(steps) if steps else [1] * len(first)
    if axes is None or strides is None or len(set(axes)) < len(axes):
        return None
    if not len(axes) == len(first) == len(last) == len(strides):
        return None
    return {axis: bounds for axis, *bounds in zip(axes, first, last, strides, strict=True)}


def listed_dims(node: Node) -> Sequence[Dim] | None:
    """What a Shape node gives."""
    shape = node.inputs[0].shape
    return None if shape is None else shape[node.attrs["start"] : node.attrs["end"]]
