"""A compiled model as data: which kernels to make, from which arguments, and what each reads.

A plan holds no kernel and no packed weight, and has read no large constant. `build.py` turns it
into a Program. `cache/` stores it, so that a later process needs no compiler.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ortpy.runtime.constant import Constant
from ortpy.runtime.labels import Label


class Recipe:
    """Stands for `name(*args, **kwargs)`, where `name` is a class of the kernels.

    An argument is plain data (numbers, text, arrays, and tuples, lists and dicts of these), a
    Constant, a Recipe or a Plan. The class receives an array for a Constant, an object for a Recipe
    and a Program for a Plan. A tuple may hold those three, if it holds nothing else.

    The one exception is the function of a kernel that runs in Python. Its recipe has a `node`,
    from which the compiler can make the function again.
    """

    __slots__ = ("args", "kwargs", "name", "node")

    def __init__(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        self.name, self.args, self.kwargs = name, args, kwargs
        self.node: NodeRecord | None = None

    def parts(self) -> Iterator[Constant | Recipe | Plan]:
        """The arguments that stand for something else."""
        for argument in (*self.args, *self.kwargs.values()):
            if isinstance(argument, PARTS):
                yield argument
            elif holds_parts(argument):
                yield from argument

    def __repr__(self) -> str:
        return f"Recipe({self.name!r}, {self.args}, {self.kwargs})"


class ValueRecord(NamedTuple):
    dtype: int
    shape: tuple[int | None, ...] | None
    container: bool
    constant: Constant | None


class NodeRecord(NamedTuple):
    """All that an operator's function may look at."""

    op: str
    version: int
    attrs: dict[str, Any]
    inputs: list[ValueRecord | None]
    outputs: list[ValueRecord]


class Step(NamedTuple):
    """Operands are numbered as in kernels/runtime/program.pyx."""

    kernel: Recipe
    inputs: list[int]
    outputs: list[int]
    released: list[int]  # the slots that no later step reads
    fallback: Plan | None  # runs on the same operands if the kernel declines them


class Plan:
    """Arguments fill the first slots. There is a label for each step."""

    __slots__ = ("constants", "input_count", "labels", "results", "slot_count", "steps")

    def __init__(
        self,
        steps: list[Step],
        labels: Sequence[Label],
        constants: list[Constant],
        input_count: int,
        results: list[int],
        slot_count: int,
    ) -> None:
        self.steps, self.labels, self.constants = steps, labels, constants
        self.input_count, self.results, self.slot_count = input_count, results, slot_count


PARTS = (Constant, Recipe, Plan)


def holds_parts(argument: object) -> bool:
    return type(argument) is tuple and bool(argument) and isinstance(argument[0], PARTS)
