from collections.abc import Sequence
from typing import Any

from ortpy._kernels.runtime.core import Kernel

class ZipMap(Kernel):
    def __init__(self, labels: Sequence[int | str]) -> None: ...

class NgramCounter(Kernel):
    def __init__(
        self, columns: dict[Any, int], width: int, max_skip: int, of_strings: bool
    ) -> None: ...
