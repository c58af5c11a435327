"""Carries the elements of small integer vectors through the arithmetic that exporters do on shapes.

A Symbol among them is a size, so it is never negative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ortpy._kernels.dtypes import BOOL, INT32, INT64
from ortpy._kernels.tensor.movement import slice_range
from ortpy.compiler.graph.ir import MAX_ITEMS, Dim, Node, Symbol
from ortpy.compiler.opdef.sizes import (
    Dims,
    items_of,
    listed_dims,
    numbers_of,
    product,
    quotient,
    slice_bounds,
)

Item = Dim | None
Items = Sequence[Item] | None

_SOME_SIZE = Symbol()  # a result that is known only not to be negative
_BOUNDS = {INT32: 1 << 31, INT64: 1 << 63, BOOL: 2}


def _unchanged(node: Node) -> Items:
    items = node.inputs[0].items
    return items if items is not None and product(node.output.shape or ()) == len(items) else None


def _size(node: Node) -> Items:
    shape = node.inputs[0].shape
    return None if shape is None else [product(shape)]


def _gather(node: Node) -> Items:
    items, indices = (
        node.inputs[0].items,
        numbers_of(node.inputs[1]) if node.inputs[0].items else None,
    )
    return None if indices is None else [items[index] for index in indices]


def _concat(node: Node) -> Items:
    joined: Dims = []
    for value in node.inputs:
        if value.dtype != node.output.dtype or (items := items_of(value)) is None:
            return None
        joined += items
    return joined


def _slice(node: Node) -> Items:
    items = node.inputs[0].items
    bounds: Any = items and slice_bounds(node)
    if not bounds or not all(isinstance(bound, int) for bound in bounds[0]):
        return None
    return [items[i] for i in slice_range(len(items), *bounds[0])]


def _repeated(items: Items, node: Node) -> Items:
    count = product(node.output.shape or ())
    if items is None or not isinstance(count, int) or count > MAX_ITEMS:
        return None
    return [*items] * count if len(items) == 1 else items if len(items) == count else None


def _constant_of_shape(node: Node) -> Items:
    return _repeated([node.attrs["value"].array().item()], node)


def _reduce_prod(node: Node) -> Items:
    items = node.inputs[0].items
    if items is None or node.attrs["noop_with_empty_axes"]:
        return None
    return _settled(node, [product(items)])


def _is_size(item: Item) -> bool:
    return isinstance(item, Symbol) or (item is not None and item >= 0)


def _settled(node: Node, items: Dims) -> Items:
    """Makes computed items fit to store.

    A number that overflows the output's type becomes unknown. _SOME_SIZE becomes a symbol of its
    own, and the same one if the node is inferred again.
    """
    bound, known = _BOUNDS[node.output.dtype], node.output.items or [None] * len(items)
    for index, item in enumerate(items):
        if item is _SOME_SIZE:
            items[index] = Symbol() if known[index] is None else known[index]
        elif isinstance(item, int) and not -bound <= item < bound:
            items[index] = None
    return items


def _elementwise(combine: Callable[..., Item]) -> Callable[[Node], Items]:
    def rule(node: Node) -> Items:
        if all(value.items is None for value in node.inputs):
            return None
        columns: list[Any] = [_repeated(items_of(value), node) for value in node.inputs]
        if None in columns:
            return None
        return _settled(node, [combine(*items) for items in zip(*columns, strict=True)])

    return rule


def _add(a: Item, b: Item) -> Item:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    if any(isinstance(item, int) and item >= _BOUNDS[INT32] // 2 for item in (a, b)):
        return None  # the sum might wrap around
    return a if b == 0 else b if a == 0 else _SOME_SIZE if _is_size(a) and _is_size(b) else None


def _sub(a: Item, b: Item) -> Item:
    if isinstance(a, int) and isinstance(b, int):
        return a - b
    return a if b == 0 else 0 if a is b is not None else None


def _mul(a: Item, b: Item) -> Item:
    return product((a, b))


def _div(a: Item, b: Item) -> Item:
    if not (_is_size(a) and isinstance(b, int) and b > 0):
        return None
    return a // b if isinstance(a, int) else quotient([a], [b]) or _SOME_SIZE


def _equal(a: Item, b: Item) -> Item:
    if a is None or b is None:
        return None
    if a is b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    return None if _is_size(a) and _is_size(b) else False


def _less(a: Item, b: Item) -> Item:
    if isinstance(a, int) and isinstance(b, int):
        return a < b
    if isinstance(a, Symbol) and (a is b or (isinstance(b, int) and b <= 0)):
        return False
    return True if isinstance(b, Symbol) and isinstance(a, int) and a < 0 else None


def _where(condition: Item, yes: Item, no: Item) -> Item:
    if isinstance(condition, int):
        return yes if condition else no
    return yes if yes == no else None


def _cast(node: Node) -> Items:
    if (items := node.inputs[0].items) is None:
        return None
    if node.output.dtype == BOOL:
        return [item != 0 if isinstance(item, int) else None for item in items]
    return _settled(node, [int(item) if isinstance(item, int) else item for item in items])


ITEM_RULES: dict[str, Callable[[Node], Sequence[Dim | None] | None]] = dict(
    dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), _unchanged),
    Shape=listed_dims,
    Size=_size,
    Gather=_gather,
    Concat=_concat,
    Slice=_slice,
    Expand=lambda node: _repeated(node.inputs[0].items, node),
    ConstantOfShape=_constant_of_shape,
    ReduceProd=_reduce_prod,
    Cast=_cast,
    Add=_elementwise(_add),
    Sub=_elementwise(_sub),
    Mul=_elementwise(_mul),
    Div=_elementwise(_div),
    Equal=_elementwise(_equal),
    Less=_elementwise(_less),
    Greater=_elementwise(lambda a, b: _less(b, a)),
    Not=_elementwise(lambda a: not a if isinstance(a, int) else None),
    Where=_elementwise(_where),
)
