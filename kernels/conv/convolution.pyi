from typing import Any

from numpy.typing import NDArray
from ortpy._kernels.conv.filters import Filter
from ortpy._kernels.conv.window import Window

class Conv(Filter):
    overwrites_residual: bool
    def __init__(
        self,
        window: Window,
        groups: int,
        weights: NDArray[Any] | None = None,
        winograd: bool = False,
        input_slope: float = 1,
        paired: bool = False,
    ) -> None: ...
