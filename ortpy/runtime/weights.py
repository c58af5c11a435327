"""The weight store: reads and packs a plan's weights, once each and on several threads.

Weights are the constants that steps read as they are, and the results of recipes for Packed
classes. Equal recipes over the same constants share one result. What a packer reads is dropped as
soon as it is packed, so loading takes little more memory than the finished session.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np

from ortpy._kernels.dtypes import numpy_type
from ortpy._kernels.runtime.core import Packed
from ortpy.runtime.constant import Array, Constant
from ortpy.runtime.kernel_index import PACKED, kernel_class
from ortpy.runtime.labels import blame
from ortpy.runtime.plan import PARTS, Plan, Recipe, holds_parts

BYTES_FOR_A_THREAD = 1 << 20  # starting one takes as long as packing a tenth of this
LARGE_BYTES = 16 << 20
MAX_BYTES_IN_FLIGHT = 128 << 20  # read but not yet packed; one larger weight goes alone

Weight = Constant | Recipe


class WeightStore:
    def __init__(self) -> None:
        self._keys: dict[Recipe, Hashable] = {}
        self._results: dict[Hashable, Any] = {}
        # What is still to load, with who needs it. A packer may read the results of earlier rounds.
        self._rounds: list[dict[Hashable, tuple[Weight, object]]] = []

    def __getitem__(self, weight: Weight) -> Any:
        """The array of a constant, or the Packed object of a recipe."""
        return self._results[self._key(weight)]

    def __contains__(self, weight: Weight) -> bool:
        return self._key(weight) in self._results

    def __setitem__(self, weight: Weight, result: Array | Packed) -> None:
        self._results[self._key(weight)] = result

    @property
    def size(self) -> int:
        """In bytes."""
        results = self._results.values()
        return sum(x.storage.size if isinstance(x, Packed) else x.nbytes for x in results)

    def load(self, plan: Plan, threads: int = 1) -> None:
        self._find_in_plan(plan)
        for wanted in self._rounds:
            _in_parallel(self._load_one, sorted(wanted.values(), key=_urgency), threads)
        self._rounds.clear()

    def _find_in_plan(self, plan: Plan) -> None:
        for constant in plan.constants:
            self._want(constant, 0, "a constant")
        for step, label in zip(plan.steps, plan.labels, strict=True):
            self._find_in_recipe(step.kernel, label, is_kept=True)
            if step.fallback is not None:
                self._find_in_plan(step.fallback)

    def _find_in_recipe(self, recipe: Recipe, reader: object, *, is_kept: bool) -> int:
        """Returns the first round in which all the packed weights within it are there."""
        is_packed, ready = recipe.name in PACKED, 0
        for part in recipe.parts():
            if isinstance(part, Plan):
                self._find_in_plan(part)
            elif isinstance(part, Recipe):
                inner = self._find_in_recipe(part, reader, is_kept=is_kept and not is_packed)
                ready = max(ready, inner)
            elif is_kept and not is_packed:
                self._want(part, 0, reader)
        if is_packed:
            self._want(recipe, ready, reader)
        return ready + is_packed

    def _want(self, weight: Weight, round_: int, reader: object) -> None:
        self._rounds += [{} for _ in range(round_ + 1 - len(self._rounds))]
        self._rounds[round_].setdefault(self._key(weight), (weight, reader))

    def _load_one(self, weight: Weight, reader: object) -> None:
        with blame(reader):
            if isinstance(weight, Constant):
                self[weight] = np.asarray(weight.array(), order="C")
            else:
                self[weight] = make(weight, self._for_packer)

    def _for_packer(self, part: Any) -> Any:
        if isinstance(part, Constant):
            return part.array()
        return self[part] if part.name in PACKED else make(part, self._for_packer)

    def _key(self, value: Any) -> Hashable:
        if isinstance(value, Recipe):
            if value not in self._keys:
                arguments = self._key((*value.args, *value.kwargs.items()))
                self._keys[value] = value.name, arguments
            return self._keys[value]
        if isinstance(value, tuple | list):
            return tuple(map(self._key, value))
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        return value if isinstance(value, Constant) else repr(value)


def make(recipe: Recipe, resolve: Callable[[Any], Any]) -> Any:
    """Calls the recipe's class, with `resolve(part)` in place of each part."""

    def real(argument: Any) -> Any:
        if isinstance(argument, PARTS):
            return resolve(argument)
        return tuple(map(resolve, argument)) if holds_parts(argument) else argument

    keywords = {name: real(argument) for name, argument in recipe.kwargs.items()}
    return kernel_class(recipe.name)(*map(real, recipe.args), **keywords)


def _bytes_read(weight: Any) -> int:
    if isinstance(weight, Constant):
        return weight.size * numpy_type(weight.dtype).itemsize
    return sum(map(_bytes_read, weight.parts()))


def _urgency(job: tuple[Weight, object]) -> int:
    """A weight is in memory twice while it is packed, so large ones go while there is room."""
    size = _bytes_read(job[0]) if isinstance(job[0], Recipe) else 0
    return -size if size > LARGE_BYTES else 0


def _in_parallel(
    load: Callable[[Weight, object], None], jobs: list[tuple[Weight, object]], threads: int
) -> None:
    """Reading and packing release the GIL, so Python's own threads serve."""
    pending = deque((job, _bytes_read(job[0])) for job in jobs) if threads > 1 else deque()
    helpers = min(threads, len(jobs), sum(size for _, size in pending) // BYTES_FOR_A_THREAD) - 1
    if helpers < 1:
        for job in jobs:
            load(*job)
        return
    failures: list[BaseException] = []
    changed, in_flight = threading.Condition(), 0

    def may_go_on() -> bool:
        return not pending or not in_flight or in_flight + pending[0][1] <= MAX_BYTES_IN_FLIGHT

    def work() -> None:
        nonlocal in_flight
        size = 0
        try:
            while True:
                with changed:
                    in_flight, size = in_flight - size, 0
                    changed.notify_all()
                    changed.wait_for(may_go_on)
                    if not pending:
                        return
                    job, size = pending.popleft()
                    in_flight += size
                load(*job)
        except BaseException as error:  # Ctrl-C too: the others must stop before it is raised
            with changed:
                failures.append(error)
                pending.clear()
                changed.notify_all()

    started = []
    with suppress(RuntimeError):  # the system has no more threads to give
        for _ in range(helpers):
            (thread := threading.Thread(target=work, name="ortpy.pack")).start()
            started.append(thread)
    work()
    for thread in started:
        thread.join()
    if failures:
        raise failures.pop(0)
