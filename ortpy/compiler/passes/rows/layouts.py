"""Where a batch's two sizes lie in a tensor, as it passes through reshapes and transposes.

Hidden states of [B, S, 768] have the layout {0: (BATCH,), 1: (POSITION,)}. Split into 12 heads that
are folded into the batch, they are [B * 12, S, 64] with {0: (BATCH, 12), 1: (POSITION,)}. Whatever
keeps such a layout also works for B = 1 and any other S, which is what packing relies on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ortpy.compiler.graph.ir import Dim, Node, Shape
from ortpy.compiler.opdef.sizes import factorise, product, quotient, same_size

BATCH, POSITION = "batch", "position"

Factor = str | int
Layout = dict[int, tuple[Factor, ...]]  # an axis's factors, slowest first; other axes are left out
Sizes = Mapping[str, Dim]  # of BATCH and POSITION


def axis_of(layout: Layout, factor: str) -> int:
    return next(axis for axis, factors in layout.items() if factor in factors)


def is_plain(layout: Layout) -> bool:
    return all(len(factors) == 1 for factors in layout.values())


def is_flat(layout: Layout) -> bool:
    return list(layout.values()) == [(BATCH, POSITION)]


def as_factors(dim: Dim | None, sizes: Sizes) -> tuple[Factor, ...] | None:
    """The size as a number times the batch's sizes, if the facts show it to be one."""
    for names in ((), (BATCH,), (POSITION,), (BATCH, POSITION)):
        if isinstance(number := quotient([dim], [sizes[name] for name in names]), int):
            return (*names, number)
    return None


def reshaped(node: Node, layout: Layout, sizes: Sizes) -> tuple[Layout, list[Dim]] | None:
    """The layout and shape after a Reshape or a Flatten, unless it cuts up batch or position."""
    axes: list[Any] = [layout.get(axis, (dim,)) for axis, dim in enumerate(node.inputs[0].shape)]
    if not all(isinstance(x, str) or (isinstance(x, int) and x) for fs in axes for x in fs):
        return None
    before = [product([sizes.get(factor, factor) for factor in factors]) for factors in axes]
    after = _target(node, before)
    found = None if after is None else _deal_out([x for fs in axes for x in fs], after, sizes)
    return None if found is None or after is None else (found, after)


def _target(node: Node, before: list[Any]) -> list[Any] | None:
    if node.op == "Flatten":
        axis = node.attrs["axis"]
        return [product(before[:axis]), product(before[axis:])] if abs(axis) < len(before) else None
    if (items := node.inputs[1].items) is None or (node.attrs["allowzero"] and 0 in items):
        return None
    dims = [before[i] if item == 0 and i < len(before) else item for i, item in enumerate(items)]
    if dims.count(-1) == 1:
        dims[dims.index(-1)] = quotient(before, [dim for dim in dims if dim != -1])
    is_known = all(dim is not None and (not isinstance(dim, int) or dim > 0) for dim in dims)
    return dims if is_known else None


def _deal_out(factors: Sequence[Any], shape: Sequence[Dim], sizes: Sizes) -> Layout | None:
    """Shares the factors among the axes in order. Numbers may be joined and cut."""
    line: list[Any] = []
    for factor in reversed(factors):
        if line and isinstance(factor, int) and isinstance(line[-1], int):
            line[-1] *= factor
        elif factor != 1:
            line.append(factor)
    layout: Layout = {}
    for axis, dim in enumerate(shape):
        taken: list[Factor] = []
        left: Dim | None = dim
        while line and left and (left != 1 or (not taken and sizes.get(line[-1]) == 1)):
            factor = line.pop()
            if isinstance(factor, int):
                part = math.gcd(factor, factorise([left])[0])
                if part < factor:
                    if left != part:
                        return None
                    line.append(factor // part)
                factor = part
            taken.append(factor)
            left = quotient([left], [sizes.get(factor, factor)])
        if left != 1:
            return None
        if any(isinstance(factor, str) for factor in taken):
            layout[axis] = tuple(taken)
    return None if line else layout


def expanded(node: Node, layout: Layout) -> tuple[Layout, list[int]] | None:
    """The layout after an Expand that repeats other axes only, and a target that says just that."""
    before: Shape = node.inputs[0].shape
    target: Any = list(node.inputs[1].items or ())
    if len(target) < len(before):
        return None
    added = len(target) - len(before)
    for axis in layout:
        if target[axis + added] != 1 and not same_size(target[axis + added], before[axis]):
            return None
        target[axis + added] = 1
    moved = {axis + added: factors for axis, factors in layout.items()}
    return (moved, target) if all(isinstance(item, int) for item in target) else None
