from collections.abc import Sequence

from ortpy._kernels.conv.filters import Filter
from ortpy._kernels.conv.window import Window
from ortpy._kernels.conv.winograd import Winograd
from ortpy._kernels.gemm.float_gemm import FloatWeights

class Conv(Filter):
    overwrites_residual: bool
    def __init__(
        self,
        window: Window,
        groups: int,
        constant_shape: Sequence[int] | None = None,
        weights: FloatWeights | None = None,
        winograd: Winograd | None = None,
        input_slope: float = 1,
    ) -> None: ...
