"""How operators name kernels: `kernels.Softmax(axis, False)` is a Recipe for that class.

Nothing is made, read or imported until the plan is built. Every class of `kernels/*/*.pyi` is
here, once `make index` has run.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ortpy.runtime.kernel_index import MODULES
from ortpy.runtime.plan import Recipe


def __getattr__(name: str) -> Callable[..., Recipe]:
    if name not in MODULES:
        raise AttributeError(f"there is no kernel {name}: if it is new, run `make index`")
    return partial(Recipe, name)
