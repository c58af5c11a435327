from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.runtime.core import Kernel

def holds_only_str(array: NDArray[Any]) -> bool: ...

class StringSplit(Kernel):
    def __init__(self, delimiter: str, most_cuts: int) -> None: ...
