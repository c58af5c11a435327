from collections.abc import Sequence

from ortpy._kernels.conv.filters import Filter
from ortpy._kernels.conv.window import Window
from ortpy._kernels.runtime.core import Packed

LARGEST_GROUP: int
MAX_OUTER_TAPS: int

class Depthwise(Filter):
    overwrites_residual: bool
    def __init__(
        self,
        window: Window,
        groups: int,
        constant_shape: Sequence[int] | None = None,
        weights: Packed | None = None,
    ) -> None: ...
