from typing import Any

from numpy.typing import NDArray
from ortpy._kernels.conv.window import Window
from ortpy._kernels.runtime.core import Kernel

class Filter(Kernel):
    def __init__(
        self, window: Window, groups: int, weights: NDArray[Any] | None = None
    ) -> None: ...
