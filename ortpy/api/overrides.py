"""Programs for calls that feed an initializer, which the session's own holds as a constant."""

from __future__ import annotations

from collections.abc import Iterable

from ortpy._kernels.runtime.program import Program
from ortpy.api.feeds import Input, inputs_of
from ortpy.api.loader import load
from ortpy.api.original import Original
from ortpy.options import SessionOptions


class Overrides:
    """Each program has weights of its own, so there are at most two: one for the first set of names
    that is fed, and one in which every initializer is an input.
    """

    def __init__(
        self, fixed: Iterable[str], original: Original, options: SessionOptions, threads: int
    ) -> None:
        self.fixed = frozenset(fixed)
        self._original, self._options, self._threads = original, options, threads
        self._programs: dict[tuple[str, ...] | None, tuple[Program, list[Input]]] = {}

    def program_for(self, fed: Iterable[str]) -> tuple[Program, list[Input]]:
        names: tuple[str, ...] | None = tuple(sorted(self.fixed.intersection(fed)))
        # Which set came first must not decide a deterministic session's rounding.
        if names not in self._programs and (
            self._programs or self._options.use_deterministic_compute
        ):
            names = None
        if names not in self._programs:
            options = self._options.__copy__()
            model, options._files = self._original.read()
            options.optimized_model_filepath = ""
            loaded = load(model, options, self._threads, names)
            self._programs.setdefault(names, (loaded.program, inputs_of(loaded.interface)))
        return self._programs[names]
