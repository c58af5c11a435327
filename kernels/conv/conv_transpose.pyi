from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ortpy._kernels.conv.filters import Filter
from ortpy._kernels.conv.window import Window
from ortpy._kernels.gemm.float_gemm import FloatWeights

class TransposedWeights(FloatWeights):
    def __init__(self, window: Window, groups: int, weights: NDArray[Any]) -> None: ...

class ConvTranspose(Filter):
    def __init__(
        self,
        window: Window,
        groups: int,
        constant_shape: Sequence[int] | None = None,
        weights: TransposedWeights | None = None,
    ) -> None: ...
