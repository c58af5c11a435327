from collections.abc import Sequence
from typing import Any

from ortpy._kernels.runtime.core import Kernel

class FindLiveRows(Kernel):
    def __init__(self, operands: Sequence[Any], shows_padding: bool) -> None: ...
