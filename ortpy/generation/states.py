"""One sequence's caches and recurrent states, and the calls that advance them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ortpy._kernels.attention.caches import evicted
from ortpy._kernels.dtypes import numpy_type
from ortpy._kernels.runtime.core import Donated, Storage
from ortpy.runtime.constant import Array
from ortpy.runtime.roles import Kind, Role
from ortpy.session import InferenceSession

SPARE_POSITIONS = 128  # a cache that grows gets at least this much room, or an eighth of its length
WINDOW_SLACK = 256  # positions beyond a sliding window, so that evictions are rare
CHECKPOINTS = 2


class States:
    """`length` tokens have gone through the model. Inputs are numbered as `roles` is."""

    def __init__(self, session: InferenceSession, roles: Sequence[Role]) -> None:
        self.session, self.roles = session, roles
        self.indices = [index for index, role in enumerate(roles) if role.is_state]
        self.carried = [index for index in self.indices if roles[index].kind == Kind.CARRIED]
        self.caches = [index for index in self.indices if roles[index].kind != Kind.CARRIED]
        self.others = [index for index, role in enumerate(roles) if not role.is_state]
        self.windows = {role.window for role in roles if role.kind == Kind.WINDOW}
        self.arrays = {index: _zeros(roles[index]) for index in self.indices}
        self.length = self.capacity = 0
        self.observer: Callable[..., None] | None = None  # of each step, as `Program.run` takes it
        self.furthest = 0  # the length that the caches have reached, even in a call that failed
        self.checkpoints: deque[tuple[int, dict[int, Array]]] = deque(maxlen=CHECKPOINTS)

    def reserve(self, length: int) -> None:
        """One cache is copied at a time, so growing takes little more memory than the result."""
        if length <= self.capacity:
            return
        capacity = length + max(SPARE_POSITIONS, length // 8)
        for index in self.caches:
            role, old = self.roles[index], self.arrays[index]
            wanted = min(capacity, role.window + WINDOW_SLACK) if role.window else capacity
            if wanted > old.shape[role.axis]:
                self.arrays[index] = _enlarged(old, role.axis, wanted)
        self.capacity = capacity

    def advance(self, tokens: Sequence[int], still_to_come: int = 0) -> Array:
        """Runs the model on the next tokens, for which there must be room. Returns the logits."""
        end = self.furthest = self.length + len(tokens)
        arguments: list[Any] = [None] * len(self.roles)
        for index in self.others:
            arguments[index] = _make_input(
                self.roles[index], tokens, self.length, end + still_to_come
            )
        for index in self.carried:
            arguments[index] = self.arrays[index]
        for index in self.caches:
            arguments[index] = Donated(self.arrays[index])
        if self.observer is None:
            logits, *results = self.session._execute(arguments, None)
        else:
            logits, *results = self.session._observe(arguments, None, self.observer)
        # A cache that was written in place comes back as a view of the array that we hold.
        changed = {
            index: result
            for index, result in zip(self.indices, results, strict=True)
            if result.base is not arguments[index]
        }
        self.arrays, self.length = self.arrays | changed, end if self.indices else 0
        last: Array = logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32, copy=False)
        return last

    def checkpoint(self) -> None:
        """Carried states cannot be cut short, so `rewind` returns to where this was called."""
        if self.carried and self.length and not any(n == self.length for n, _ in self.checkpoints):
            self.checkpoints.append((self.length, {i: self.arrays[i] for i in self.carried}))

    def rewind(self, length: int) -> None:
        """Goes back to `length`, or to the nearest point before it whose states are still known."""
        length, carried = min(length, self.length), dict[int, Array]()
        while self.checkpoints and self.checkpoints[-1][0] > length:
            self.checkpoints.pop()
        if self.carried and length < self.length:
            length, carried = self.checkpoints[-1] if self.checkpoints else (0, {})
        for window in self.windows:
            capacity = window + WINDOW_SLACK
            if evicted(length, capacity, window) != evicted(self.furthest, capacity, window):
                length = 0
        if length == 0:
            self.checkpoints.clear()
            carried = {index: _zeros(self.roles[index]) for index in self.carried}
        self.arrays, self.length, self.furthest = self.arrays | carried, length, length


def _zeros(role: Role) -> Array:
    return np.zeros(role.shape, numpy_type(role.dtype))


def _enlarged(cache: Array, axis: int, capacity: int) -> Array:
    """Storage has huge pages, which matter when every token reads the whole cache."""
    shape = (*cache.shape[:axis], capacity, *cache.shape[axis + 1 :])
    storage: Any = Storage(math.prod(shape) * cache.itemsize)
    larger = np.frombuffer(storage, cache.dtype).reshape(shape)
    before = (slice(None),) * axis
    larger[(*before, slice(cache.shape[axis]))] = cache
    larger[(*before, slice(cache.shape[axis], None))] = 0
    return larger


def _make_input(role: Role, tokens: Sequence[int], start: int, final: int) -> Array:
    dtype, leading, end = numpy_type(role.dtype), role.shape[:-1], start + len(tokens)
    if role.kind == Kind.TOKENS:
        return np.array(tokens, dtype).reshape(*leading, -1)
    if role.kind == Kind.POSITIONS:
        return np.tile(np.arange(start, end, dtype=dtype), (*leading, 1))
    if role.kind == Kind.MASK and len(leading) < 2:
        return np.ones((*leading, end), dtype)
    if role.kind == Kind.MASK:  # with a row for each token: flags, or terms for the scores
        seen = np.tri(end - start, end, start, bool).reshape(*leading[:-1], -1, end)
        if dtype.kind != "f":
            return seen.astype(dtype)
        return np.where(seen, 0, np.finfo(dtype).min).astype(dtype)
    lengths: dict[str, int] = {
        Kind.PAST_LENGTH: start,
        Kind.LAST_POSITION: end - 1,
        Kind.TOTAL_LENGTH: end,
        Kind.FINAL_LENGTH: final,
    }
    return np.full(role.shape, lengths[role.kind], dtype)
