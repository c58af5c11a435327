"""The facts rules that many operators share.

A rule may assume that the node is valid: if it raises one of `labels.MALFORMED`, the outputs'
shapes are unknown, and the kernel reports the fault. A TypeError or AttributeError fails the tests.
What a rule says need only hold in calls in which the node succeeds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ortpy._kernels.dtypes import UNKNOWN
from ortpy.compiler.graph.ir import Dim, Fact, Node, Symbol

# A rule that returns a single Fact says it of every output.
FactsRule = Callable[[Node], Fact | list[Fact]]
PartialShape = Sequence[Dim | None]


class Clipped(Symbol):
    """The smaller of a size and a number above 1, as in `position_table[:length]`.

    It is 1 only if the size is, so wherever the two broadcast together they are equal.
    """

    __slots__ = ("size",)

    def __init__(self, size: Symbol) -> None:
        self.size = size


def _clips(dim: Dim | None, size: Dim | None) -> bool:
    return isinstance(dim, Clipped) and dim.size == size


def same_type(node: Node) -> Fact:
    first = node.input(0)
    return Fact(first.dtype if first else UNKNOWN)


def same_rank(node: Node) -> Fact:
    first = node.inputs[0]
    return Fact(first.dtype, None if first.shape is None else [None] * len(first.shape))


def like_input(node: Node) -> Fact:
    first = node.inputs[0]
    return Fact(first.dtype, first.shape, first.container)


def typed(*dtypes: int) -> FactsRule:
    return lambda node: [Fact(dtype) for dtype in dtypes]


def broadcast(node: Node) -> Fact:
    shapes = [value.shape for value in node.inputs if value is not None]
    return Fact(node.inputs[0].dtype, broadcast_shapes(*shapes))


def broadcast_shapes(*shapes: PartialShape | None) -> list[Dim | None] | None:
    result: list[Dim | None] = []
    for shape in shapes:
        if shape is None:
            return None
        result[:0] = [1] * (len(shape) - len(result))
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            known = result[axis]
            if known == 1 or (isinstance(dim, int) and dim != 1) or _clips(known, dim):
                result[axis] = dim
            elif _clips(dim, known):
                continue
            elif dim != 1 and dim != known and not isinstance(known, int):
                result[axis] = None  # either symbol may turn out to be 1
    return result
