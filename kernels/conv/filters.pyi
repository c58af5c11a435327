from collections.abc import Sequence

from ortpy._kernels.conv.window import Window
from ortpy._kernels.runtime.core import Kernel

class Filter(Kernel):
    def __init__(
        self, window: Window, groups: int, constant_shape: Sequence[int] | None = None
    ) -> None: ...
