from collections.abc import Sequence
from typing import Any

from ortpy._kernels.runtime.core import Kernel

class Rotary(Kernel):
    def __init__(
        self, view: Sequence[Any], width: int, interleaved: bool, doubled: bool
    ) -> None: ...
