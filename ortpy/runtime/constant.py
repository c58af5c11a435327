"""A value known at load time, wherever it is stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from ortpy._kernels.dtypes import code_of

Array = np.ndarray[Any, np.dtype[Any]]
T = TypeVar("T")

# Larger constants are read anew each time, so that only the weight being packed is in memory.
KEPT_ELEMENTS = 4096
# A constant that would take more steps is computed at once: each read recurses through them all.
MAX_DEFERRED_STEPS = 24


class Constant:
    __slots__ = ("_array", "_read", "_shared", "dtype", "narrow", "shape", "size", "steps")

    def __init__(self, dtype: int, shape: Sequence[int], read: Callable[[], Array]) -> None:
        self.dtype, self.shape, self.size = dtype, tuple(shape), math.prod(shape)
        self.steps = 0  # how many computations a read takes
        self.narrow: Constant | None = None  # the same values, if the model has them in 16 bits
        self._read = read
        self._array: Array | None = None
        self._shared: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, array: Array) -> Constant:
        constant = cls(code_of(array.dtype), array.shape, array.view)
        constant._array = array
        return constant

    @classmethod
    def deferred(
        cls, dtype: int, shape: Sequence[int], compute: Callable[[], Array], *sources: Constant
    ) -> Constant:
        """`compute()`, which reads `sources`, is put off until somebody needs the values."""
        steps = 1 + sum(source.steps for source in sources)
        if steps > MAX_DEFERRED_STEPS:
            return cls.of(compute())
        constant = cls(dtype, shape, compute)
        constant.steps = steps
        return constant

    def array(self) -> Array:
        """The values. Callers must not write to them."""
        if self._array is not None:
            return self._array
        array = self._read()
        if self.size <= KEPT_ELEMENTS:
            self._array = array
        return array

    def derive(
        self,
        change: Callable[[Array], Array],
        shape: Sequence[int] | None = None,
        dtype: int | None = None,
    ) -> Constant:
        """`change(values)`, computed only when somebody needs it."""
        shape = self.shape if shape is None else shape
        return self.deferred(
            dtype or self.dtype, shape, lambda: np.asarray(change(self.array())), self
        )

    def rearranged(self, move: Callable[[Array], Array], shape: Sequence[int]) -> Constant:
        """As `derive`, where `move` only selects or reorders elements, of whatever type."""
        moved = self.derive(move, shape)
        moved.narrow = self.narrow and self.narrow.derive(move, shape)
        return moved

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, once for each key: what nodes derive alike is then packed once."""
        if key not in self._shared:
            self._shared[key] = make()
        result: T = self._shared[key]
        return result
